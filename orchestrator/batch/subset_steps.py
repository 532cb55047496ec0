"""The way of one subset: look it up, pull it, decide, wait for a lane, run its task, and publish the result."""

from collections import Counter
from dataclasses import replace

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.cache.sources import BadQueryError, LoginRefusedError, SourceError
from sweepfleet.orchestrator.batch import messages as m
from sweepfleet.orchestrator.batch.decisions import decide, first_attempt, winner_of
from sweepfleet.orchestrator.batch.state import BatchRules, Hurdle, LoopState
from sweepfleet.orchestrator.batch.waiting import Waiter, WaitingLine
from sweepfleet.orchestrator.capacity import LaneShape, NeverFitsError, lane_for
from sweepfleet.orchestrator.lanes.faults import Shortage
from sweepfleet.orchestrator.lanes.messages import TaskResult
from sweepfleet.orchestrator.records.batches import Status
from sweepfleet.orchestrator.records.failures import by_cause
from sweepfleet.orchestrator.records.models import Conclusion, Failure

ALIKE_FAILURES = 5
# A subset that meets so many faults of the machine, with no trial scored between them, is taken to be their cause.
MAX_FAULTS = 6

_RESIZE_AT = 1.2


def found(state: LoopState, event: m.Found) -> LoopState:
    position, stored, work = event.position, event.stored, state.subsets[event.position]
    if stored is None:
        return _await_pull(state, position)
    first = work.first_attempt or first_attempt(stored, force=state.rules.force)
    decision = decide(state.rules.fleet, stored, first)
    seconds = work.pull_seconds if event.pull_seconds is None else event.pull_seconds
    state = _passed(state, "pull").with_work(
        position, stored=stored, first_attempt=first, attempt=decision.attempt, pull_seconds=seconds
    )
    if not stored.rows.snapshot.rows:
        return _publish(state, position, "empty")
    if decision.settled:
        return _concluded(state, position, decision.settled, "unchanged")
    if stored.held_elsewhere:
        return replace(state.with_work(position, stage="held"), held=(*state.held, position))
    return _await_lane(state, position)


def start_pulls(state: LoopState) -> LoopState:
    while state.to_pull and state.starts_work and state.count("pulling") < state.rules.limits.pulls:
        position, rest = next(iter(state.to_pull)), state.to_pull.dequeue()  # type: ignore[call-arg]
        state = replace(state.with_work(position, stage="pulling"), to_pull=rest)
        state = state.give(m.PullRows(state.subsets[position]))
    return state


def look_at_held(state: LoopState) -> LoopState:
    for position in state.held:
        state = _look_again(state, position)
    return replace(state, held=())


def task_ended(state: LoopState, event: m.TaskEnded, lane: LaneShape) -> LoopState:
    position, result = event.position, event.result
    state = state.with_work(position, staging=False).warn(result.warnings)
    if result.value:
        return _concluded(state, position, result.value, "done")
    if result.failure:
        return _failed(state, position, result.failure, "sweep")
    if not result.snapshot_missing:
        return _cut_short(state, position, result, event.scored, lane)
    if not state.subsets[position].pulled_again:
        return _await_pull(state.with_work(position, pulled_again=True), position)
    damaged = "The snapshot is damaged in the store, although it was pulled again. Check the store."
    return _failed(state, position, Failure.of("", damaged), "sweep")


def published(state: LoopState, event: m.Published) -> LoopState:
    if event.superseded:
        state = state.warn(
            ["Another batch has meanwhile trained some subsets on newer rows. Its results stay current."]
        )
    return state.with_work(event.position, stage="ended", stored=None)


def command_failed(state: LoopState, position: int, error: BaseException) -> LoopState:
    """A fault of one query fails its subset. Any other would strike the rest too, and stops the batch."""
    if not isinstance(error, SourceError) or isinstance(error, LoginRefusedError):
        state = state.with_work(position, stage="ended", status="not_run", winner=None, failure=None, staging=False)
        return state.broken(error)
    state = _failed(state, position, Failure.of("", str(error)), "pull")
    hopeless = isinstance(error, BadQueryError) and _all_alike(state, "pull") and _all_decided(state)
    return state.broken(error) if hopeless else state


def room_to_grow(rules: BatchRules, lane: LaneShape) -> dict[Shortage, float]:
    """Give the next larger amount of memory, and of GPU, for which some node has room."""
    candidates: list[tuple[Shortage, float]] = [("memory", int(lane.trial.memory * step)) for step in (2, 1.5, 1.2)]
    if 0 < lane.trial.gpu < 1:
        candidates.append(("gpu", 1 / max(1, int(0.5 / lane.trial.gpu))))
    room: dict[Shortage, float] = {}
    for shortage, amount in candidates:
        resources = replace(rules.fleet.resources, gpu=amount) if shortage == "gpu" else rules.fleet.resources
        try:
            lane_for(resources, rules.types, data_bytes=0, at_least=int(amount) if shortage == "memory" else 0)
        except NeverFitsError:
            continue
        room.setdefault(shortage, amount)
    return room


def _look_again(state: LoopState, position: int) -> LoopState:
    state = state.with_work(position, stage="reading")
    return state.give(m.LookUp(state.subsets[position]))


def _await_pull(state: LoopState, position: int) -> LoopState:
    return replace(state.with_work(position, stage="awaiting pull"), to_pull=state.to_pull.enqueue(position))


def _await_lane(state: LoopState, position: int) -> LoopState:
    work, rules = state.subsets[position], state.rules
    snapshot, resources = work.sweep.rows.snapshot, rules.fleet.resources
    try:
        shape = lane_for(
            replace(resources, gpu=work.least_gpu) if work.least_gpu else resources,
            rules.types,
            data_bytes=snapshot.memory,
            peak=state.costs.peak_memory(snapshot.memory),
            at_least=work.least_memory,
        )
    except NeverFitsError as error:
        return _failed(state, position, Failure.of("", str(error)), "sweep")
    waiting = state.waiting.plus(Waiter(-snapshot.memory, position, snapshot.file.checksum, shape))
    return replace(state.with_work(position, stage="awaiting lane"), waiting=waiting, claim_due=True)


def _cut_short(state: LoopState, position: int, result: TaskResult, scored: int, lane: LaneShape) -> LoopState:
    """Try again, on a larger lane if the task ran out of something that some node has more of."""
    work, room = state.subsets[position], room_to_grow(state.rules, lane)
    needed = {fault.shortage: room[fault.shortage] for fault in result.faults if fault.shortage in room}
    others = [fault for fault in result.faults if fault.shortage not in room]
    faults = (work.faults if scored == work.scored else 0) + bool(others)
    if faults >= MAX_FAULTS:
        message = f"{others[-1].message} ({MAX_FAULTS} times in a row)"
        return _failed(state, position, others[-1].model_copy(update={"message": message}), "sweep")
    memory, gpu = int(needed.get("memory", work.least_memory)), needed.get("gpu", work.least_gpu)
    state = state.with_work(position, faults=faults, scored=scored, least_memory=memory, least_gpu=gpu)
    return _look_again(state, position)


def _concluded(state: LoopState, position: int, conclusion: Conclusion, status: Status) -> LoopState:
    work, rules = state.subsets[position], state.rules
    winner = winner_of(rules.fleet, rules.identity, work.sweep.rows.snapshot, work.attempt_folder, conclusion)
    state = state.with_work(position, trials=len(conclusion.trials), winner=winner)
    if winner is None:
        errors = [trial.error for trial in conclusion.trials if trial.error] or [Failure.of("No score", "no trial ran")]
        commonest = Counter(error.cause for error in errors).most_common(1)[0][0]
        return _failed(state, position, next(error for error in errors if error.cause == commonest), "sweep")
    state = _publish(_passed(state, "sweep"), position, status)
    if status == "done":
        state = replace(state, costs=state.costs.plus(winner))
        if winner.peak_memory > _RESIZE_AT * state.sized_for_peak:
            waiters, state = state.waiting, replace(state, waiting=WaitingLine(), sized_for_peak=winner.peak_memory)
            for waiter in waiters:
                state = _await_lane(state, waiter.position)
    return state


def _failed(state: LoopState, position: int, failure: Failure, hurdle: Hurdle) -> LoopState:
    """Fail a subset, and give up on the rest if the first few have all failed alike."""
    state = _publish(state.with_work(position, failure=failure), position, "failed")
    earlier = state.first_failures.get(hurdle)
    if earlier is None or len(earlier) == ALIKE_FAILURES:
        return state
    failures = (*earlier, (state.subsets[position].subset.json, failure))
    state = replace(state, first_failures={**state.first_failures, hurdle: failures})
    if len(failures) < ALIKE_FAILURES or _all_decided(state) or not _all_alike(state, hurdle):
        return state
    reason = f"The first {ALIKE_FAILURES} subsets all failed alike, so the rest were not started."
    state = replace(state, stopped_early=reason)
    return state.broken(SweepfleetError(f"{reason} {failure.summary}")) if hurdle == "pull" else state


def _publish(state: LoopState, position: int, status: Status) -> LoopState:
    state = state.with_work(position, stage="publishing", status=status)
    return state.give(m.Publish(state.subsets[position]))


def _passed(state: LoopState, hurdle: Hurdle) -> LoopState:
    return replace(state, first_failures={name: each for name, each in state.first_failures.items() if name != hurdle})


def _all_alike(state: LoopState, hurdle: Hurdle) -> bool:
    return len(by_cause(state.first_failures.get(hurdle, ()))) == 1


def _all_decided(state: LoopState) -> bool:
    return state.count("publishing", "ended") == len(state.subsets)

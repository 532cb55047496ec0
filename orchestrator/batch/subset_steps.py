"""The way of one subset: look it up, pull it, decide, wait for a lane, run its task, and publish the result."""

from dataclasses import replace

from rpds import HashTrieMap

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.units import counted
from sweepfleet.cache.sources import BadQueryError, LoginRefusedError, SourceError
from sweepfleet.cache.store import DamagedRecordError
from sweepfleet.orchestrator.batch import forecast_steps
from sweepfleet.orchestrator.batch import messages as m
from sweepfleet.orchestrator.batch.state import BatchRules, Hurdle, LoopState
from sweepfleet.orchestrator.batch.waiting import Waiter, WaitingLine
from sweepfleet.orchestrator.batch.work import ToForecast
from sweepfleet.orchestrator.capacity import LaneShape, NeverFitsError, lane_for
from sweepfleet.orchestrator.lanes.faults import SKIP, Shortage
from sweepfleet.orchestrator.lanes.messages import ForecastRows, TaskResult
from sweepfleet.orchestrator.lanes.scoring import NO_MODEL, UNKNOWN_METRIC
from sweepfleet.orchestrator.policy.training import Compare, Finish, Run, decide, first_attempt
from sweepfleet.orchestrator.records.failures import by_cause
from sweepfleet.orchestrator.records.fleet_records import damage
from sweepfleet.orchestrator.records.models import Conclusion, Failure, Verdict, WinnerRecord, commonest_error
from sweepfleet.orchestrator.records.nights import worst_refits

ALIKE_FAILURES = 5
# A subset that meets so many faults of the machine, with no trial scored between them, is taken to be their cause.
MAX_FAULTS = 6

_ALIKE_TYPOS = 2
_RESIZE_AT = 1.2


def found(state: LoopState, event: m.Found) -> LoopState:
    position, stored, work = event.position, event.stored, state.subsets[event.position]
    if stored is None:
        return _await_pull(state, position)
    state, seconds = _passed(state, "pull"), work.pull_seconds if event.pull_seconds is None else event.pull_seconds
    if isinstance(stored, ToForecast):
        state = state.with_work(position, to_forecast=stored, pull_seconds=seconds)
        ending = forecast_steps.without_a_task(state.rules.policy, stored)
        return forecast_steps.ended(state, position, ending) if ending else _await_lane(state, position)
    first = work.first_attempt or first_attempt(state.rules.policy, stored)
    return _decide(state.with_work(position, stored=stored, first_attempt=first, pull_seconds=seconds), position)


def sweep_the_worst(state: LoopState) -> LoopState:
    """Once every other subset has its result, say which of the refits that got worse are followed by a sweep."""
    if not state.worse or not state.starts_work or state.count("comparing", "publishing", "ended") < len(state.subsets):
        return state
    worse = dict(sorted(state.worse.items()))
    worst, state = set(worst_refits(worse, len(state.subsets))), replace(state, worse=HashTrieMap())
    if spared := len(worse) - len(worst):
        state = state.warn(
            [f"{counted(spared, 'more subset')} got worse, but a batch sweeps at most a tenth for that."]
        )
    for position in worse:
        state = _decide(state.with_work(position, among_worst=position in worst), position)
    return state


def start_pulls(state: LoopState) -> LoopState:
    while state.to_pull and state.starts_work and state.count("pulling") < state.rules.limits.pulls:
        position, rest = next(iter(state.to_pull)), state.to_pull.dequeue()  # type: ignore[call-arg]
        state = replace(state.with_work(position, stage="pulling"), to_pull=rest)
        state = state.give(m.PullRows(state.subsets[position]))
    return state


def look_at_held(state: LoopState) -> LoopState:
    for position in state.held:
        state = look_again(state, position)
    return replace(state, held=())


def task_ended(state: LoopState, event: m.TaskEnded, lane: LaneShape) -> LoopState:
    position, result = event.position, event.result
    state = state.with_work(position, staging=False).warn(result.warnings)
    if isinstance(result.value, ForecastRows):
        return forecast_steps.made(state, position, result.value)
    if isinstance(result.value, Verdict):
        return _decide(state.with_work(position, judged=result.value, faults=0), position)
    if result.value:
        return _concluded(
            state.with_work(position, stored=event.stored, has_run=True, faults=0), position, result.value
        )
    if result.failure and result.failure.kind == SKIP and not state.predicting:
        return _publish(state, position, Finish("skipped", reason=result.failure.message))
    if result.failure:
        return _failed(state, position, result.failure, "sweep")
    if not result.snapshot_missing:
        return _cut_short(state, position, result, event.scored, lane)
    if not state.subsets[position].pulled_again:
        return _await_pull(state.with_work(position, pulled_again=True), position)
    damaged = "The snapshot is damaged in the store, although it was pulled again. Check the store."
    return _failed(state, position, Failure.of("", damaged), None)


def published(state: LoopState, event: m.Published) -> LoopState:
    if event.superseded:
        state = state.warn(
            ["Another batch has meanwhile trained some subsets on newer rows. Its results stay current."]
        )
    work, outcome, rules = state.subsets[event.position], event.outcome, state.rules
    serving, model = outcome.serving if outcome else None, work.finish.winner if work.finish else None
    serves = bool(model and serving and serving.model.id == model.id)
    verdicts = (serving and serving.verdict, outcome and outcome.held_back)
    verdict = next((each for each in verdicts if each and model and each.model == model.id), None)
    if work.finish and work.finish.verdict and (error := work.finish.verdict.error):
        state = state.warn([f"{_raised(work.finish.verdict)} {error.cause}"])
    if serving and model and not serves and not rules.policy.no_promote and rules.policy.is_aside(outcome):
        why = f"run_date, {rules.policy.date.day}, is before the latest night of a subset"
        state = state.warn([f"{why}, so its new model does not serve. `sweepfleet promote` makes it serve."])
    return state.with_work(
        event.position,
        stage="ended",
        stored=None,
        serving=serving.model.id if serving else None,
        promoted=serves and serving is not None and serving.batch == rules.batch,
        verdict=verdict,
    )


def command_failed(state: LoopState, position: int, error: BaseException) -> LoopState:
    """A fault of one query or one record fails its subset. Any other would strike the rest too, and stops the batch."""
    if isinstance(error, DamagedRecordError) and state.subsets[position].stage != "publishing":
        return _failed(state.with_work(position, staging=False), position, damage(error), None)
    if not isinstance(error, SourceError) or isinstance(error, LoginRefusedError):
        return state.with_work(position, stage="ended", finish=None, staging=False).broken(error)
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
        resources = replace(rules.policy.resources, gpu=amount) if shortage == "gpu" else rules.policy.resources
        try:
            lane_for(resources, rules.types, data_bytes=0, at_least=int(amount) if shortage == "memory" else 0)
        except NeverFitsError:
            continue
        room.setdefault(shortage, amount)
    return room


def look_again(state: LoopState, position: int) -> LoopState:
    state = state.with_work(position, stage="reading")
    return state.give(m.LookUp(state.subsets[position]))


def _await_pull(state: LoopState, position: int) -> LoopState:
    return replace(state.with_work(position, stage="awaiting pull"), to_pull=state.to_pull.enqueue(position))


def _await_lane(state: LoopState, position: int) -> LoopState:
    work, rules = state.subsets[position], state.rules
    rows, resources = work.rows, rules.policy.resources
    if not rules.trains:
        resources = forecast_steps.one_host(resources)
    try:
        shape = lane_for(
            replace(resources, gpu=work.least_gpu) if work.least_gpu else resources,
            rules.types,
            data_bytes=rows.memory,
            peak=state.costs.peak_memory(rows.memory),
            at_least=work.least_memory,
        )
    except NeverFitsError as error:
        return _failed(state, position, Failure.of("", str(error)), None)
    waiting = state.waiting.plus(Waiter(-rows.memory, position, rows.snapshot.file.checksum, shape))
    return replace(state.with_work(position, stage="awaiting lane"), waiting=waiting, claim_due=True)


def _cut_short(state: LoopState, position: int, result: TaskResult, scored: int, lane: LaneShape) -> LoopState:
    """Try again, on a larger lane if the task ran out of something that some node has more of."""
    work, room = state.subsets[position], room_to_grow(state.rules, lane)
    needed = {fault.shortage: room[fault.shortage] for fault in result.faults if fault.shortage in room}
    others = [fault for fault in result.faults if fault.shortage not in room]
    faults = (work.faults if scored == work.scored else 0) + bool(others)
    if faults >= MAX_FAULTS:
        message = f"{others[-1].message} ({MAX_FAULTS} times in a row)"
        return _failed(state, position, others[-1].model_copy(update={"message": message}), None)
    memory, gpu = int(needed.get("memory", work.least_memory)), needed.get("gpu", work.least_gpu)
    state = state.with_work(position, faults=faults, scored=scored, least_memory=memory, least_gpu=gpu)
    return look_again(state, position)


def _decide(state: LoopState, position: int) -> LoopState:
    work = state.subsets[position]
    match decision := decide(state.rules.policy, work.found, work.first_attempt or 1, work.among_worst, work.judged):
        case Finish(failure=Failure() as failure):
            return _failed(state, position, failure, None)
        case Finish(winner=WinnerRecord() as winner):
            state = _publish(_passed(state, "sweep"), position, decision)
            return _learn_from(state, winner) if work.has_run else state
        case Finish():
            return _publish(state, position, decision)
        case Compare(worse_by):
            state = _passed(state, "sweep").with_work(position, stage="comparing")
            return replace(state, worse=state.worse.insert(position, worse_by))
        case Run(task, _, reason, model):
            kind = model.work if model else task
            state = state.with_work(
                position, run=decision, kind=kind, reason=work.reason if kind == work.kind else reason
            )
    if work.found.held_elsewhere:
        return replace(state.with_work(position, stage="held"), held=(*state.held, position))
    return _await_lane(state, position)


def _concluded(state: LoopState, position: int, conclusion: Conclusion) -> LoopState:
    work, state = state.subsets[position], state.with_work(position, trials=len(conclusion.trials))
    if any(trial.score is not None for trial in conclusion.trials):
        return _decide(state, position)
    failure = commonest_error(conclusion.trials) or Failure.of("No score", "no trial ran")
    failure = failure.model_copy(update={"attempt": work.run and work.run.attempt})
    match work.run and work.run.task:
        case "refit":
            warning = f"A refit failed, so its subset is swept, and keeps its earlier model meanwhile. {failure.cause}"
            return _decide(state.warn([warning]), position)
        case "final fit":
            kind = f"The final fit failed, so any earlier model stays. {failure.kind}"
            failure = failure.model_copy(update={"kind": kind})
    return _failed(state, position, failure, "sweep")


def _learn_from(state: LoopState, winner: WinnerRecord) -> LoopState:
    """Size the waiting subsets again if this one needed much more memory than any before it."""
    state = replace(state, costs=state.costs.plus(winner)).warn([] if winner.checkpoint else [NO_MODEL])
    if winner.peak_memory > _RESIZE_AT * state.sized_for_peak:
        waiters, state = state.waiting, replace(state, waiting=WaitingLine(), sized_for_peak=winner.peak_memory)
        for waiter in waiters:
            state = _await_lane(state, waiter.position)
    return state


def _failed(state: LoopState, position: int, failure: Failure, hurdle: Hurdle | None) -> LoopState:
    """Fail a subset, and give up on the rest if the first few have all failed alike at one hurdle."""
    if state.predicting:
        state = forecast_steps.failed(state, position, failure)
    else:
        state = _publish(state, position, Finish("failed", failure=failure))
    earlier = state.first_failures.get(hurdle) if hurdle else None
    if hurdle is None or earlier is None or len(earlier) == ALIKE_FAILURES:
        return state
    failures = (*earlier, (state.subsets[position].subset.json, failure))
    state = replace(state, first_failures={**state.first_failures, hurdle: failures})
    enough = _ALIKE_TYPOS if failure.kind == UNKNOWN_METRIC else ALIKE_FAILURES
    if len(failures) != enough or _all_decided(state) or not _all_alike(state, hurdle):
        return state
    reason = f"The first {enough} subsets all failed alike, so the rest were not started."
    state = replace(state, stopped_early=reason)
    return state.broken(SweepfleetError(f"{reason} {failure.summary}")) if hurdle == "pull" else state


def _raised(verdict: Verdict) -> str:
    return f"A new model {'serves' if verdict.serves else 'was held back'}, since {verdict.why}."


def _publish(state: LoopState, position: int, finish: Finish) -> LoopState:
    state = state.with_work(position, stage="publishing", finish=finish)
    return state.give(m.Publish(state.subsets[position]))


def _passed(state: LoopState, hurdle: Hurdle) -> LoopState:
    return replace(state, first_failures={name: each for name, each in state.first_failures.items() if name != hurdle})


def _all_alike(state: LoopState, hurdle: Hurdle) -> bool:
    return len(by_cause(state.first_failures.get(hurdle, ()))) == 1


def _all_decided(state: LoopState) -> bool:
    return state.count("publishing", "ended") == len(state.subsets)

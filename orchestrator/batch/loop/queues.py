"""Moves a subset to its next stage: into line for a pull or a lane, to the store, or out of the batch."""

import dataclasses

from sweepfleet.base.frozen import replace
from sweepfleet.orchestrator.batch.loop import messages as m
from sweepfleet.orchestrator.batch.loop.state import BatchRules, LoopState
from sweepfleet.orchestrator.batch.loop.usage import Usage
from sweepfleet.orchestrator.batch.loop.waiting import Waiter, WaitingLine
from sweepfleet.orchestrator.batch.loop.work import FirstPass, Work
from sweepfleet.orchestrator.capacity import LaneShape, NeverFitsError, lane_for
from sweepfleet.orchestrator.journal.batches import ForecastState, SubsetState
from sweepfleet.orchestrator.journal.models import Failure, WinnerRecord
from sweepfleet.orchestrator.lanes.faults import Shortage
from sweepfleet.orchestrator.policy.forecasting import model_for
from sweepfleet.orchestrator.policy.stored import SMALL_BYTES
from sweepfleet.orchestrator.policy.training import Finish

_RESIZE_AT = 1.2
_SWEEP_ORDER = {"new": 1, "worse": 2, "forced": 3, "due": 3}


def look_again(state: LoopState, position: int) -> LoopState:
    state = state.with_work(position, stage="reading", finish=None, staging=False)
    return state.give(m.LookUp(state.subsets[position]))


def look_at_held(state: LoopState) -> LoopState:
    for position in state.held:
        state = look_again(state, position)
    return replace(state, held=())


def await_pull(state: LoopState, position: int) -> LoopState:
    return replace(state.with_work(position, stage="awaiting pull"), to_pull=state.to_pull.enqueue(position))


def start_pulls(state: LoopState) -> LoopState:
    while state.to_pull and state.count("pulling") < state.rules.limits.pulls:
        position, rest = next(iter(state.to_pull)), state.to_pull.dequeue()  # type: ignore[call-arg]
        state = replace(state.with_work(position, stage="pulling"), to_pull=rest)
        state = state.give(m.PullRows(state.subsets[position]))
    return state


def await_lane(state: LoopState, position: int) -> LoopState:
    work, rules = state.subsets[position], state.rules
    resources, size = rules.resources, max(work.rows.memory, work.to_forecast.rows.memory if work.to_forecast else 0)
    try:
        shape = lane_for(
            dataclasses.replace(resources, gpu=work.least_gpu) if work.least_gpu else resources,
            rules.types,
            data_bytes=size,
            peak=state.estimates.peak_memory(size),
            at_least=work.least_memory,
        )
    except NeverFitsError as error:
        failure = Failure.of("", str(error))
        if work.trains:
            return publish(state, position, Finish("failed", failure=failure))
        return end(state, position, ForecastState(state="failed", error=failure))
    rank, checksum = work.rank if work.is_second_sweep else (), work.rows.snapshot.file.checksum
    waiter = Waiter(rank, -work.rows.memory, position, checksum, shape, _seconds(rules, work, size))
    state = state.with_work(position, stage="awaiting lane", staging=False)
    # The dispatcher can wait until the next tick to hear of one more small subset in line.
    is_urgent = waiter.seconds is None or not state.waiting
    return replace(state, waiting=state.waiting.plus(waiter), claim_due=state.claim_due or is_urgent)


def await_time(state: LoopState, position: int) -> LoopState:
    """The sweep of a second pass gets in line for a lane, waits for the forecasts, or is put off to the next batch."""
    table = state.timetable
    assert table is not None
    if table.sweeps_began and sweep_until(state, state.subsets[position]):
        return await_lane(state, position)
    if table.has_lined_up_all:
        return abandon(state, position)
    return replace(state.with_work(position, stage="parked", staging=False), timetable=table.park(position))


def sweep_until(state: LoopState, work: Work) -> float | None:
    assert state.timetable is not None
    return state.timetable.sweep_until(state.estimates, work, *_demand(state), state.now)


def refit_until(state: LoopState, work: Work) -> float | None:
    """A first pass's training is stopped only if the subset can have a forecast without it."""
    table, found = state.timetable, None if work.forecast or work.first_pass else work.to_forecast
    if not (table and found and work.training) or isinstance(model_for(state.rules.policy, found, None), Failure):
        return None
    return table.refit_until(state.estimates, work, *_demand(state))


def learn(state: LoopState, winner: WinnerRecord) -> LoopState:
    """Size the waiting subsets again if this one needed much more memory than any before it."""
    state = replace(state, estimates=state.estimates.plus(winner))
    if winner.peak_memory > _RESIZE_AT * state.sized_for_peak:
        waiters, state = state.waiting, replace(state, waiting=WaitingLine(), sized_for_peak=winner.peak_memory)
        for waiter in waiters:
            state = await_lane(state, waiter.position)
    return state


def publish(state: LoopState, position: int, finish: Finish | None) -> LoopState:
    """Without a `finish`, only ask what serves now."""
    work = state.subsets[position]
    # A failure that came before any rows, or from a mistyped key, does not depend on the load.
    is_about_rows = work.training and not (finish and finish.status == "empty" and finish.failure)
    if not state.gate.is_open and (is_about_rows or not work.trains):
        return state.with_work(position, stage="checking", finish=finish, staging=False)
    state = state.with_work(position, stage="publishing", finish=finish, staging=False)
    return state.give(m.Publish(state.subsets[position]))


def end_training(state: LoopState, position: int, trained: SubsetState, own: WinnerRecord | None) -> LoopState:
    return state.with_work(
        position, trains=False, trained=trained, own=own, training=None, run=None, finish=None, faults=0, scored=0
    )


def end(state: LoopState, position: int, forecast: ForecastState | None) -> LoopState:
    """End a pass. Where a second one has given nothing, the first one's results stand."""
    work, table = state.subsets[position], state.timetable
    trained, first = work.trained, work.first_pass
    if first:
        trained = trained if trained and trained.state != "not_run" else first.trained
        forecast = forecast or first.forecast
    elif table:
        new = table.without_model.discard(position)
        state = replace(state, timetable=replace(table, unserved=table.unserved - 1, without_model=new))
    if state.rules.predicts and forecast is None:
        forecast = ForecastState(state="not_run")
    if work.second_pass and trained and not (work.suspicion or state.stopping):
        model = work.made.model if work.made else first and first.model
        return _begin_second_pass(state, work, FirstPass(trained, forecast, model))
    over = dict.fromkeys(("own", "to_forecast", "made", "first_pass", "second_pass"))
    return state.with_work(position, stage="ended", trained=trained, forecast=forecast, **over)


def abandon(state: LoopState, position: int) -> LoopState:
    if (work := state.subsets[position]).trains:
        state = end_training(state, position, work.after_training(None), None)
    return end(state, position, None)


def room_to_grow(rules: BatchRules, lane: LaneShape) -> dict[Shortage, float]:
    """Give the next larger amount of memory, and of GPU, for which some node has room."""
    candidates: list[tuple[Shortage, float]] = [("memory", int(lane.trial.memory * step)) for step in (2, 1.5, 1.2)]
    if 0 < lane.trial.gpu < 1:
        candidates.append(("gpu", 1 / max(1, int(0.5 / lane.trial.gpu))))
    room: dict[Shortage, float] = {}
    for shortage, amount in candidates:
        resources = dataclasses.replace(rules.resources, gpu=amount) if shortage == "gpu" else rules.resources
        try:
            lane_for(resources, rules.types, data_bytes=0, at_least=int(amount) if shortage == "memory" else 0)
        except NeverFitsError:
            continue
        room.setdefault(shortage, amount)
    return room


def _begin_second_pass(state: LoopState, work: Work, first: FirstPass) -> LoopState:
    position, training, found = work.position, work.second_pass, work.to_forecast
    assert training is not None
    # A forecast that has no rows to be made from is not tried again.
    forecast = None if found and found.rows.snapshot.rows else first.forecast
    rank: tuple[int, ...] = (_SWEEP_ORDER[each.kind], each.due.toordinal()) if (each := training.deferred) else ()
    # A sweep that has made way for forecasts keeps its place for tonight.
    rank = min(rank, work.rank or rank)
    again = {"trains": True, "training": training, "first_pass": first, "forecast": forecast, "rank": rank}
    state = state.with_work(position, **again, **dict.fromkeys(("trained", "second_pass", "worse_by", "own", "made")))
    if not work.worse_by:
        return look_again(state, position)
    return replace(state.with_work(position, stage="comparing"), worse=state.worse.insert(position, work.worse_by))


def _demand(state: LoopState) -> tuple[int, int]:
    """Count the subsets that still need a lane for their first pass, and the lanes that there are for them."""
    assert state.timetable is not None
    lanes = state.lanes_that_are("placing", "starting", "idle", "busy")
    running = sum(len(lane.block) for lane in lanes if lane.block and not state.subsets[lane.block[0]].first_pass)
    return state.timetable.unserved - running, max(1, len(lanes))


def _seconds(rules: BatchRules, work: Work, size: int) -> float | None:
    """Say how long a small subset's training will take. None means that it needs a block of its own."""
    if size > SMALL_BYTES:
        return None
    if work.training is None or work.run is None:
        return 0
    stored = work.training.stored
    if not (stored.winner and work.training.is_packed(work.run)):
        return None
    return Usage.of(stored.winner).seconds_per_trial * (1 + rules.policy.final_fit)

"""The deadline in the loop: when sweeps begin and in which order, and how the batch ends on time."""

from collections.abc import Container
from datetime import date, timedelta

from rpds import HashTrieSet, List

from sweepfleet.base.frozen import replace
from sweepfleet.base.units import counted, format_duration
from sweepfleet.orchestrator.batch.loop import check_steps, queues
from sweepfleet.orchestrator.batch.loop.state import LoopState
from sweepfleet.orchestrator.batch.loop.timetable import Timetable
from sweepfleet.orchestrator.batch.loop.work import NO_TIME, Work
from sweepfleet.orchestrator.capacity import lane_for, plan
from sweepfleet.orchestrator.journal.models import Deferral, Failure

OUT_OF_TIME = "Out of time"

# Sweeps wait for the last forecast, unless the lanes have had no first pass to take for this long, as in a slow pull:
# the longer of these seconds, and this share of the time that is left.
_IDLE_SECONDS, _IDLE_SHARE = 30, 0.02
# Each night the sweep that has waited longest goes first, if it has waited this long. So none waits for ever.
_LONGEST_WAIT = timedelta(7)
# A sweep that began in this first share of the time for sweeps, and is still cut short, goes to the back of the line.
_HEAD_START = 0.2
_FIRST = (0, 0)
FIX = "Start earlier, give a later --finish-by, or allow more lanes."


def begin(state: LoopState, known: Container[str]) -> LoopState:
    """`known` has the ids of the subsets that have a model."""
    rules = state.rules
    if rules.deadline is None:
        return state
    shape = lane_for(rules.resources, rules.types, data_bytes=0)
    lanes = plan(shape, rules.types, max_sweeps=rules.limits.sweeps, max_nodes=rules.limits.nodes).concurrent_sweeps
    table = Timetable.of(
        rules.deadline,
        state.now,
        state.estimates,
        rules.policy,
        rules.predicts,
        lanes=max(lanes, 1),
        subsets=len(state.subsets),
    )
    new = HashTrieSet(position for position, work in state.subsets.items() if work.subset.id not in known)
    state = replace(state, timetable=(table := replace(table, without_model=new)))
    if table.is_late:
        late = f"The deadline passed {format_duration(state.now - table.deadline)} ago."
        return state.warn([f"{late} The batch makes its forecasts as soon as it can, and puts off every sweep."])
    timings = state.estimates.timings
    return _warned_if_short(state, table, timings.start_up + timings.first_rows + timings.lane_start)


def tick(state: LoopState) -> LoopState:
    if (table := state.timetable) is None or state.stopping:
        return state
    if state.now >= table.lanes_end:
        return state.out_of_time()
    if state.now >= table.visits_end and not state.gate.is_open:
        # The rows that have not come count as lost, so that the checks can judge the others.
        for position in state.subsets:
            state = check_steps.saw(state, position)
    if state.waiting.has_first_passes:
        state = replace(state, timetable=(table := replace(table, forecasts_waited_at=state.now)))
    return _warned_if_short(state, table, 0) if state.lanes_that_are("busy") else state


def line_up_sweeps(state: LoopState) -> LoopState:
    """Put the sweeps in line once every forecast has been made, or sooner if the lanes would be idle for long."""
    table = state.timetable
    if table is None or table.has_lined_up_all or state.stopping:
        return state
    if table.unserved:
        patience = max(_IDLE_SECONDS, _IDLE_SHARE * (table.visits_end - state.now))
        is_idle = not state.waiting and state.now - table.forecasts_waited_at >= patience
        if table.sweeps_began or not (is_idle and table.parked):
            return state
    elif not table.sweeps_began and state.count("reading", "comparing", "publishing"):
        # These will be parked in a moment, and may belong in front.
        return state
    in_line = [waiter for waiter in state.waiting if waiter.rank]
    works = [state.subsets[position] for position in (*table.parked, *(waiter.position for waiter in in_line))]
    table = replace(
        table, parked=List(), sweeps_began=table.sweeps_began or state.now, has_lined_up_all=not table.unserved
    )
    state = replace(state, timetable=table, waiting=state.waiting.minus(*in_line))
    fitting = (work for work in works if queues.sweep_until(state, work))
    longest = min(fitting, key=lambda work: (_put_off(work), work.rank, work.position), default=None)
    if longest and _put_off(longest) + _LONGEST_WAIT <= state.rules.policy.date.day:
        state = state.with_work(longest.position, rank=_FIRST)
    for work in works:
        state = queues.await_time(state, work.position)
    return state


def visit_begins(state: LoopState, position: int) -> LoopState:
    """Say until when a subset that is about to get a lane may train."""
    table, work, day = state.timetable, state.subsets[position], state.rules.policy.date.day
    if table is None:
        return state
    if not work.is_second_sweep:
        state = replace(state, timetable=replace(table, without_model=table.without_model.discard(position)))
        return state.with_work(position, until=queues.refit_until(state, work))
    training, began = work.training, table.sweeps_began or state.now
    if work.rank == _FIRST or state.now - began <= _HEAD_START * (table.visits_end - began):
        training = replace(training, deferred=Deferral(kind="due", due=day, put_off=day))
    return state.with_work(position, until=queues.sweep_until(state, work), training=training)


def close(state: LoopState) -> LoopState:
    """Once the batch has ended, what a first pass gave stands, and a subset that time left with nothing has failed."""
    if (table := state.timetable) is None:
        return state
    for position, work in list(state.subsets.items()):
        if work.stage != "ended":
            state = queues.abandon(state, position)
        if table.is_over and not state.cancelled:
            state = _failed_if_unserved(state, position)
    if skipped := sum(bool(work.trained and work.trained.reason == NO_TIME) for work in state.subsets.values()):
        what = f"There was no time to train {counted(skipped, 'subset')} on the new rows"
        state = state.warn([f"{what}, so earlier models made the forecasts. {FIX}"])
    return state


def _failed_if_unserved(state: LoopState, position: int) -> LoopState:
    work, predicts = state.subsets[position], state.rules.predicts
    if (result := work.forecast if predicts else work.trained) is None or result.state != "not_run":
        return state
    what = "got its forecast" if predicts else "was trained"
    failure = Failure.of(OUT_OF_TIME, f"the deadline came before this subset {what}. {FIX}")
    failed = result.model_copy(update={"state": "failed", "error": failure})
    return state.with_work(position, **{"forecast" if predicts else "trained": failed})


def _warned_if_short(state: LoopState, table: Timetable, start_up: float) -> LoopState:
    """A fleet with no history is warned as soon as its first subsets have shown what one takes."""
    if table.has_warned or table.is_late or not table.unserved:
        return state
    left = table.unserved - state.count("running", "checking", "publishing", "writing")
    needed = start_up + table.first_passes_take(state.estimates, left, table.most_lanes)
    if not state.lanes:
        pulls = (state.estimates.timings.of("pull", None) or 0) * left / state.rules.limits.pulls
        needed = max(needed, pulls + table.first_passes_take(state.estimates, 1, 1))
    if state.now + needed <= table.visits_end:
        return state
    needed += table.deadline - table.visits_end
    what = "refits and forecasts" if state.rules.predicts else "refits"
    warning = (
        f"The deadline cannot be met in full: it is in {format_duration(max(0, table.deadline - state.now))}, and the "
        f"{what} alone need about {format_duration(needed)} on {counted(table.most_lanes, 'lane')} if every subset has "
        f"new rows. The batch does what it can. {FIX}"
    )
    return replace(state, timetable=replace(table, has_warned=True)).warn([warning])


def _put_off(work: Work) -> date:
    assert work.training is not None
    assert work.training.deferred is not None
    return work.training.deferred.put_off

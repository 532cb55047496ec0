"""Every decision of a running batch: one pure function of its state and an event."""

from collections.abc import Mapping, Sequence

from rpds import HashTrieMap

from sweepfleet.base.errors import CancelledError
from sweepfleet.base.frozen import replace
from sweepfleet.cache.store import DiskFullError
from sweepfleet.orchestrator.batch.loop import (
    check_steps,
    deadline_steps,
    forecast_steps,
    lane_steps,
    queues,
    subset_steps,
    training_steps,
)
from sweepfleet.orchestrator.batch.loop import messages as m
from sweepfleet.orchestrator.batch.loop.gate import Gate
from sweepfleet.orchestrator.batch.loop.state import BatchRules, LoopState
from sweepfleet.orchestrator.batch.loop.usage import Estimates, Usage, largest_first
from sweepfleet.orchestrator.batch.loop.work import Work
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.lanes.lane import LaneLostError
from sweepfleet.orchestrator.lanes.messages import BlockResult


def begin(
    rules: BatchRules, subsets: Sequence[Subset], known: Mapping[str, Usage], now: float
) -> tuple[LoopState, tuple[m.Command, ...]]:
    """`known` is what the fleet's subsets took last time, by their ids."""
    works = {position: Work(position, subset, rules.trains) for position, subset in enumerate(subsets)}
    estimates, order = Estimates.of(known.values(), rules.timings), largest_first(known)
    peak = max((each.peak_memory for each in estimates.by_size), default=0)
    state = LoopState(
        rules, now, estimates, HashTrieMap(works), {"reading": len(works)}, sized_for_peak=peak, began=now
    )
    state = check_steps.judge(replace(state, gate=Gate(seen=(HashTrieMap(),) * len(rules.checks.queries))))
    state = deadline_steps.begin(state, known)
    ordered = () if state.stopping else sorted(works.values(), key=lambda work: order(work.subset))
    return state, tuple(map(m.LookUp, ordered))


def step(state: LoopState, event: m.Event, now: float) -> tuple[LoopState, tuple[m.Command, ...]]:
    state = _advance(_take_in(replace(state, now=now), event))
    if state.has_ended:
        state = deadline_steps.close(state)
    return replace(state, commands=()), state.commands


def _take_in(state: LoopState, event: m.Event) -> LoopState:
    match event:
        case m.Found():
            return subset_steps.found(state, event)
        case m.NotAtHand(position):
            return queues.await_pull(state, position)
        case m.Published():
            return subset_steps.published(state, event)
        case m.Overtaken(position):
            return queues.look_again(state.with_work(position, made=None), position)
        case m.ForecastWritten():
            return forecast_steps.written(state, event)
        case m.Granted(grant):
            return lane_steps.granted(state, grant)
        case m.LanePlaced(lane, node, kind):
            return lane_steps.placed(state, lane, node, kind)
        case m.LaneReady(lane, warnings):
            return lane_steps.ready(state.warn(warnings), lane)
        case m.TrialsFinished(position, trials):
            return state.with_work(position, trials=trials, staging=False)
        case m.BlockEnded(lane, result):
            return _block_ended(state, lane, result)
        case m.LaneReleased(lane):
            return lane_steps.released(state, lane)
        case m.CommandFailed(command, error):
            return _command_failed(state, command, error)
        case m.Tick():
            state = check_steps.judge(deadline_steps.tick(state))
            return lane_steps.tick(training_steps.sweep_the_worst(queues.look_at_held(state)))
        case m.Interrupted():
            return replace(state, stopping=True, cancelled=True)


def _block_ended(state: LoopState, lane: str, result: BlockResult) -> LoopState:
    before = state.lanes[lane]
    state = lane_steps.block_ended(state, lane, result)
    for position in before.block:
        if visit := result.visits.get(position):
            state = subset_steps.visited(state, position, visit, before.permit.shape)
        elif position != result.going_on:
            state = queues.await_lane(state, position)
    return state


def _command_failed(state: LoopState, command: m.Command, error: BaseException) -> LoopState:
    match command:
        case m.OpenLane(permit) if isinstance(error, LaneLostError | DiskFullError | CancelledError):
            return lane_steps.failed_to_start(state, permit.id, error)
        case m.LookUp(work) | m.PullRows(work) | m.Publish(work):
            return subset_steps.command_failed(state, work.position, error)
        case m.WriteForecast(work):
            state = queues.abandon(state, work.position)
        case m.RunBlock(lane):
            block, state = state.lanes[lane].block, lane_steps.block_ended(state, lane, BlockResult())
            for position in block:
                state = subset_steps.command_failed(state, position, error)
            return state
        case m.ReleaseLane(lane):
            state = lane_steps.released(state, lane)
    return state.broken(error)


def _advance(state: LoopState) -> LoopState:
    """Start whatever can start now."""
    state = deadline_steps.line_up_sweeps(state)
    if state.stopping or state.count("ended") == len(state.subsets):
        lanes = state.lanes_that_are("placing", "starting", "idle", "busy")
        return lane_steps.release(replace(state, stopping=True), *lanes)
    return lane_steps.claim(lane_steps.go_on(queues.start_pulls(state)))

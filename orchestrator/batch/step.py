"""Every decision of a running batch: one pure function of its state and an event."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from rpds import HashTrieMap

from sweepfleet.base.errors import CancelledError
from sweepfleet.cache.store import DiskFullError
from sweepfleet.orchestrator.batch import forecast_steps, lane_steps, subset_steps
from sweepfleet.orchestrator.batch import messages as m
from sweepfleet.orchestrator.batch.costs import Costs, largest_first
from sweepfleet.orchestrator.batch.state import BatchRules, LoopState
from sweepfleet.orchestrator.batch.work import Work
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.lanes.lane import LaneLostError
from sweepfleet.orchestrator.lanes.messages import TaskResult
from sweepfleet.orchestrator.records.models import WinnerRecord


def begin(
    rules: BatchRules, subsets: Sequence[Subset], winners: Mapping[str, WinnerRecord], now: float
) -> tuple[LoopState, tuple[m.Command, ...]]:
    """`winners` are the fleet's current ones, by subset id."""
    works = {position: Work(position, subset) for position, subset in enumerate(subsets)}
    state = LoopState(rules, now, Costs.of(winners.values()), HashTrieMap(works), {"reading": len(works)})
    if not rules.trains:
        state = forecast_steps.begin(state)
        return replace(state, commands=()), state.commands
    turn = largest_first(winners)
    return state, tuple(map(m.LookUp, sorted(works.values(), key=lambda work: turn(work.subset))))


def step(state: LoopState, event: m.Event, now: float) -> tuple[LoopState, tuple[m.Command, ...]]:
    state = _advance(_take_in(replace(state, now=now), event))
    return replace(state, commands=()), state.commands


def _take_in(state: LoopState, event: m.Event) -> LoopState:
    match event:
        case m.Found():
            return subset_steps.found(state, event)
        case m.Granted(grant):
            return lane_steps.granted(state, grant)
        case m.LanePlaced(lane, node):
            return lane_steps.placed(state, lane, node)
        case m.LaneReady(lane, warnings):
            return lane_steps.ready(state.warn(warnings), lane)
        case m.TaskProgressed(position, trials):
            return state.with_work(position, trials=trials, staging=False)
        case m.TaskEnded(lane, _, result):
            shape = state.lanes[lane].permit.shape
            return subset_steps.task_ended(lane_steps.task_ended(state, lane, result), event, shape)
        case m.Published():
            return subset_steps.published(state, event)
        case m.Overtaken(position):
            return subset_steps.look_again(state.with_work(position, finish=None), position)
        case m.ForecastWritten():
            return forecast_steps.written(state, event)
        case m.LaneReleased(lane):
            return lane_steps.released(state, lane)
        case m.CommandFailed(command, error):
            return _command_failed(state, command, error)
        case m.Tick():
            return lane_steps.tick(subset_steps.look_at_held(state))
        case m.Interrupted():
            return replace(state, stopping=True, cancelled=True)


def _command_failed(state: LoopState, command: m.Command, error: BaseException) -> LoopState:
    match command:
        case m.OpenLane(permit) if isinstance(error, LaneLostError | DiskFullError | CancelledError):
            return lane_steps.failed_to_start(state, permit.id, error)
        case m.LookUp(work) | m.PullRows(work) | m.Publish(work):
            return subset_steps.command_failed(state, work.position, error)
        case m.WriteForecast(work):
            return forecast_steps.ended(state, work.position, None).broken(error)
        case m.StartTask(lane, work):
            return subset_steps.command_failed(lane_steps.task_ended(state, lane, TaskResult()), work.position, error)
        case m.ReleaseLane(lane):
            state = lane_steps.released(state, lane)
    return state.broken(error)


def _advance(state: LoopState) -> LoopState:
    """Start whatever can start now."""
    if not state.stopping and _has_done_what_it_will(state):
        if state.predicting or not state.rules.predicts:
            state = replace(state, stopping=True)
        elif not state.count("reading", "pulling", "publishing"):
            state = forecast_steps.begin(state)
    if state.stopping:
        return lane_steps.release(state, *state.lanes_that_are("placing", "starting", "idle", "busy"))
    return lane_steps.claim(lane_steps.go_on(subset_steps.start_pulls(subset_steps.sweep_the_worst(state))))


def _has_done_what_it_will(state: LoopState) -> bool:
    return state.count("ended") == len(state.subsets) or not (state.starts_work or state.count("running"))

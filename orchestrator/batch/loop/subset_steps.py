"""The way of one subset: look it up, pull it, decide, visit a lane, publish the result, and write the forecast."""

from sweepfleet.base.frozen import replace
from sweepfleet.cache.sources import LoginRefusedError, SourceError
from sweepfleet.cache.store import DamagedRecordError
from sweepfleet.orchestrator.batch.loop import check_steps, forecast_steps, giving_up, queues, training_steps
from sweepfleet.orchestrator.batch.loop import messages as m
from sweepfleet.orchestrator.batch.loop.state import LoopState
from sweepfleet.orchestrator.capacity import LaneShape
from sweepfleet.orchestrator.journal.batches import ForecastState
from sweepfleet.orchestrator.journal.fleet_records import damage
from sweepfleet.orchestrator.journal.models import Failure
from sweepfleet.orchestrator.lanes.faults import SKIP
from sweepfleet.orchestrator.lanes.messages import VisitResult
from sweepfleet.orchestrator.policy.batch_checks import Suspicion
from sweepfleet.orchestrator.policy.training import Finish, Training, first_attempt

# A subset that meets so many faults of the machine, with no trial scored between them, is taken to be their cause.
MAX_FAULTS = 6

_DAMAGED = Failure.of("", "The snapshot is damaged in the store, although it was pulled again. Check the store.")


def found(state: LoopState, event: m.Found) -> LoopState:
    position, work, training = event.position, state.subsets[event.position], None
    if stored := event.stored:
        first = first_attempt(state.rules.policy, stored)
        training = (
            replace(work.training, stored=stored)
            if work.training
            else Training(stored, first, defers=bool(state.timetable))
        )
    ahead = event.to_forecast.rows if event.to_forecast else None
    own = event.stored.rows if event.stored else ahead
    # A mistyped key is told as such, and says nothing about the load.
    state, forecast = check_steps.saw(state, position, (None, None) if event.unlisted else (own, ahead)), work.forecast
    if event.to_forecast and not event.to_forecast.rows.snapshot.rows:
        forecast = ForecastState(state="empty", error=None if work.trains else event.unlisted)
    elif event.forecast_error:
        forecast = ForecastState(state="failed", error=event.forecast_error)
    seconds = work.pull_seconds if event.pull_seconds is None else event.pull_seconds
    state = giving_up.pull_worked(state).with_work(
        position, training=training, to_forecast=event.to_forecast, forecast=forecast, pull_seconds=seconds
    )
    if not work.trains:
        return forecast_steps.go_on(state, position)
    if event.unlisted:
        return queues.publish(state, position, Finish("empty", failure=event.unlisted))
    return training_steps.decide(state, position, is_read=True)


def visited(state: LoopState, position: int, result: VisitResult, lane: LaneShape) -> LoopState:
    """Take in what a lane has done for a subset."""
    state = training_steps.take_in(state.warn(result.warnings), position, result)
    state, failure = _count_faults(state, position, result, lane)
    if result.is_checked:
        state = state.with_work(position, is_checked=True)
    if result.objection and not state.rules.checks.accept:
        return check_steps.suspect(state, position, Suspicion("custom", result.objection.summary))
    if result.objection:
        state = state.warn([f'--accept has overruled the check "custom". {result.objection.cause}'])
    work = state.subsets[position]
    if result.snapshot_missing and not work.pulled_again:
        return queues.await_pull(state.with_work(position, pulled_again=True, made=None), position)
    failure = result.failure or failure or (_DAMAGED if result.snapshot_missing else None)
    if not work.trains:
        if work.made:
            return queues.publish(state, position, None)
        return forecast_steps.failed(state, position, failure) if failure else queues.look_again(state, position)
    if result.failure and result.failure.kind == SKIP:
        return queues.publish(state, position, Finish("skipped", reason=result.failure.message))
    if result.failure:
        return training_steps.failed(state, position, result.failure)
    return training_steps.after_visit(state, position, result, failure)


def published(state: LoopState, event: m.Published) -> LoopState:
    position, serving = event.position, event.outcome.serving if event.outcome else None
    if state.subsets[position].trains:
        state = training_steps.published(state, event)
    if found := state.subsets[position].to_forecast:
        state = state.with_work(position, to_forecast=replace(found, serving=serving.model if serving else None))
    return forecast_steps.go_on(state, position)


def command_failed(state: LoopState, position: int, error: BaseException) -> LoopState:
    """A fault of one query or one record fails its subset. Any other would strike the rest too, and stops the batch."""
    work = state.subsets[position]
    if isinstance(error, DamagedRecordError) and work.stage != "publishing":
        return _failed(state, position, damage(error))
    if not isinstance(error, SourceError) or isinstance(error, LoginRefusedError):
        return queues.abandon(state, position).broken(error)
    state = _failed(state, position, Failure.of("", str(error)))
    return giving_up.pull_failed(state, error) if work.trains or not state.rules.trains else state


def _failed(state: LoopState, position: int, failure: Failure) -> LoopState:
    state = check_steps.saw(state, position)
    if state.subsets[position].trains:
        return queues.publish(state, position, Finish("failed", failure=failure))
    return forecast_steps.failed(state, position, failure)


def _count_faults(
    state: LoopState, position: int, result: VisitResult, lane: LaneShape
) -> tuple[LoopState, Failure | None]:
    """Ask for a larger lane if the visit ran out of something that some node has more of. Give up after too many."""
    if not result.faults:
        return state, None
    work, room = state.subsets[position], queues.room_to_grow(state.rules, lane)
    needed = {fault.shortage: room[fault.shortage] for fault in result.faults if fault.shortage in room}
    others = [fault for fault in result.faults if fault.shortage not in room]
    faults = (work.faults if result.scored == work.scored else 0) + bool(others)
    memory, gpu = int(needed.get("memory", work.least_memory)), needed.get("gpu", work.least_gpu)
    state = state.with_work(position, faults=faults, scored=result.scored, least_memory=memory, least_gpu=gpu)
    if faults < MAX_FAULTS or not others:
        return state, None
    return state, others[-1].model_copy(update={"message": f"{others[-1].message} ({MAX_FAULTS} times in a row)"})

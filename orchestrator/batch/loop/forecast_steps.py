"""A subset's forecast, once its training has ended. Usually the visit that trained it has made the forecast too."""

from sweepfleet.base.frozen import replace
from sweepfleet.orchestrator.batch.loop import messages as m
from sweepfleet.orchestrator.batch.loop import queues
from sweepfleet.orchestrator.batch.loop.state import LoopState
from sweepfleet.orchestrator.journal.batches import ForecastState
from sweepfleet.orchestrator.journal.models import Failure
from sweepfleet.orchestrator.policy.forecasting import NO_MODEL, model_for, needs_the_past


def go_on(state: LoopState, position: int) -> LoopState:
    """Write the forecast if it came from the model that the store now calls for, or else have it made."""
    work, policy = state.subsets[position], state.rules.policy
    if work.forecast or not state.rules.predicts or state.stopping:
        return queues.end(state, position, work.forecast)
    found, made = work.to_forecast, work.made
    if found is None or (found.past is None and needs_the_past(policy, found.serving)):
        return queues.look_again(state.with_work(position, made=None), position)
    if isinstance(model := model_for(policy, found, work.own), Failure):
        ending = ForecastState(state="no_model" if model.kind == NO_MODEL else "failed", error=model)
        return queues.end(state, position, ending)
    if made is None or made.model != (model.id if model else None):
        return queues.await_lane(state.with_work(position, made=None), position)
    if isinstance(made.rows, Failure):
        return failed(state, position, made.rows)
    forecast = ForecastState(state="done" if model else "fallback", rows=made.rows.count, model=made.model)
    state = state.with_work(position, stage="writing", forecast=forecast)
    return state.give(m.WriteForecast(state.subsets[position], made.rows))


def written(state: LoopState, event: m.ForecastWritten) -> LoopState:
    state = replace(state, claim_due=True) if state.is_backed_up else state
    if event.error:
        return failed(state, event.position, Failure.of("", event.error))
    if event.kept:
        return queues.end(state.warn([event.kept]), event.position, ForecastState(state="kept", reason=event.kept))
    return queues.end(state, event.position, state.subsets[event.position].forecast)


def failed(state: LoopState, position: int, failure: Failure) -> LoopState:
    made = state.subsets[position].made
    return queues.end(state, position, ForecastState(state="failed", model=made.model if made else None, error=failure))

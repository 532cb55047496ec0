"""A subset's forecast, once its training has ended. Usually the visit that trained it has made the forecast too."""

from sweepfleet.base.frozen import replace
from sweepfleet.orchestrator.batch.loop import check_steps, queues
from sweepfleet.orchestrator.batch.loop import messages as m
from sweepfleet.orchestrator.batch.loop.state import LoopState
from sweepfleet.orchestrator.journal.batches import ForecastState
from sweepfleet.orchestrator.journal.models import Failure
from sweepfleet.orchestrator.lanes.messages import ForecastRows
from sweepfleet.orchestrator.policy.batch_checks import Suspicion
from sweepfleet.orchestrator.policy.forecasting import NO_MODEL, SKIPPED, model_for, needs_the_past


def go_on(state: LoopState, position: int) -> LoopState:
    """Write the forecast if it came from the model that the store now calls for, or else have it made."""
    work, policy = state.subsets[position], state.rules.policy
    if work.forecast or not state.rules.predicts or (state.stopping and not state.is_out_of_time):
        return queues.end(state, position, work.forecast)
    found, made = work.to_forecast, work.made
    if found is None or (found.past is None and needs_the_past(policy, found.serving)):
        return queues.look_again(state.with_work(position, made=None), position)
    if work.trained and work.trained.state == "skipped":
        state = state.with_work(position, to_forecast=(found := replace(found, skipped=work.trained.reason)))
    if isinstance(model := model_for(policy, found, work.own), Failure):
        if model.kind == SKIPPED:
            return check_steps.suspect(state, position, Suspicion("prepare", model.message))
        ending = ForecastState(state="no_model" if model.kind == NO_MODEL else "failed", error=model)
        return queues.end(state, position, ending)
    if model and work.first_pass and model.id == work.first_pass.model:
        return queues.end(state, position, None)
    if made is None or made.model != (model.id if model else None):
        return queues.await_lane(state.with_work(position, made=None), position)
    if isinstance(made.rows, Failure):
        return failed(state, position, made.rows)
    if suspicion := check_steps.of_forecast(state, work):
        return check_steps.suspect(state, position, suspicion)
    forecast = ForecastState(state="done" if model else "fallback", rows=made.rows.count, model=made.model)
    state = state.with_work(position, stage="writing", forecast=forecast)
    return state.give(m.WriteForecast(state.subsets[position], made.rows))


def written(state: LoopState, event: m.ForecastWritten) -> LoopState:
    state = replace(state, claim_due=True) if state.is_backed_up else state
    if event.error:
        return failed(state, event.position, Failure.of("", event.error))
    if event.kept:
        return queues.end(state.warn([event.kept]), event.position, ForecastState(state="kept", reason=event.kept))
    work = state.subsets[event.position]
    assert work.made is not None
    assert isinstance(work.made.rows, ForecastRows)
    return queues.end(state.with_work(work.position, written=work.made.rows.measures), work.position, work.forecast)


def failed(state: LoopState, position: int, failure: Failure) -> LoopState:
    made = state.subsets[position].made
    return queues.end(state, position, ForecastState(state="failed", model=made.model if made else None, error=failure))

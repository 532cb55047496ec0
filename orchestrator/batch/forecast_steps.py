"""A batch's forecasts, which follow its training. They wait for pulls and lanes in subset_steps.py."""

from dataclasses import replace

from rpds import HashTrieMap, Queue

from sweepfleet.orchestrator.batch import messages as m
from sweepfleet.orchestrator.batch.state import LoopState
from sweepfleet.orchestrator.batch.waiting import WaitingLine
from sweepfleet.orchestrator.batch.work import ToForecast, Work
from sweepfleet.orchestrator.fleet.resources import Resources
from sweepfleet.orchestrator.lanes.messages import ForecastRows
from sweepfleet.orchestrator.policy.rules import Policy
from sweepfleet.orchestrator.records.batches import ForecastState
from sweepfleet.orchestrator.records.models import Failure

# Past either of these, lanes wait for the target, so that memory does not grow with the number of subsets.
MAX_UNWRITTEN = 500
MAX_UNWRITTEN_BYTES = 256 * 2**20

_NO_MODEL = Failure.of("No model", "no model serves this subset. Train it, or give the fleet a `fallback`.")


def begin(state: LoopState) -> LoopState:
    """Every subset is predicted, also one whose training has failed or was given up: its earlier model serves."""

    def forecast_of(work: Work) -> Work:
        trained = replace(work, stage="ended", finish=work.finish if work.stage == "ended" else None).shown
        return Work(work.position, work.subset, predicts=True, trained=trained if state.rules.trains else None)

    works = [forecast_of(state.subsets[position]) for position in range(len(state.subsets))]
    return replace(
        state,
        predicting=True,
        subsets=HashTrieMap(enumerate(works)),
        counts={"reading": len(works)},
        to_pull=Queue(),
        waiting=WaitingLine(),
        held=(),
        worse=HashTrieMap(),
        first_failures={"pull": ()},
    ).give(*map(m.LookUp, works))


def one_host(resources: Resources) -> Resources:
    """A forecast is one call, so a batch that only predicts needs no room for parallel trials."""
    return replace(resources, parallel_trials=1)


def without_a_task(policy: Policy, found: ToForecast) -> ForecastState | None:
    if not found.rows.snapshot.rows:
        return ForecastState(state="empty")
    return None if found.model or "fallback" in policy.functions else ForecastState(state="no_model", error=_NO_MODEL)


def made(state: LoopState, position: int, rows: ForecastRows) -> LoopState:
    forecast = ForecastState(state="done" if rows.model else "fallback", rows=rows.count, model=rows.model)
    state = state.with_work(position, stage="publishing", forecast=forecast)
    state = replace(state, unwritten={**state.unwritten, position: len(rows.content)})
    return state.give(m.WriteForecast(state.subsets[position], rows))


def written(state: LoopState, event: m.ForecastWritten) -> LoopState:
    unwritten = {position: size for position, size in state.unwritten.items() if position != event.position}
    state = replace(state, unwritten=unwritten, claim_due=state.claim_due or is_backed_up(state))
    if event.error:
        return failed(state, event.position, Failure.of("", event.error))
    if event.kept:
        return ended(state.warn([event.kept]), event.position, ForecastState(state="kept", reason=event.kept))
    return ended(state, event.position, state.subsets[event.position].forecast)


def is_backed_up(state: LoopState) -> bool:
    return len(state.unwritten) >= MAX_UNWRITTEN or sum(state.unwritten.values()) >= MAX_UNWRITTEN_BYTES


def failed(state: LoopState, position: int, failure: Failure) -> LoopState:
    found = state.subsets[position].to_forecast
    model = found.model.id if found and found.model else None
    return ended(state, position, ForecastState(state="failed", model=model, error=failure))


def ended(state: LoopState, position: int, forecast: ForecastState | None) -> LoopState:
    return state.with_work(position, stage="ended", forecast=forecast, to_forecast=None)

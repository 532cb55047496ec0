"""What a row of the report's table says of its subset's serving model and forecasts."""

from typing import Any

from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.journal.models import Verdict
from sweepfleet.orchestrator.results.overview import reason_for, scored_on
from sweepfleet.orchestrator.results.status import LastForecast, SubsetStatus


def serving_facts(status: SubsetStatus, store: Store) -> dict[str, Any]:
    """JSON for subsets.js and sweep.js."""
    serving, backtest = status.serving, status.backtest
    return {
        "serving": serving and {"since": round(serving.since), "pinned": serving.pinned, **_verdict(serving.verdict)},
        "heldBack": status.held_back and _verdict(status.held_back),
        "backtest": backtest and {"model": backtest.id, "score": backtest.score},
        "forecasts": [_forecast(each, store) for each in status.forecasts],
    }


def _verdict(verdict: Verdict) -> dict[str, Any]:
    scores = {"score": verdict.score, "rivalScore": verdict.rival_score, "scoredOn": scored_on(verdict)}
    return {"model": verdict.model, "rival": verdict.rival, "why": reason_for(verdict), **scores}


def _forecast(last: LastForecast, store: Store) -> dict[str, Any]:
    made, error = last.made, last.made.error
    return {
        "to": last.to,
        "state": made.state,
        "rows": made.rows,
        "model": made.model,
        "batch": last.batch.heading.id,
        "reason": last.reason,
        "error": error and error.summary,
        "log": store.locate(error.log) if error and error.log else None,
    }

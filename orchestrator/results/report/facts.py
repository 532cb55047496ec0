"""What a subset's open row says of it in words. Whatever may be older than last night has its date."""

import json
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from sweepfleet.base.units import counted, format_duration
from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.journal.models import Failure, Verdict, WinnerRecord
from sweepfleet.orchestrator.results.overview import reason_for, scored_on
from sweepfleet.orchestrator.results.report.sweeps import SweepSummary
from sweepfleet.orchestrator.results.status import LastForecast, SubsetStatus

Fact = tuple[str, str]


def when(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC"


def score_text(score: float | None) -> str:
    return "no score" if score is None else f"{score:.5g}"


def winner_verdict(status: SubsetStatus) -> Verdict | None:
    """Give the verdict on the latest winner, whether it serves or not."""
    return status.held_back or (status.serving.verdict if status.serving else None)


def what_happened(status: SubsetStatus, store: Store) -> list[Fact]:
    """What became of the subset, its model and its forecasts."""
    serving, facts = status.serving, list[Fact]()
    facts += [("Error", _failure(status.error, store))] if status.error else []
    facts += [("Why", status.reason)] if status.reason else []
    facts += [] if status.listed else [("Unlisted", "The last full batch did not list this subset.")]
    if serving:
        since = f"since {when(serving.since)}{', pinned' * serving.pinned}"
        facts.append(("Serves", f"{serving.model.id} of {serving.model.day}, {since}: {_verdict(serving.verdict)}"))
    if status.held_back and status.winner:
        facts.append(("Held back", f"{status.winner.id} of {status.winner.day}: {_verdict(status.held_back)}"))
    for each in reversed(status.outcome.withdrawn if status.outcome else ()):
        facts.append(("Rolled back", f"{each.id} of {each.night.run_date}, on {when(each.time)}"))
    if status.outcome and (sweep := status.outcome.deferred):
        facts.append(("Deferred", f"A deadline has kept its sweep from finishing since {sweep.put_off}. It stays due."))
    if side := status.backtest:
        facts.append(("Side run", f"{side.id} of {side.day} scored {score_text(side.score)}, and does not serve"))
    return facts + [("Forecast", _forecast(each, store)) for each in status.forecasts]


def about_the_winner(status: SubsetStatus, sweep: SweepSummary, store: Store) -> Iterator[Fact]:
    if (winner := status.winner) is None:
        yield "Latest winner", "None: the subset has no rows." if status.state == "empty" else "None yet."
        return
    how = f"a refit of the sweep of {winner.swept_on}" if winner.work == "refit" else "a sweep"
    stale = " It is stale: a later batch gave no model." * status.stale
    yield (
        "Latest winner",
        f"{winner.id} of {winner.day}, from {how}, in {format_duration(winner.trial_seconds)}.{stale}",
    )
    yield "Score", _score(status, winner)
    if sweep.gain_over_first is not None:
        yield "Gain from tuning", f"{sweep.gain_over_first:.1%} over the sweep's first trial"
    if status.next_sweep:
        yield "Next sweep", str(status.next_sweep)
    yield "Configuration", json.dumps(winner.config, ensure_ascii=False)
    yield from ((name, _pairs(each)) for name, each in (("Metrics", winner.metrics), ("Params", winner.params)) if each)
    rows = f"snapshot {winner.parts['rows'][:8]} ({counted(winner.rows, 'row')})"
    yield "Made from", f"{rows}, code {winner.code[:8]}, batch {winner.batch}"
    if winner.checkpoint:
        yield "Checkpoint", store.locate(winner.checkpoint.location)


def _score(status: SubsetStatus, winner: WinnerRecord) -> str:
    text, verdict = f"{winner.metric} {score_text(winner.score)}", winner_verdict(status)
    if (previous := status.outcome.previous_score if status.outcome else None) is None:
        return text
    text += f", and {score_text(previous)} for the winner before it, each on its own rows."
    if verdict and verdict.evaluated:
        return text
    return f"{text} The two were not scored on the same rows, so this does not say which model is better."


def _verdict(verdict: Verdict) -> str:
    why, scores = reason_for(verdict), f"{score_text(verdict.score)} against {score_text(verdict.rival_score)}"
    if verdict.rival is None or scores in why:
        return why
    return f"{why}\n{scores} of {verdict.rival}, scored on {scored_on(verdict)}"


def _forecast(last: LastForecast, store: Store) -> str:
    made = last.made
    is_written = made.state in ("done", "fallback")
    state = f"{counted(made.rows, 'row')} from {made.model or 'the fallback'}" if is_written else made.state
    lines = (f"{last.batch.run_date} to {last.to}: {state.replace('_', ' ')}", last.reason)
    return "\n".join(filter(None, (*lines, _failure(made.error, store) if made.error else None)))


def _failure(error: Failure, store: Store) -> str:
    return error.summary + (f"\nLog: {store.locate(error.log)}" if error.log else "")


def _pairs(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} = {f'{each:.5g}' if isinstance(each, float) else each}" for name, each in values.items())

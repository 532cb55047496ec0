"""A fleet's status, for people and as JSON."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from operator import attrgetter
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from sweepfleet.base.units import counted, format_duration
from sweepfleet.cache.store import Store
from sweepfleet.display.accuracy import standing_view
from sweepfleet.display.words import (
    forecasts_line,
    harmless,
    held_back_view,
    number,
    some_of,
    state_counts,
    state_word,
    table,
)
from sweepfleet.orchestrator.fleet.subsets import label_of
from sweepfleet.orchestrator.journal.models import Failure, Night, Verdict
from sweepfleet.orchestrator.results.failures import Cause
from sweepfleet.orchestrator.results.overlay import BatchStatus, Phase
from sweepfleet.orchestrator.results.status import (
    FleetStatus,
    LastForecast,
    Lazy,
    SubsetStatus,
    TargetStatus,
)

_CAUSES_SHOWN = 10
_LOGS_SHOWN = 5
_TRENDS_SHOWN = 10
_SERVING_SHOWN = 10
_LABEL = attrgetter("label")
_BARS = "▁▂▃▄▅▆▇█"
_SWEEP_MARK = "•"
_STALE_BECAUSE = {"failed": "its last run failed", "empty": "it has no rows now", "skipped": "it was skipped"}
_FORECAST_BECAUSE = {"empty": "it has no rows to predict", "fallback": "no model serves it"}
_SERVED_BY = {
    "latest": "by the latest winner",
    "held_back": "by an earlier model",
    "none": "without a model",
}
_PHASE_STYLES: Mapping[Phase, str] = {
    "running": "cyan",
    "finished": "green",
    "cancelled": "yellow",
    "stopped": "red",
    "died": "red",
}


def status_view(status: FleetStatus, store: Store) -> Iterator[RenderableType]:
    heading = Text.assemble((status.fleet, "bold"), f": {counted(len(status), 'subset')}")
    heading = Text("; ").join(filter(None, (heading, state_counts(status.counts()))))
    yield Text("\n").join([heading, *(forecasts_line(each.to, each.counts(), each.rows) for each in status.targets)])
    for batch, objection in status.objections():
        yield Text(harmless(f"\nBatch {batch.heading.id}: {objection.headline(status.fleet)}"), "red bold")
    yield from standing_view(status.accuracy)
    if batches := status.current_batches():
        yield Text()
        yield table(("batch", "state", "started", "time", "subsets"), map(_batch_row, batches))
    for batch in batches:
        if batch.phase == "died":
            kept = ": its finished trials are kept" if batch.heading.trains else ""
            yield Text(f"Batch {batch.heading.id} died. Run it again{kept}.", "red")
        elif batch.error:
            yield Text(harmless(f"Batch {batch.heading.id}: {batch.error}"), "red")
    for warning in status.warnings():
        yield Text(harmless(f"Warning: {warning}"), "yellow")
    if rows := [*_unsettled_rows(status), *(row for each in status.targets for row in _unsettled_forecasts(each))]:
        yield Text()
        yield table(("state", "subsets", "why", "which"), rows, right=("subsets",))
    yield from _serving_view(status)
    yield from held_back_view(Lazy(status.held_back(), lambda each: (each.label, each.held_back)))
    yield from _nights_view(status)
    for count, cause in status.trial_causes()[:_CAUSES_SHOWN]:
        labels = some_of([label_of(subset) for subset, _ in cause.subsets])
        yield Text(f"\n{counted(count, 'trial')} failed: {harmless(cause.headline)}\n  in {labels}", "yellow")
    for to, causes in _causes(status):
        for cause in causes[:_CAUSES_SHOWN]:
            yield from _cause_lines(cause, to, store)
        if len(causes) > _CAUSES_SHOWN:
            yield Text(f"\nand {counted(len(causes) - _CAUSES_SHOWN, 'more cause')}: --json lists them all.")


def status_document(status: FleetStatus, store: Store) -> dict[str, Any]:
    def log_of(failure: Failure | None) -> str | None:
        return store.locate(failure.log) if failure and failure.log else None

    def failure_facts(failure: Failure | None) -> dict[str, str | None]:
        return {"error": failure.summary if failure else None, "log": log_of(failure)}

    def verdict_facts(verdict: Verdict) -> dict[str, Any]:
        facts = verdict.model_dump(include={"model", "score", "rival", "rival_score", "evaluated", "why"})
        return facts | failure_facts(verdict.error)

    def forecast_facts(last: LastForecast) -> dict[str, Any]:
        made, batch = last.made, last.batch.heading
        facts = {"to": last.to, "status": made.state, "reason": last.reason, "rows": made.rows, "model": made.model}
        return facts | {"batch": batch.id, "params": batch.params} | failure_facts(made.error)

    return {
        "fleet": status.fleet,
        "counts": status.counts(),
        "serving": status.serving_counts(),
        "accuracy": status.accuracy.to_json() if status.accuracy else None,
        "forecasts": [
            {"to": each.to, "batch": each.batch.heading.id, "counts": each.counts(), "rows": each.rows}
            for each in status.targets
        ],
        "batches": [
            {
                "batch": batch.heading.id,
                "state": batch.phase,
                "started": _instant(batch.heading.started),
                "ended": batch.heading.ended and _instant(batch.heading.ended),
                "seconds_left": batch.seconds_left,
                "counts": batch.counts(),
                "error": batch.error,
                "trains": batch.heading.trains,
                "to": batch.heading.to,
                "no_promote": batch.heading.no_promote,
                "accepted": batch.heading.accepted,
                "forecasts": batch.forecast_counts() if batch.heading.to else None,
            }
            for batch in status.current_batches()
        ],
        "subsets": [
            {
                "subset": each.subset,
                "status": each.state,
                "reason": each.reason,
                "stale": each.stale,
                "trials": each.trials,
                "score": each.winner and each.winner.score,
                "batch": each.batch,
                **failure_facts(each.error),
                "listed": each.listed,
                "failed_trials": each.failed_trials,
                "trial_error": each.winner and each.winner.trial_error,
                "nights": [{**asdict(night), "run_date": night.run_date.isoformat()} for night in each.nights],
                "next_sweep": each.next_sweep and each.next_sweep.isoformat(),
                "model": each.winner and each.winner.id,
                "serving": each.serving and each.serving.model.id,
                "serving_score": each.serving and each.serving.model.score,
                "serving_since": each.serving and _instant(each.serving.since),
                "pinned": each.pinned,
                "promotion": each.serving and verdict_facts(each.serving.verdict),
                "held_back": each.held_back and verdict_facts(each.held_back),
                "backtest": each.backtest and {"model": each.backtest.id, "score": each.backtest.score},
                "forecasts": [forecast_facts(last) for last in each.forecasts],
            }
            for each in status.subsets
        ],
        "failures": [
            {
                "error": cause.example.summary,
                "traceback": cause.example.traceback,
                "subsets": [subset for subset, _ in cause.subsets],
                "to": to,
            }
            for to, causes in _causes(status)
            for cause in causes
        ],
        "objections": [each.model_dump() | {"batch": batch.heading.id} for batch, each in status.objections()],
        "warnings": status.warnings(),
    }


def _causes(status: FleetStatus) -> list[tuple[str | None, list[Cause]]]:
    """Those of training, which has no target, and then those of each target's forecasts."""
    return [(None, status.causes()), *((each.to, each.causes) for each in status.targets)]


def _batch_row(batch: BatchStatus) -> tuple[str | Text, ...]:
    state, took = batch.heading, format_duration(batch.until - batch.heading.started)
    if (left := batch.seconds_left) is not None:
        took += f", about {format_duration(left)} left"
    counts = [state_counts(batch.counts())] if state.trains else []
    if forecasts := batch.forecast_counts():
        counts.append(Text("forecasts: ") + state_counts(forecasts))
    style = "yellow" if batch.phase == "finished" and batch.has_failures else _PHASE_STYLES[batch.phase]
    return (
        state.id,
        Text(batch.phase + " (side run)" * state.no_promote, style),
        _local(state.started),
        took,
        Text("; ").join(counts),
    )


def _unsettled_rows(status: FleetStatus) -> Iterator[tuple[str | Text, ...]]:
    def name(each: SubsetStatus) -> str:
        is_training = each.state == "running" and not each.reason
        return f"{each.label} ({each.trials} of {counted(each.trials_wanted, 'trial')})" if is_training else each.label

    groups = list(status.unsettled().items())
    # Users often put a subset's own numbers into the reason for a Skip.
    rare = dict([group for group in groups if group[0][0] == "skipped"][_CAUSES_SHOWN:])
    for (state, reason), subsets in (group for group in groups if group[0] not in rare):
        yield _group_row(state_word(state), reason, subsets, name)
    if others := [(subsets, at) for subsets in rare.values() for at in range(len(subsets))]:
        skipped = Lazy(others, lambda place: place[0][place[1]])
        yield _group_row(state_word("skipped"), "other reasons: --json gives them", skipped)
    for why, subsets in status.stale().items():
        yield _group_row(state_word("stale"), f"{_STALE_BECAUSE[why]}, so its winner is an earlier one", subsets)
    if unlisted := status.unlisted():
        yield _group_row(Text("unlisted", "dim"), "the last full batch did not list it", unlisted)


def _unsettled_forecasts(target: TargetStatus) -> Iterator[tuple[str | Text, ...]]:
    for (state, reason), subsets in target.unsettled().items():
        yield _group_row(Text("forecast ") + state_word(state), reason or _FORECAST_BECAUSE.get(state), subsets)


def _group_row(
    state: Text, reason: str | None, subsets: Sequence[SubsetStatus], name: Callable[[SubsetStatus], str] = _LABEL
) -> tuple[str | Text, ...]:
    return state, f"{len(subsets):,}", harmless(reason or ""), some_of(Lazy(subsets, name))


def _serving_view(status: FleetStatus) -> Iterator[RenderableType]:
    if not (served := status.served()):
        return
    counts = status.serving_counts()
    parts = (f"{counts[name]:,} {words}" for name, words in _SERVED_BY.items() if counts[name])
    pinned = f"; {counts['pinned']:,} pinned" if counts["pinned"] else ""
    yield Text(f"\nServing: {', '.join(parts)}{pinned}.")
    shown = [(each, each.serving) for each in served[:_SERVING_SHOWN] if each.serving]
    rows = (
        (
            each.label,
            it.model.id,
            number(it.model.score),
            _local(it.since),
            "pinned" * it.pinned,
            harmless(it.verdict.why),
        )
        for each, it in shown
    )
    yield table(("subset", "serves", "score", "since", "", "why"), rows, right=("score",))
    if len(shown) < len(served):
        yield Text(
            f"These {len(shown)} of {len(served):,} are pinned or have served longest. The report and --json have all."
        )
    if backtests := Lazy(status.with_backtest(), _LABEL):
        yield Text(f"A newer model from a side run or a backfill does not serve in {some_of(backtests)}.")


def _nights_view(status: FleetStatus) -> Iterator[RenderableType]:
    trends, due = status.trends(worst_first=False), status.sweeps_due()
    shown = status.trends(worst_first=True)[:_TRENDS_SHOWN] if len(trends) > _TRENDS_SHOWN else trends
    if shown:
        headings = ("subset", f"nights ({_SWEEP_MARK} before a sweep)", "score", "next sweep" if due else "")
        rows = (
            (each.label, _trend(each.nights), number(each.nights[-1].score), str(each.next_sweep or ""))
            for each in shown
        )
        yield Text()
        yield table(headings, rows, right=("score",))
    if len(shown) < len(trends):
        yield Text(f"These {len(shown)} of {len(trends):,} subsets fared worst lately. The report and --json have all.")
    if due:
        yield Text(f"\nThe next sweeps are due on {min(due)}, for {counted(due[min(due)], 'subset')}.")


def _trend(nights: Sequence[Night]) -> Text:
    low, high = min(night.score for night in nights), max(night.score for night in nights)
    trend = Text()
    for night in nights:
        bar = _BARS[round((night.score - low) / ((high - low) or 1) * (len(_BARS) - 1))]
        trend.append(*((_SWEEP_MARK + bar, "cyan") if night.work == "sweep" else (bar, "")))
    return trend


def _cause_lines(cause: Cause, to: str | None, store: Store) -> Iterator[Text]:
    what = f"{counted(len(cause.subsets), 'forecast')} to {to}" if to else f"{len(cause.subsets):,}"
    yield Text(harmless(f"\n{what} failed: {cause.headline}"), "red bold")
    for line in cause.example.summary.splitlines()[1:_LOGS_SHOWN]:
        yield Text(f"  {harmless(line)}", "red")
    logs = [(subset, failure.log) for subset, failure in cause.subsets if failure.log][:_LOGS_SHOWN]
    for subset, log in logs:
        yield Text(f"  {label_of(subset)}  {store.locate(log)}")
    named = [subset for subset, _ in logs]
    if rest := [(subset, failure) for subset, failure in cause.subsets if subset not in named]:
        where = " (--json gives each one's log)" if any(failure.log for _, failure in rest) else ""
        yield Text(f"  {some_of([label_of(subset) for subset, _ in rest])}{where}")


def _local(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M}"


def _instant(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()

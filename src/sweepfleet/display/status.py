"""A fleet's status, for people and as JSON."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from sweepfleet.base.units import counted, format_duration
from sweepfleet.cache.store import Store
from sweepfleet.display.words import harmless, number, some_of, state_counts, state_word, table
from sweepfleet.orchestrator.fleet.subsets import label_of
from sweepfleet.orchestrator.records.batches import FINAL_STATES, STATES
from sweepfleet.orchestrator.records.failures import Cause
from sweepfleet.orchestrator.records.models import Failure, Night, badness
from sweepfleet.orchestrator.records.status import BatchStatus, FleetStatus, Phase, SubsetStatus

_CAUSES_SHOWN = 10
_LOGS_SHOWN = 5
_TRENDS_SHOWN = 10
_BARS = "▁▂▃▄▅▆▇█"
_SWEEP_MARK = "•"
_STALE_BECAUSE = {"failed": "its last run failed", "empty": "it has no rows now", "skipped": "it was skipped"}
_PHASE_STYLES: Mapping[Phase, str] = {
    "running": "cyan",
    "finished": "green",
    "cancelled": "yellow",
    "stopped": "red",
    "died": "red",
}


def status_view(status: FleetStatus, store: Store) -> Iterator[RenderableType]:
    heading = Text.assemble((status.fleet, "bold"), f": {counted(len(status.subsets), 'subset')}")
    yield Text("; ").join(filter(None, (heading, state_counts(status.counts()))))
    if batches := status.current_batches():
        yield Text()
        yield table(("batch", "state", "started", "time", "subsets"), map(_batch_row, batches))
    for batch in batches:
        if batch.phase == "died":
            yield Text(f"Batch {batch.state.id} died. Run it again: its finished trials are kept.", "red")
        elif batch.error:
            yield Text(harmless(f"Batch {batch.state.id}: {batch.error}"), "red")
    for warning in status.warnings():
        yield Text(harmless(f"Warning: {warning}"), "yellow")
    if rows := list(_unsettled_rows(status)):
        yield Text()
        yield table(("state", "subsets", "why", "which"), rows, right=("subsets",))
    yield from _nights_view(status)
    for count, cause in status.trial_causes()[:_CAUSES_SHOWN]:
        labels = some_of([label_of(subset) for subset, _ in cause.subsets])
        yield Text(f"\n{counted(count, 'trial')} failed: {harmless(cause.headline)}\n  in {labels}", "yellow")
    causes = status.causes()
    for cause in causes[:_CAUSES_SHOWN]:
        yield from _cause_lines(cause, store)
    if len(causes) > _CAUSES_SHOWN:
        yield Text(f"\nand {counted(len(causes) - _CAUSES_SHOWN, 'more cause')}: --json lists them all.")


def status_document(status: FleetStatus, store: Store) -> dict[str, Any]:
    def log_of(failure: Failure | None) -> str | None:
        return store.locate(failure.log) if failure and failure.log else None

    return {
        "fleet": status.fleet,
        "counts": status.counts(),
        "batches": [
            {
                "batch": batch.state.id,
                "state": batch.phase,
                "started": _instant(batch.state.started),
                "ended": batch.state.ended and _instant(batch.state.ended),
                "seconds_left": batch.seconds_left,
                "counts": batch.counts(),
                "error": batch.error,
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
                "error": each.error and each.error.summary,
                "log": log_of(each.error),
                "listed": each.listed,
                "failed_trials": each.failed_trials,
                "trial_error": each.winner and each.winner.trial_error,
                "nights": [night.model_dump(mode="json") for night in each.nights],
                "next_sweep": each.next_sweep and each.next_sweep.isoformat(),
            }
            for each in status.subsets
        ],
        "failures": [
            {
                "error": cause.example.summary,
                "traceback": cause.example.traceback,
                "subsets": [subset for subset, _ in cause.subsets],
            }
            for cause in status.causes()
        ],
        "warnings": status.warnings(),
    }


def _batch_row(batch: BatchStatus) -> tuple[str | Text, ...]:
    took = format_duration(batch.until - batch.state.started)
    if (left := batch.seconds_left) is not None:
        took += f", about {format_duration(left)} left"
    started = f"{datetime.fromtimestamp(batch.state.started):%Y-%m-%d %H:%M}"
    return batch.state.id, Text(batch.phase, _PHASE_STYLES[batch.phase]), started, took, state_counts(batch.counts())


def _unsettled_rows(status: FleetStatus) -> Iterator[tuple[str | Text, ...]]:
    def name(each: SubsetStatus) -> str:
        is_training = each.state == "running" and not each.reason
        return f"{each.label} ({each.trials} of {counted(each.trials_wanted, 'trial')})" if is_training else each.label

    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for each in sorted(status.subsets, key=lambda each: STATES.index(each.state)):
        if each.state in ("not_run", "skipped") or each.state not in FINAL_STATES:
            groups[each.state, each.reason or ""].append(name(each))
    for each in status.subsets:
        if each.outcome and each.stale:
            why = _STALE_BECAUSE[each.outcome.status]
            groups["stale", f"{why}, so its winner is an earlier one"].append(each.label)
    # Users often put a subset's own numbers into the reason for a Skip.
    for key in [key for key in groups if key[0] == "skipped"][_CAUSES_SHOWN:]:
        groups["skipped", "other reasons: --json gives them"] += groups.pop(key)
    for (state, reason), labels in groups.items():
        yield state_word(state), f"{len(labels):,}", harmless(reason), some_of(labels)
    if unlisted := [each.label for each in status.subsets if not each.listed]:
        yield Text("unlisted", "dim"), f"{len(unlisted):,}", "the last full batch did not list it", some_of(unlisted)


def _nights_view(status: FleetStatus) -> Iterator[RenderableType]:
    def worse_by(each: SubsetStatus) -> float:
        *earlier, last = (badness(night.score, each.winner.mode) for night in each.nights if each.winner)
        usual = statistics.median(earlier)
        return (last - usual) / (abs(usual) or 1)

    trends = [each for each in status.subsets if each.listed and len(each.nights) > 1]
    shown = sorted(trends, key=worse_by, reverse=True)[:_TRENDS_SHOWN] if len(trends) > _TRENDS_SHOWN else trends
    due = Counter(each.next_sweep for each in status.subsets if each.next_sweep)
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


def _cause_lines(cause: Cause, store: Store) -> Iterator[Text]:
    yield Text(f"\n{len(cause.subsets):,} failed: {harmless(cause.headline)}", "red bold")
    for line in cause.example.summary.splitlines()[1:_LOGS_SHOWN]:
        yield Text(f"  {harmless(line)}", "red")
    logs = [(subset, failure.log) for subset, failure in cause.subsets if failure.log][:_LOGS_SHOWN]
    for subset, log in logs:
        yield Text(f"  {label_of(subset)}  {store.locate(log)}")
    named = [subset for subset, _ in logs]
    if rest := [(subset, failure) for subset, failure in cause.subsets if subset not in named]:
        where = " (--json gives each one's log)" if any(failure.log for _, failure in rest) else ""
        yield Text(f"  {some_of([label_of(subset) for subset, _ in rest])}{where}")


def _instant(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()

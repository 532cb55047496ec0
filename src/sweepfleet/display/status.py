"""A fleet's status, for people and as JSON."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from sweepfleet.base.units import counted, format_duration
from sweepfleet.cache.store import Store
from sweepfleet.display.words import harmless, some_of, state_counts, state_word, table
from sweepfleet.orchestrator.fleet.subsets import label_of
from sweepfleet.orchestrator.records.batches import FINAL_STATES, STATES
from sweepfleet.orchestrator.records.failures import Cause
from sweepfleet.orchestrator.records.models import Failure
from sweepfleet.orchestrator.records.status import BatchStatus, FleetStatus, Phase, SubsetStatus

_CAUSES_SHOWN = 10
_LOGS_SHOWN = 5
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
    for warning in dict.fromkeys(warning for batch in batches for warning in batch.state.warnings):
        yield Text(harmless(f"Warning: {warning}"), "yellow")
    if rows := list(_unsettled_rows(status)):
        yield Text()
        yield table(("state", "subsets", "why", "which"), rows, right=("subsets",))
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
    }


def _batch_row(batch: BatchStatus) -> tuple[str | Text, ...]:
    took = format_duration(batch.until - batch.state.started)
    if (left := batch.seconds_left) is not None:
        took += f", about {format_duration(left)} left"
    started = f"{datetime.fromtimestamp(batch.state.started):%Y-%m-%d %H:%M}"
    return batch.state.id, Text(batch.phase, _PHASE_STYLES[batch.phase]), started, took, state_counts(batch.counts())


def _unsettled_rows(status: FleetStatus) -> Iterator[tuple[str | Text, ...]]:
    wanted = {batch.state.id: batch.state.trials for batch in status.batches}

    def name(each: SubsetStatus) -> str:
        is_training = each.state == "running" and not each.reason
        return f"{each.label} ({each.trials} of {wanted[each.batch]} trials)" if is_training else each.label

    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for each in sorted(status.subsets, key=lambda each: STATES.index(each.state)):
        if each.state == "not_run" or each.state not in FINAL_STATES:
            groups[each.state, each.reason or ""].append(name(each))
    for each in status.subsets:
        if each.outcome and each.stale:
            why = "its last run failed" if each.outcome.status == "failed" else "it has no rows now"
            groups["stale", f"{why}, so its winner is an earlier one"].append(each.label)
    for (state, reason), labels in groups.items():
        yield state_word(state), f"{len(labels):,}", harmless(reason), some_of(labels)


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

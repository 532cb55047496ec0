"""How a flow run ends: its final state, whose message sums up the batch, and one event for automations."""

from typing import Any

from prefect import State, get_run_logger
from prefect.events import emit_event
from prefect.states import Cancelled, Completed, Failed

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.units import counted
from sweepfleet.orchestrator.journal.batches import BatchState
from sweepfleet.orchestrator.launch import BatchCancelledError
from sweepfleet.orchestrator.results.overview import counts_in_words, forecast_counts, forecasts_of, rows_written

# Prefect drops an event that is too large, and a key or an error may be of any length.
_LONGEST_LINE = 2_000


def final_state(fleet: str, batch: BatchState | None, error: SweepfleetError | None) -> State[Any]:
    """Raised instead, an error would show in Prefect under a traceback that is of no use to its reader."""
    lines = [*str(error or "").splitlines(), *([_in_brief(batch)] if batch and batch.subsets else [])]
    summary = "\n".join(line[:_LONGEST_LINE] for line in lines)
    kind = Cancelled if isinstance(error, BatchCancelledError) else Failed if error else Completed
    state: State[Any] = kind(message=summary)
    if state.is_failed():
        get_run_logger().error("%s", summary)
    emit_event(
        f"sweepfleet.batch.{state.type.value.lower()}",
        {"prefect.resource.id": f"sweepfleet.fleet.{fleet}", "prefect.resource.name": fleet},
        payload={
            "fleet": fleet,
            "batch": batch.id if batch else None,
            "run_date": batch.params.get("run_date") if batch else None,
            "summary": summary,
            "checks": [each.check for each in batch.objections] if batch else [],
        },
    )
    return state


def _in_brief(batch: BatchState) -> str:
    parts = []
    if batch.trains:
        parts.append(f"{counts_in_words(batch.counts())}; {sum(each.promoted for each in batch.subsets):,} promoted")
    if forecasts := forecasts_of(batch):
        written = counted(rows_written(forecasts), "row")
        parts.append(f"Forecasts: {counts_in_words(forecast_counts(forecasts))}; {written} written")
    return f"{batch.fleet}, for {batch.params.get('run_date')}: {'. '.join(parts)}."

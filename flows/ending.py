"""How a flow run ends: its final state, whose message sums up the batch, and one event for automations."""

from typing import Any

from prefect import State, get_run_logger
from prefect.events import emit_event
from prefect.states import Cancelled, Completed, Failed

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.orchestrator.journal.batches import BatchState
from sweepfleet.orchestrator.launch import BatchCancelledError
from sweepfleet.orchestrator.results.night import NightSummary, accuracy_lines

# Prefect drops an event that is too large, and a key or an error may be of any length.
_LONGEST_LINE = 2_000


def final_state(fleet: str, batch: BatchState | None, error: SweepfleetError | None) -> State[Any]:
    """Raised instead, an error would show in Prefect under a traceback that is of no use to its reader."""
    lines, night = str(error or "").splitlines(), NightSummary.of(batch) if batch and batch.subsets else None
    if night:
        facts = (*night.facts, *accuracy_lines(night.accuracy))
        lines += [night.headline, *(f"{label}: {words}" for label, words in facts)]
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
            "counts": night.counts if night else None,
            "checks": [each.check for each in batch.objections] if batch else [],
        },
    )
    return state

"""A batch's state as the terminal, Prefect and `status` see it, and the copy of that in the store."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from sweepfleet.base.background import in_background
from sweepfleet.cache.store import StoreError
from sweepfleet.orchestrator.batch.loop import check_steps
from sweepfleet.orchestrator.batch.loop.state import LoopState
from sweepfleet.orchestrator.batch.loop.work import Work
from sweepfleet.orchestrator.journal.batches import SILENCE_SECONDS, BatchState, SubsetState
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords

_HEARTBEAT_SECONDS = 20
# A long list is saved less often, so that the bytes written per second stay the same.
_SUBSETS_SAVED_PER_SECOND = 200
_LONGEST_PAUSE = SILENCE_SECONDS * 2 / 3


def progress_of(state: LoopState | None, heading: BatchState, target_waits_for: str | None = None) -> BatchState:
    """`heading` is the batch as it was before it had any subsets."""
    if state is None:
        return heading.model_copy(update={"updated": time.time()})
    lanes = (*state.past_lanes, *(lane.shown for lane in state.lanes.values()))
    works = (state.subsets[position] for position in range(len(state.subsets)))
    return heading.model_copy(
        update={
            "subsets": tuple(_held_up(each, target_waits_for) if target_waits_for else each.shown for each in works),
            "lanes": tuple(sorted(lanes, key=lambda lane: (lane.opened, lane.id))),
            "waiting_for": target_waits_for or ((state.waiting_for or "waiting for a lane") if state.waiting else None),
            "updated": time.time(),
            "warnings": state.warnings,
            "objections": check_steps.objections(state),
            "stopped_early": state.stopped_early,
            "cancelled": state.cancelled,
            "cost_unit": state.rules.prices.unit,
        }
    )


def _held_up(work: Work, reason: str) -> SubsetState:
    if work.stage != "writing" or (forecast := work.shown.forecast) is None:
        return work.shown
    return work.shown.model_copy(
        update={"forecast": forecast.model_copy(update={"state": "waiting", "reason": reason})}
    )


@contextmanager
def kept_saved(records: FleetRecords, progress: Callable[[], BatchState]) -> Iterator[None]:
    """Keep the store's copy up to date during the block. The caller saves the last one."""
    records.save_batch(first := progress())

    def keep_saving(stop: threading.Event) -> None:
        saved = first
        while not stop.wait(min(max(1, len(saved.subsets) / _SUBSETS_SAVED_PER_SECOND), _LONGEST_PAUSE)):
            changed = (latest := progress()).model_copy(update={"updated": saved.updated}) != saved
            if changed or time.time() - saved.updated > _HEARTBEAT_SECONDS:
                with suppress(StoreError):
                    records.save_batch(saved := latest)

    with in_background(keep_saving):
        yield

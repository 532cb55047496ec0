"""Starts a batch, and says what its watchers may ask of it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol
from weakref import WeakKeyDictionary

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.orchestrator.batch.batch import Batch
from sweepfleet.orchestrator.batch.spec import BatchSpec, Request
from sweepfleet.orchestrator.fleet.project import Project
from sweepfleet.orchestrator.records.batches import BatchState
from sweepfleet.orchestrator.records.fleet_records import FleetRecords
from sweepfleet.orchestrator.remote.jobs_api import is_jobs_api
from sweepfleet.orchestrator.remote.remote_batch import RemoteBatch
from sweepfleet.orchestrator.remote.stored_project import refuse_while_loading

_STOP_SECONDS = 13

_deadlines: WeakKeyDictionary["RunningBatch", float] = WeakKeyDictionary()


class BatchCancelledError(SweepfleetError):
    """Someone other than the batch's caller has cancelled it."""


class RunningBatch(Protocol):
    records: FleetRecords

    def state(self) -> BatchState:
        """The batch as it is now. It has no subsets until they have been listed."""

    def wait(self, timeout: float) -> bool:
        """Say whether the batch has ended, and has given back all that it held."""

    def cancel(self) -> None:
        """Ask it to stop, unless it has ended."""

    def raise_if_broken(self) -> None:
        """Raise what ended the batch as a whole, if anything did."""


@contextmanager
def launched(project: Project, request: Request, batch_id: str | None = None) -> Iterator[RunningBatch]:
    """Give a batch whose subsets are listed. However the block ends, the batch has stopped by then."""
    refuse_while_loading()
    kind = RemoteBatch if is_jobs_api(project.settings.cluster.address) else Batch
    batch: RunningBatch = kind(BatchSpec(project, request), batch_id)
    try:
        while not batch.state().subsets and not batch.wait(0.02):
            pass
        if not batch.state().subsets:
            batch.raise_if_broken()
        yield batch
    finally:
        stop(batch)


def stop(batch: RunningBatch) -> None:
    """Each watcher of a batch calls this as it leaves, and together they wait only once for one that hangs."""
    deadline = _deadlines.setdefault(batch, time.monotonic() + _STOP_SECONDS)
    batch.cancel()
    batch.wait(max(0, deadline - time.monotonic()))

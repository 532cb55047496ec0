"""Starts a batch, in this process or as a Ray job."""

from collections.abc import Iterator
from contextlib import contextmanager

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.orchestrator.batch.batch import Batch
from sweepfleet.orchestrator.batch.executors.warm_lanes import WarmLanes
from sweepfleet.orchestrator.batch.running import RunningBatch
from sweepfleet.orchestrator.batch.spec import BatchSpec, Request
from sweepfleet.orchestrator.fleet.project import Project
from sweepfleet.orchestrator.remote.jobs_api import is_jobs_api
from sweepfleet.orchestrator.remote.remote_batch import RemoteBatch
from sweepfleet.orchestrator.remote.stored_project import refuse_while_loading


class BatchCancelledError(SweepfleetError):
    """Someone other than the batch's caller has cancelled it."""


@contextmanager
def launched(
    project: Project, request: Request, batch_id: str | None = None, warm: WarmLanes | None = None
) -> Iterator[RunningBatch]:
    """Give a batch whose subsets are listed. However the block ends, the batch has stopped by then."""
    refuse_while_loading()
    spec = BatchSpec(project, request)
    if spec.doubt and not request.accept:
        raise SweepfleetError(spec.doubt)
    is_remote = is_jobs_api(project.settings.cluster.address)
    batch: RunningBatch = RemoteBatch(spec, batch_id) if is_remote else Batch(spec, batch_id, warm)
    try:
        while not batch.state().subsets and not batch.wait(0.02):
            pass
        if not batch.state().subsets:
            batch.raise_if_broken()
        yield batch
    finally:
        batch.stop()

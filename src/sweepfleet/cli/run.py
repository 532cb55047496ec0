"""`sweepfleet run` and `sweepfleet predict`."""

import os
import sys
import time
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from sweepfleet.base import allocator
from sweepfleet.base.errors import INTERRUPTED, SUBSET_FAILED, SweepfleetError
from sweepfleet.base.importing import lasting_imports
from sweepfleet.base.overrides import steady_environment
from sweepfleet.cli.common import (
    Accept,
    BatchFlags,
    FinishBy,
    FleetFile,
    Json,
    Output,
    Params,
    PredictTo,
    Priority,
    Refresh,
    Subsets,
    SubsetsFile,
)

if TYPE_CHECKING:
    from sweepfleet.orchestrator.batch.running import RunningBatch


def run(
    fleet: FleetFile,
    /,
    *,
    flags: BatchFlags | None = None,
    predict_to: PredictTo = None,
    finish_by: FinishBy = None,
    accept: Accept = False,
    json: Json = False,
) -> int:
    """Run a batch. Run it again to resume it, or with --subset to backfill."""
    return _run(fleet, flags or BatchFlags(), predict_to, trains=True, accept=accept, finish_by=finish_by)


def predict(
    fleet: FleetFile,
    /,
    *,
    to: Annotated[str, Parameter(help="A folder or URL for a Parquet data set, or snowflake:DB.SCHEMA.TABLE.")],
    subset: Subsets = None,
    subsets_file: SubsetsFile = None,
    param: Params = None,
    refresh: Refresh = False,
    priority: Priority = 0,
    accept: Accept = False,
    json: Json = False,
) -> int:
    """Write each subset's forecast from the model that serves it."""
    flags = BatchFlags(subset, subsets_file, param, refresh, priority=priority)
    return _run(fleet, flags, to, trains=False, accept=accept)


def _run(
    fleet: str, flags: BatchFlags, target: str | None, *, trains: bool, accept: bool, finish_by: str | None = None
) -> int:
    now = time.time()
    allocator.share_among_threads()
    with lasting_imports():
        from sweepfleet.orchestrator.batch.finish_by import deadline_of
        from sweepfleet.orchestrator.fleet.project import load_project

        deadline, project = deadline_of(finish_by, now=now), load_project(fleet)

        from sweepfleet.orchestrator.launch import BatchCancelledError, launched
        from sweepfleet.orchestrator.remote.remote_batch import JobFailedError

    request = replace(flags.request(), predict_to=target, trains=trains, accept=accept, finish_by=deadline)
    # Otherwise Prefect is imported while the batch starts, which saves seconds.
    if os.environ.get("PREFECT_API_URL"):
        from sweepfleet.flows.run_date import as_deployed
        from sweepfleet.flows.server import require_server

        require_server()
        request = as_deployed(request, finish_by, now=now)
    try:
        with launched(project, request) as batch:
            _watch(batch)
    except (BatchCancelledError, JobFailedError) as error:
        print(error, file=sys.stderr)
        Output.json({"error": str(error)})
        return SUBSET_FAILED if isinstance(error, JobFailedError) else INTERRUPTED
    return SUBSET_FAILED if batch.state().has_failures else 0


def _watch(batch: "RunningBatch") -> None:
    from sweepfleet.display.ending import print_ending
    from sweepfleet.display.progress import showing
    from sweepfleet.display.words import console
    from sweepfleet.orchestrator.results.summary import SubsetsFailedError, summarise

    fault = None
    try:
        with showing(batch.state), suppress(SubsetsFailedError):
            with lasting_imports(), steady_environment:
                from sweepfleet.flows.following import follow_to_end
            follow_to_end(batch)
    except SweepfleetError as error:
        fault = str(error)
        raise
    finally:
        batch.stop()
        state, store = batch.state(), batch.records.store
        print_ending(console(), state, store)
        Output.json({**summarise(state, store).to_json(), "error": state.error or fault})

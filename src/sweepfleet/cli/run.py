"""`sweepfleet run`."""

import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from sweepfleet.base.errors import INTERRUPTED, SUBSET_FAILED, SweepfleetError
from sweepfleet.base.importing import lasting_imports
from sweepfleet.base.overrides import steady_environment
from sweepfleet.cli.common import BatchFlags, FleetFile, Json, Output

if TYPE_CHECKING:
    from sweepfleet.orchestrator.batch.running import RunningBatch


def run(fleet: FleetFile, /, *, flags: BatchFlags | None = None, json: Json = False) -> int:
    """Run a batch. Run it again to resume it, or with --subset to backfill."""
    with lasting_imports():
        from sweepfleet.orchestrator.fleet.project import load_project

        project = load_project(fleet)

        from sweepfleet.orchestrator.launch import BatchCancelledError, launched
        from sweepfleet.orchestrator.remote.remote_batch import JobFailedError

    # Otherwise Prefect is imported while the batch starts, which saves seconds.
    if os.environ.get("PREFECT_API_URL"):
        from sweepfleet.flows.server import require_server

        require_server()
    try:
        with launched(project, (flags or BatchFlags()).request()) as batch:
            _watch(batch)
    except (BatchCancelledError, JobFailedError) as error:
        print(error, file=sys.stderr)
        Output.json({"error": str(error)})
        return SUBSET_FAILED if isinstance(error, JobFailedError) else INTERRUPTED
    return SUBSET_FAILED if "failed" in batch.state().counts() else 0


def _watch(batch: "RunningBatch") -> None:
    from sweepfleet.display.ending import print_ending
    from sweepfleet.display.progress import showing
    from sweepfleet.display.words import console
    from sweepfleet.orchestrator.records.summary import SubsetsFailedError, summarise

    fault = None
    try:
        with showing(batch.state), suppress(SubsetsFailedError):
            with lasting_imports(), steady_environment:
                from sweepfleet.flows.flow import follow
            follow(batch)
    except SweepfleetError as error:
        fault = str(error)
        raise
    finally:
        batch.stop()
        state, store = batch.state(), batch.records.store
        print_ending(console(), state, store)
        Output.json({**summarise(state, store).to_json(), "error": state.error or fault})

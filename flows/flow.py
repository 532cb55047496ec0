"""The flow run of a batch that is started from Python or from the command line."""

import logging
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

import httpx
from prefect import State, flow, get_run_logger
from prefect.exceptions import Abort
from prefect.runtime import flow_run
from prefect.states import Cancelled, Failed

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.flows.mirror import mirror
from sweepfleet.flows.server import impatient, prefect_api, without_console_logs
from sweepfleet.orchestrator.batch.running import RunningBatch
from sweepfleet.orchestrator.launch import BatchCancelledError
from sweepfleet.orchestrator.records.summary import BatchResult

FLOW_NAME = "sweepfleet"

logger = logging.getLogger(__name__)


def in_flow_run() -> bool:
    return flow_run.id is not None


def run_name(batch: RunningBatch) -> str:
    return f"{batch.records.fleet}-{batch.state().id}"


def ended_by(error: SweepfleetError) -> State[Any]:
    """Raised instead, the error would show in Prefect under a traceback that is of no use to its reader."""
    if isinstance(error, BatchCancelledError):
        return Cancelled(message=str(error))
    get_run_logger().error("%s", error)
    return Failed(message=str(error))


def follow(batch: RunningBatch) -> BatchResult:
    """Follow a batch in a flow run of its own. Inside the user's flow, that is a subflow."""
    outcome: Future[BatchResult] = Future()

    @flow(name=FLOW_NAME, flow_run_name=run_name(batch), persist_result=False, retries=0)
    def run() -> BatchResult | State[Any]:
        try:
            outcome.set_result(mirror(batch))
        except Exception as error:
            outcome.set_exception(error)
            if isinstance(error, SweepfleetError):
                return ended_by(error)
        return outcome.result()

    with ExitStack() as stack:
        if not in_flow_run():
            stack.enter_context(without_console_logs())
            stack.enter_context(prefect_api())
            stack.enter_context(impatient())
        try:
            ended = run(return_state=True)
        except (httpx.HTTPError, Abort) as error:
            if not outcome.done():
                raise SweepfleetError(f"Prefect's server did not start the flow run: {error}") from None
            if not isinstance(error, Abort):
                logger.warning("Prefect's server could not be told that the batch has ended. The store has it all.")
        if not outcome.done():
            raise SweepfleetError(f"Prefect did not start the flow run: {ended.message}")
        return outcome.result()

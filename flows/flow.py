"""The flow run of a batch that is started from Python or from the command line."""

import logging
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

import httpx
from prefect import State, flow
from prefect.exceptions import Abort, TerminationSignal
from prefect.runtime import flow_run

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.flows.ending import final_state
from sweepfleet.flows.mirror import mirror
from sweepfleet.flows.prefect_internals import drop_queued
from sweepfleet.flows.server import Attendance, impatient, require_server, without_console_logs
from sweepfleet.orchestrator.batch.running import RunningBatch
from sweepfleet.orchestrator.results.summary import Result

FLOW_NAME = "sweepfleet"

# Someone waits for a batch that was started by hand, so a server that is away gets less time than otherwise.
_PATIENCE_SECONDS = 12

logger = logging.getLogger(__name__)


def in_flow_run() -> bool:
    return flow_run.id is not None


def run_name(batch: RunningBatch) -> str:
    return f"{batch.records.fleet}-{batch.state().id}"


def follow(batch: RunningBatch) -> Result:
    """Follow a batch in a flow run of its own. Inside the user's flow, that is a subflow."""
    outcome: Future[Result] = Future()
    is_subflow = in_flow_run()
    server = Attendance() if is_subflow else Attendance(_PATIENCE_SECONDS)

    @flow(name=FLOW_NAME, flow_run_name=run_name(batch), persist_result=False, retries=0)
    def run() -> State[Any]:
        try:
            outcome.set_result(mirror(batch, server))
        except Exception as error:
            outcome.set_exception(error)
        except (KeyboardInterrupt, TerminationSignal):
            if is_subflow or not server.given_up:
                raise
            outcome.set_exception(KeyboardInterrupt())
        if server.given_up:
            # This is the one ending of which Prefect does not try to tell its server.
            raise Abort
        if not isinstance(fault := outcome.exception(), SweepfleetError | None):
            raise fault
        return final_state(batch.records.fleet, batch.state(), fault)

    with ExitStack() as stack:
        if not is_subflow:
            stack.enter_context(without_console_logs())
            require_server()
            stack.enter_context(impatient())
        try:
            ended = run(return_state=True)
        except (httpx.HTTPError, Abort) as error:
            if not outcome.done():
                raise SweepfleetError(f"Prefect's server did not start the flow run: {error}") from None
            if server.given_up or not isinstance(error, Abort):
                logger.warning("Prefect's server could not be told that the batch has ended. The store has it all.")
                if not is_subflow:
                    drop_queued()
        if not outcome.done():
            raise SweepfleetError(f"Prefect did not start the flow run: {ended.message}")
        return outcome.result()

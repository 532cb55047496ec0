"""The flow that deployments run. Its entrypoint, `sweepfleet.flows.deployed.run_fleet`, is public."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from uuid import UUID

import httpx
from prefect import State, flow, get_client, get_run_logger
from prefect.context import FlowRunContext
from prefect.exceptions import CancelledRun, FailedRun
from prefect.runtime import deployment, flow_run
from prefect.states import Completed

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.flows.ending import final_state
from sweepfleet.flows.flow import FLOW_NAME, run_name
from sweepfleet.flows.mirror import mirror
from sweepfleet.flows.overlap import unless_covered
from sweepfleet.flows.run_date import as_deployed
from sweepfleet.flows.server import Attendance, server_client
from sweepfleet.orchestrator.batch.spec import Request
from sweepfleet.orchestrator.fleet.project import Project, load_project
from sweepfleet.orchestrator.journal.batches import new_batch_id
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.launch import launched
from sweepfleet.orchestrator.remote.stored_project import stored_project

BUNDLE_VARIABLE = "SWEEPFLEET_BUNDLE"
FLEET_VARIABLE = "SWEEPFLEET_FLEET"
LIMIT_WARNING = (
    "The deployment has a concurrency limit, under which Prefect crashes a run if its server restarts or is away. "
    "Remove the limit in Prefect, and any concurrency_limit in prefect.yaml: scheduled runs do not pile up without it."
)


@flow(name=FLOW_NAME, persist_result=False)
def run_fleet(
    subsets: list[dict[str, Any]] | None = None,
    params: dict[str, Any] | None = None,
    refresh: bool = False,
    force: bool = False,
    priority: int = 0,
    predict_to: str | None = None,
    no_promote: bool = False,
    predict_only: bool = False,
    accept: bool = False,
    finish_by: str | None = None,
) -> State[Any]:
    """Run a batch of a fleet: pull what is not fresh, and train what has changed.

    Args:
        subsets: Run only these, such as [{"region": "apac"}]. The fleet need not list them.
        params: Values for the query's :names, over the fleet's own.
        refresh: Pull again, however fresh the snapshots are.
        force: Train again, although nothing has changed.
        priority: A batch with a higher number gets lanes first.
        predict_to: After training, write forecasts to this folder, URL or snowflake:DB.SCHEMA.TABLE.
        no_promote: Train, but change neither what serves nor when sweeps are due.
        predict_only: Train nothing, and write forecasts from the models that serve.
        accept: You have looked at what stopped the last run: go on. It counts only in a run that you start.
        finish_by: End by this time, such as 06:00 in the schedule's zone, or 90m after the scheduled start.
    """
    logging.getLogger("prefect.flow_runs").addFilter(_is_worth_logging)
    try:
        request = Request(
            subsets,
            params=params or {},
            refresh=refresh,
            force=force,
            priority=priority,
            predict_to=predict_to or None,
            no_promote=no_promote,
            trains=not predict_only,
            accept=accept and _was_chosen_for_this_run(),
        )
        request = as_deployed(request, finish_by or None)
        with _project() as project:
            return _run(project, request)
    except SweepfleetError as error:
        # The fleet may not have loaded. `deploy` names a deployment after its fleet.
        return final_state(deployment.name or FLOW_NAME, None, error)


def _was_chosen_for_this_run() -> bool:
    """An `accept` that a schedule, an automation or the deployment holds would switch the safeguards off for good."""
    context = FlowRunContext.get()
    if not (context and (run := context.flow_run) and run.deployment_id):
        return True
    with server_client() as client:
        is_default = client.read_deployment(run.deployment_id).parameters.get("accept")
    if is_default or run.auto_scheduled or (run.created_by and run.created_by.type == "AUTOMATION"):
        get_run_logger().warning(
            "accept is ignored, since it is for one run. Remove it from the parameters of the deployment, its "
            "schedules and its automations, and give it when you start a run."
        )
        return False
    return True


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Prefect raises the state that a deployed flow returns, and would log that as an unexpected exception."""
    return not (record.exc_info and isinstance(record.exc_info[1], CancelledRun | FailedRun))


def _run(project: Project, request: Request) -> State[Any]:
    batch_id, context = new_batch_id(), FlowRunContext.get()
    run = context.flow_run if context else None
    if run and run.state and run.state.state_details.deployment_concurrency_lease_id:
        get_run_logger().warning("%s", LIMIT_WARNING)
    with ExitStack() as stack:
        if run and run.auto_scheduled:
            records = FleetRecords(project.settings.open_store(), project.fleet.name)
            if other := stack.enter_context(unless_covered(records, request, batch_id)):
                return Completed(name="Skipped", message=f"The scheduled batch {other} is still at the same work.")
        batch = stack.enter_context(launched(project, request, batch_id))
        with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
            client.set_flow_run_name(UUID(flow_run.id), run_name(batch))
        try:
            mirror(batch, Attendance())
        except SweepfleetError as error:
            return final_state(project.fleet.name, batch.state(), error)
    return final_state(project.fleet.name, batch.state(), None)


@contextmanager
def _project() -> Iterator[Project]:
    if bundle := os.environ.get(BUNDLE_VARIABLE):
        get_run_logger().info("The code and settings are those of %s.", bundle)
        with stored_project(bundle, overrides=True) as project:
            yield project
    elif reference := os.environ.get(FLEET_VARIABLE):
        yield load_project(reference)
    else:
        raise SweepfleetError(
            f"This deployment names no fleet. Make it with `sweepfleet deploy`, or add {FLEET_VARIABLE}, "
            "the fleet's file, to `env` in its job variables."
        )

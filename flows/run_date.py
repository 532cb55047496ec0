"""The date of a batch that a Prefect deployment has started."""

from collections.abc import Iterator
from contextlib import suppress
from uuid import UUID
from zoneinfo import ZoneInfo

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run

from sweepfleet.flows.server import server_client


def scheduled_date() -> str | None:
    """Give the date for which the deployed run that this is called in was due, in the zone of its schedule.

    So a late start or a retry keeps its day. Of nested runs, the outermost that has a deployment counts.
    """
    if flow_run.id is None:
        return None
    with server_client() as client:
        for run in reversed(list(_with_parents(client, UUID(flow_run.id)))):
            if run.deployment_id and run.expected_start_time:
                zone = ZoneInfo(_zone(client, run.deployment_id, run.created_by.id if run.created_by else None))
                return run.expected_start_time.astimezone(zone).date().isoformat()
    return None


def _with_parents(client: SyncPrefectClient, run_id: UUID | None) -> Iterator[FlowRun]:
    with suppress(ObjectNotFound):
        while run_id:
            yield (run := client.read_flow_run(run_id))
            run_id = client.read_task_run(run.parent_task_run_id).flow_run_id if run.parent_task_run_id else None


def _zone(client: SyncPrefectClient, deployment: UUID, creator: UUID | None) -> str:
    """A run that no schedule made takes the oldest schedule's zone, so that its date agrees with the nightly runs'."""
    with suppress(ObjectNotFound):
        schedules = client.read_deployment_schedules(deployment)
        for each in sorted(schedules, key=lambda each: (each.id != creator, str(each.created))):
            return getattr(each.schedule, "timezone", None) or "UTC"
    return "UTC"

"""The date and the deadline of a batch that a Prefect deployment has started."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC
from uuid import UUID
from zoneinfo import ZoneInfo

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run

from sweepfleet.flows.server import server_client
from sweepfleet.orchestrator.batch.finish_by import Due, deadline_of
from sweepfleet.orchestrator.batch.spec import Request


def as_deployed(request: Request, finish_by: object, *, now: float | None = None) -> Request:
    """Date a request by the deployed run that this is called in, so that a late start or a retry changes nothing.

    A duration counts from `now` or, without that, from a scheduled run's time.
    """
    if (due := _due()) is None:
        return replace(request, finish_by=deadline_of(finish_by, now=now))
    start = due.time.timestamp() if now is None and due.is_scheduled else now
    day = due.time.astimezone(due.zone or UTC).date()
    return replace(request, scheduled_for=day.isoformat(), finish_by=deadline_of(finish_by, due, now=start))


def _due() -> Due | None:
    """Of nested runs, the outermost that has a deployment counts."""
    if flow_run.id is None:
        return None
    with server_client() as client:
        for run in reversed(list(_with_parents(client, UUID(flow_run.id)))):
            if run.deployment_id and run.expected_start_time:
                zone = _zone(client, run.deployment_id, run.created_by.id if run.created_by else None)
                return Due(run.expected_start_time, zone, run.auto_scheduled)
    return None


def _with_parents(client: SyncPrefectClient, run_id: UUID | None) -> Iterator[FlowRun]:
    with suppress(ObjectNotFound):
        while run_id:
            yield (run := client.read_flow_run(run_id))
            run_id = client.read_task_run(run.parent_task_run_id).flow_run_id if run.parent_task_run_id else None


def _zone(client: SyncPrefectClient, deployment: UUID, creator: UUID | None) -> ZoneInfo | None:
    """A run that no schedule made takes the oldest schedule's zone, so that its date agrees with the nightly runs'."""
    with suppress(ObjectNotFound):
        schedules = client.read_deployment_schedules(deployment)
        for each in sorted(schedules, key=lambda each: (each.id != creator, str(each.created))):
            return ZoneInfo(getattr(each.schedule, "timezone", None) or "UTC")
    return None

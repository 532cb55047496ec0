"""Makes or updates a fleet's deployment, and serves it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from uuid import UUID

import httpx
import prefect
import pydantic
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate, DeploymentUpdate
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.types.entrypoint import EntrypointType
from prefect.utilities.callables import parameter_schema

from sweepfleet.base.errors import SweepfleetError, did_you_mean
from sweepfleet.cache.store import is_url
from sweepfleet.flows.deployed import BUNDLE_VARIABLE, run_fleet
from sweepfleet.flows.flow import FLOW_NAME
from sweepfleet.flows.server import require_server
from sweepfleet.flows.turns import ensure_limit
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.fleet.bundle import IGNORE_FILE
from sweepfleet.orchestrator.fleet.settings import Settings
from sweepfleet.orchestrator.remote.jobs_api import is_jobs_api, require_no_login
from sweepfleet.orchestrator.remote.stored_project import StoredProject, store_project

ENTRYPOINT = f"{run_fleet.fn.__module__}.{run_fleet.fn.__name__}"


@dataclass(frozen=True)
class Deployed:
    name: str
    id: UUID
    changed: bool
    stored: StoredProject
    warnings: list[str]


def cron_schedule(cron: str | None, timezone: str | None) -> CronSchedule | None:
    if cron is None:
        if timezone:
            raise SweepfleetError('--timezone is for a schedule. Add one, such as --cron "0 2 * * *".')
        return None
    try:
        return CronSchedule(cron=cron, timezone=timezone or "UTC")
    except pydantic.ValidationError as error:
        if error.errors()[0]["loc"] == ("timezone",):
            raise SweepfleetError(f'"{timezone}" is not a time zone. Use an IANA name, such as Europe/Paris.') from None
        raise SweepfleetError(
            f'"{cron}" is not a cron expression. Give the minute, hour, day, month and weekday, in quotes: '
            '--cron "0 2 * * *" is every night at two.'
        ) from None


def deploy(spec: BatchSpec, pool: str | None, schedule: CronSchedule | None) -> Deployed:
    """Without a pool, the deployment waits for `serve`."""
    fleet, name = spec.fleet.name, f"{FLOW_NAME}/{spec.fleet.name}"
    require_no_login(spec.settings.cluster.address)
    with _client() as client:
        warnings = [*spec.warnings, *(_check_pool(client, pool) if pool else ())]
        stored = store_project(spec, spec.settings)
        try:
            existing = client.read_deployment_by_name(name)
        except ObjectNotFound:
            existing = None
        changed = existing is None or not _is_current(existing, pool, schedule, stored.url)
        ensure_limit(client, fleet)
        if existing is None or changed:
            made = client.read_deployment(_write(client, fleet, existing, pool, schedule, stored.url))
        else:
            made = existing
    if existing and existing.schedules and not schedule:
        warnings.append("The deployment's schedule has been removed, since --cron was not given.")
    if pool and schedule and (made.paused or not any(each.active for each in made.schedules)):
        warnings.append("The schedule is paused in Prefect. Resume it there.")
    warnings += [*_left_out(stored), *(_local_paths(spec.settings) if pool else ())]
    return Deployed(name, made.id, changed, stored, warnings)


def serve(deployed: Deployed) -> None:
    """Start the deployment's runs from this process, until it is told to stop."""
    with _client() as client:
        made = client.read_deployment(deployed.id)
    # A served run has no job variables, and inherits this process's environment.
    os.environ[BUNDLE_VARIABLE] = deployed.stored.url
    served = RunnerDeployment.from_flow(
        run_fleet,
        made.name,
        entrypoint_type=EntrypointType.MODULE_PATH,
        schedules=[each.schedule for each in made.schedules],
        **made.model_dump(include={"description", "parameters", "tags", "version"}),
    )
    prefect.serve(served, print_starting_message=False)


@contextmanager
def _client() -> Iterator[SyncPrefectClient]:
    require_server()
    try:
        with prefect.get_client(sync_client=True) as client:
            yield client
    except httpx.HTTPStatusError as error:
        status = error.response.status_code
        fix = "Set PREFECT_API_KEY or PREFECT_API_AUTH_STRING." if status in (401, 403) else "Check PREFECT_API_URL."
        raise SweepfleetError(f"The Prefect server answered {status}: {error.response.text:.300} {fix}") from None
    except httpx.HTTPError as error:
        raise SweepfleetError(f"The Prefect server went away ({type(error).__name__}). Deploy again.") from None


def _check_pool(client: SyncPrefectClient, pool: str) -> list[str]:
    pools = {each.name: each for each in client.read_work_pools()}
    try:
        found = pools.get(pool) or client.read_work_pool(pool)
    except ObjectNotFound:
        raise SweepfleetError(
            f'Prefect has no work pool "{pool}".{did_you_mean(pool, pools)} '
            f"To make it: prefect work-pool create --type process {pool}"
        ) from None
    if found.status and found.status.value == "READY":
        return []
    return [f'No Prefect worker is taking runs from "{pool}". Start one: prefect worker start --pool {pool}']


def _is_current(existing: DeploymentResponse, pool: str | None, schedule: CronSchedule | None, bundle: str) -> bool:
    return (
        existing.work_pool_name == pool
        and existing.entrypoint == ENTRYPOINT
        and existing.job_variables.get("env", {}).get(BUNDLE_VARIABLE) == bundle
        and [each.schedule for each in existing.schedules] == ([schedule] if schedule else [])
    )


def _write(
    client: SyncPrefectClient,
    fleet: str,
    existing: DeploymentResponse | None,
    pool: str | None,
    schedule: CronSchedule | None,
    bundle: str,
) -> UUID:
    """What has been set in Prefect's UI is kept: tags, defaults, other job variables, a queue, a pause."""
    kept: dict[str, Any] = {"paused": False}
    if existing:
        kept |= {"tags": existing.tags, "parameters": existing.parameters}
        if existing.work_pool_name and not pool:
            client.update_deployment(existing.id, DeploymentUpdate(work_pool_name=None, work_queue_name=None))
        if pool and existing.work_pool_name == pool:
            kept |= {"work_queue_name": existing.work_queue_name, "paused": existing.paused}
    variables = existing.job_variables if existing else {}
    active = not existing or all(each.active for each in existing.schedules)
    return client.create_deployment(
        flow_id=client.create_flow_from_name(FLOW_NAME),
        name=fleet,
        version=bundle.rpartition("/")[2][:12],
        description=run_fleet.description.partition("\n")[0] if run_fleet.description else None,
        entrypoint=ENTRYPOINT,
        work_pool_name=pool,
        schedules=[DeploymentScheduleCreate(schedule=schedule, active=active)] if schedule else [],
        job_variables={**variables, "env": {**variables.get("env", {}), BUNDLE_VARIABLE: bundle}},
        parameter_openapi_schema=parameter_schema(run_fleet).model_dump(exclude_unset=True),
        pull_steps=[],
        **kept,
    )


def _left_out(stored: StoredProject) -> Iterator[str]:
    if stored.withheld:
        yield (
            f"Left out of the bundle, as they look like secrets: {', '.join(stored.withheld)}. "
            f"For one that is not, add a line such as !{stored.withheld[0]} to {IGNORE_FILE}."
        )
    if stored.secret_variables:
        yield (
            f"Not stored, as they look like secrets: {', '.join(stored.secret_variables)} in cluster.runtime_env. "
            "Set them in the environment of the process that starts the runs."
        )


def _local_paths(settings: Settings) -> Iterator[str]:
    remote = is_jobs_api(settings.cluster.address)
    if not is_url(settings.store):
        nodes = " and every node" if settings.cluster.address else ""
        yield f"The store is the folder {settings.store}. The Prefect worker{nodes} must see it at that path."
    if settings.source.files:
        reader = "cluster's head" if remote else "Prefect worker"
        yield f"The source is the folder {settings.source.files}. The {reader} must see it at that path."

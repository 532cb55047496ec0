"""Makes or updates a fleet's deployment, and serves it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import UUID

import prefect
import pydantic
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate, DeploymentUpdate
from prefect.client.schemas.objects import ConcurrencyLimitConfig, DeploymentSchedule
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.types.entrypoint import EntrypointType
from prefect.utilities.callables import parameter_schema

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.units import counted
from sweepfleet.cache.store import is_url
from sweepfleet.flows.deployed import BUNDLE_VARIABLE, LIMIT_WARNING, run_fleet
from sweepfleet.flows.flow import FLOW_NAME
from sweepfleet.flows.pools import Pool, find_pool
from sweepfleet.flows.server import server_client
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.cluster.ray_session import refuse_ray_client
from sweepfleet.orchestrator.fleet.bundle import IGNORE_FILE
from sweepfleet.orchestrator.remote.job_request import refuse_relative_target
from sweepfleet.orchestrator.remote.jobs_api import is_jobs_api, require_no_login
from sweepfleet.orchestrator.remote.stored_project import StoredProject, store_project

ENTRYPOINT = f"{run_fleet.fn.__module__}.{run_fleet.fn.__name__}"


@dataclass(frozen=True)
class Deployed:
    name: str
    id: UUID
    changed: bool
    image: str | None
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


def deploy(
    spec: BatchSpec,
    pool: str | None,
    schedule: CronSchedule | None,
    image: str | None = None,
    finish_by: str | None = None,
) -> Deployed:
    """Without a pool, the deployment waits for `serve`."""
    fleet, name = spec.fleet.name, f"{FLOW_NAME}/{spec.fleet.name}"
    require_no_login(spec.settings.cluster.address)
    refuse_ray_client(spec.settings.cluster.address)
    refuse_relative_target(spec)
    with server_client() as client:
        try:
            existing = client.read_deployment_by_name(name)
        except ObjectNotFound:
            existing = None
        variables = dict(existing.job_variables) if existing else {}
        if found := find_pool(client, pool) if pool else None:
            variables = found.with_image(variables, image)
        stored = store_project(spec, spec.settings)
        variables["env"] = {**variables.get("env", {}), BUNDLE_VARIABLE: stored.url}
        fields = _ours(variables, _defaults(spec, finish_by, existing.parameters if existing else {}))
        if existing is None:
            changed, made = True, _create(client, fleet, pool, schedule, fields)
        else:
            changed, made = _update(client, existing, pool, fields), existing.id
            changed |= _reschedule(client, existing, schedule)
        now = client.read_deployment(made)
    warnings = [*spec.warnings, *(found.warnings() if found else ())]
    if existing and existing.schedules and not schedule:
        warnings.append("The deployment's schedule has been removed, since --cron was not given.")
    for parameter in sorted((existing.parameters.keys() if existing else set()) - fields["parameters"].keys()):
        why = "it is for one run" if parameter == "accept" else f"--{parameter.replace('_', '-')} was not given"
        warnings.append(f"The deployment's {parameter} has been removed, since {why}.")
    if now.global_concurrency_limit:
        warnings.append(LIMIT_WARNING)
    if schedule and (others := len(now.schedules) - 1):
        warnings.append(f"The deployment also has {counted(others, 'schedule')} from Prefect. Remove any there.")
    if pool and schedule and (now.paused or not any(each.active for each in now.schedules)):
        warnings.append("The schedule is paused in Prefect. Resume it there.")
    warnings += [*_left_out(stored, found), *(_local_paths(spec, found) if found else ())]
    return Deployed(
        name, made, changed, variables.get("image") if found and found.takes_image else None, stored, warnings
    )


def serve(deployed: Deployed) -> None:
    """Start the deployment's runs from this process, until it is told to stop."""
    with server_client() as client:
        made = client.read_deployment(deployed.id)
    # A served run has no job variables, and inherits this process's environment.
    os.environ[BUNDLE_VARIABLE] = deployed.stored.url
    # Prefect writes the deployment again as it starts to serve, so it must be told all that is to be kept.
    options = made.concurrency_options.model_dump(exclude_none=True) if made.concurrency_options else {}
    limit = made.global_concurrency_limit
    served = RunnerDeployment.from_flow(
        run_fleet,
        made.name,
        entrypoint_type=EntrypointType.MODULE_PATH,
        paused=False,
        schedules=[
            DeploymentScheduleCreate(schedule=each.schedule, active=True, parameters=each.parameters, slug=each.slug)
            for each in made.schedules
        ],
        concurrency_limit=ConcurrencyLimitConfig(limit=limit.limit, **options) if limit else None,
        **made.model_dump(include={"description", "enforce_parameter_schema", "parameters", "tags", "version"}),
    )
    prefect.serve(served, print_starting_message=False)


def _defaults(spec: BatchSpec, finish_by: str | None, existing: dict[str, Any]) -> dict[str, Any]:
    """Three of the flow's parameters follow the flags of `deploy`, and the others but `accept` stay as they are."""
    flags = {"predict_to": spec.target, "no_promote": spec.request.no_promote, "finish_by": finish_by}
    kept = {name: value for name, value in existing.items() if name not in (*flags, "accept") or not value}
    return kept | {name: value for name, value in flags.items() if value}


def _ours(variables: dict[str, Any], parameters: dict[str, Any]) -> dict[str, Any]:
    """The fields that `deploy` sets. All others belong to whoever sets them in Prefect."""
    return {
        "version": variables["env"][BUNDLE_VARIABLE].rpartition("/")[2][:12],
        "description": (run_fleet.description or "").partition("\n")[0],
        "entrypoint": ENTRYPOINT,
        "job_variables": variables,
        "parameter_openapi_schema": parameter_schema(run_fleet).model_dump(exclude_unset=True),
        "parameters": parameters,
        "path": None,
        "pull_steps": [],
    }


def _create(
    client: SyncPrefectClient, fleet: str, pool: str | None, schedule: CronSchedule | None, fields: dict[str, Any]
) -> UUID:
    return client.create_deployment(
        flow_id=client.create_flow_from_name(FLOW_NAME),
        name=fleet,
        work_pool_name=pool,
        schedules=[DeploymentScheduleCreate(schedule=schedule, active=True)] if schedule else [],
        paused=False,
        **fields,
    )


def _update(client: SyncPrefectClient, existing: DeploymentResponse, pool: str | None, fields: dict[str, Any]) -> bool:
    """Say whether anything had to change. An update makes Prefect drop the upcoming runs, and schedule new ones."""
    if existing.work_pool_name != pool:
        fields = fields | {"work_pool_name": pool, "work_queue_name": None, "paused": False}
    elif (
        existing.entrypoint,
        existing.job_variables,
        existing.parameters,
        _parameters(existing.parameter_openapi_schema),
    ) == (
        ENTRYPOINT,
        fields["job_variables"],
        fields["parameters"],
        _parameters(fields["parameter_openapi_schema"]),
    ):
        return False
    client.update_deployment(existing.id, DeploymentUpdate(**fields))
    return True


def _parameters(schema: dict[str, Any] | None) -> set[str]:
    return set((schema or {}).get("properties", ()))


def _reschedule(client: SyncPrefectClient, existing: DeploymentResponse, schedule: CronSchedule | None) -> bool:
    """Say whether anything had to change. The oldest schedule is ours, and keeps its parameters and its pause."""
    if schedule is None:
        for each in existing.schedules:
            client.delete_deployment_schedule(existing.id, each.id)
        return bool(existing.schedules)
    if any(each.schedule == schedule for each in existing.schedules):
        return False
    if existing.schedules:
        oldest: DeploymentSchedule = min(existing.schedules, key=lambda each: str(each.created))
        client.update_deployment_schedule(existing.id, oldest.id, schedule=schedule)
    else:
        client.create_deployment_schedules(existing.id, [DeploymentScheduleCreate(schedule=schedule, active=True)])
    return True


def _left_out(stored: StoredProject, pool: Pool | None) -> Iterator[str]:
    if stored.withheld:
        yield (
            f"Left out of the bundle, as they look like secrets: {', '.join(stored.withheld)}. "
            f"For one that is not, add a line such as !{stored.withheld[0]} to {IGNORE_FILE}."
        )
    if stored.secret_variables:
        where = "each run's container" if pool and pool.takes_image else "the process that starts the runs"
        yield (
            f"Not stored, as they look like secrets: {', '.join(stored.secret_variables)} in cluster.runtime_env. "
            f"Set them in the environment of {where}."
        )


def _local_paths(spec: BatchSpec, pool: Pool) -> Iterator[str]:
    settings = spec.settings
    runner = "run's container" if pool.takes_image else "Prefect worker"
    if not is_url(settings.store):
        nodes = " and every node" if settings.cluster.address else ""
        yield f"The store is the folder {settings.store}. The {runner}{nodes} must see it at that path."
    reader = "cluster's head" if is_jobs_api(settings.cluster.address) else runner
    if settings.source.files:
        yield f"The source is the folder {settings.source.files}. The {reader} must see it at that path."
    if spec.target and Path(spec.target).is_absolute():
        yield f"The forecasts go to the folder {spec.target}. The {reader} must see it at that path."

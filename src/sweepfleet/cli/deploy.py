"""`sweepfleet deploy`."""

import sys
from typing import Annotated

from cyclopts import Parameter

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.units import counted, format_size
from sweepfleet.cli.common import FinishBy, FleetFile, Json, NoPromote, Output, PredictTo


def deploy(
    fleet: FleetFile,
    /,
    *,
    pool: Annotated[str | None, Parameter(help="The Prefect work pool whose workers start the runs.")] = None,
    serve: Annotated[bool, Parameter(help="Start the runs from this process instead, until Ctrl-C.")] = False,
    cron: Annotated[str | None, Parameter(help='The schedule, such as "0 2 * * *". By default, none.')] = None,
    timezone: Annotated[str | None, Parameter(help="The schedule's time zone. By default, UTC.")] = None,
    image: Annotated[
        str | None, Parameter(help="For a Docker or Kubernetes pool: an image that has sweepfleet.")
    ] = None,
    predict_to: PredictTo = None,
    no_promote: NoPromote = False,
    finish_by: FinishBy = None,
    json: Json = False,
) -> None:
    """Make or update the Prefect deployment `sweepfleet/NAME`, where NAME is the fleet's."""
    from sweepfleet.orchestrator.batch.finish_by import deadline_of
    from sweepfleet.orchestrator.fleet.project import load_project

    if bool(pool) == serve:
        raise SweepfleetError("Give one of --pool POOL, for a Prefect work pool, and --serve, to start runs from here.")
    if image and serve:
        raise SweepfleetError("--image is for a Docker or Kubernetes pool. Leave it out, or give --pool for --serve.")
    deadline_of(finish_by)
    project = load_project(fleet)

    from sweepfleet.flows import deployment
    from sweepfleet.orchestrator.batch.spec import BatchSpec, Request

    schedule = deployment.cron_schedule(cron, timezone)
    spec = BatchSpec(project, Request(predict_to=predict_to, no_promote=no_promote))
    deployed = deployment.deploy(spec, pool or None, schedule, image, finish_by)
    stored = deployed.stored
    for warning in deployed.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    where = f'on the work pool "{pool}"' if pool else "to be served from here"
    print(f"Deployed {deployed.name} {where}." if deployed.changed else f"{deployed.name} is up to date.")
    print(f"  Schedule  {f'{schedule.cron} ({schedule.timezone})' if schedule else 'none'}")
    if spec.target:
        print(f"  Forecasts {spec.target}")
    if finish_by:
        print(f"  Finish by {finish_by}")
    if no_promote:
        print("  Its runs promote no model.")
    if deployed.image:
        print(f"  Image     {deployed.image}")
    print(f"  Bundle    {stored.url} ({counted(stored.files, 'file')}, {format_size(stored.size)})")
    print(f"  Run now   prefect deployment run {deployed.name}", flush=True)
    Output.json(
        {
            "fleet": project.fleet.name,
            "deployment": deployed.name,
            "id": str(deployed.id),
            "changed": deployed.changed,
            "pool": pool,
            "image": deployed.image,
            "cron": schedule and schedule.cron,
            "timezone": schedule and schedule.timezone,
            "bundle": stored.url,
            "predict_to": spec.target,
            "no_promote": no_promote,
            "finish_by": finish_by,
            "warnings": deployed.warnings,
        }
    )
    if serve:
        print("Serving. Ctrl-C ends that, and pauses the schedule.", flush=True)
        deployment.serve(deployed)

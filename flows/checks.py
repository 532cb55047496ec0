"""Prefect's lines of `sweepfleet check`."""

from prefect.client.schemas.responses import DeploymentResponse
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.flows.deployed import LIMIT_WARNING
from sweepfleet.flows.flow import FLOW_NAME
from sweepfleet.flows.pools import find_pool
from sweepfleet.flows.server import impatient, server_client
from sweepfleet.orchestrator.checks.checklist import Checklist, Diagnosis
from sweepfleet.orchestrator.checks.lines import POOL, SERVER, WORKER


def check_prefect(checklist: Checklist, fleet: str | None, pool: str | None) -> None:
    """Without `pool`, the fleet's deployment names it."""
    if not (get_current_settings().api.url or pool):
        why = "PREFECT_API_URL is not set. `run` needs no server, but a schedule does."
        for line in (SERVER, POOL, WORKER):
            checklist.record(line, Diagnosis("skipped", why))
        return
    route = _Route(fleet, pool)
    with impatient():
        checklist.attempt(SERVER, lambda _: route.server())
        checklist.attempt(POOL, lambda _: route.pool(), needs=[SERVER])
        checklist.attempt(WORKER, lambda _: route.worker(), needs=[POOL])


class _Route:
    """The way from a schedule to a process that starts the run."""

    def __init__(self, fleet: str | None, pool: str | None) -> None:
        self._fleet, self._pool = fleet, pool
        self._deployed: DeploymentResponse | None = None

    def server(self) -> str:
        with server_client() as client:
            # The health check asks for no key, and this does.
            client.read_work_pools(limit=1)
            try:
                self._deployed = client.read_deployment_by_name(f"{FLOW_NAME}/{self._fleet}") if self._fleet else None
            except ObjectNotFound:
                self._deployed = None
            return f"The server at {client.api_url} answers."

    def pool(self) -> str | Diagnosis:
        deployed = self._deployed
        self._pool = pool = self._pool or (deployed.work_pool_name if deployed else None)
        if not (pool or deployed):
            return Diagnosis("skipped", "No deployment names a pool yet. Give the one that you will use with --pool.")
        if pool:
            with server_client() as client:
                found = find_pool(client, pool)
                if found.found.is_paused:
                    raise SweepfleetError(f'The work pool "{pool}" is paused. Run: prefect work-pool resume {pool}')
                queue = None
                if deployed and deployed.work_pool_name == pool:
                    found.with_image(deployed.job_variables, None)
                    queue = deployed.work_queue_name
                if queue and client.read_work_queue_by_name(queue, pool).is_paused:
                    raise SweepfleetError(
                        f'The work queue "{queue}" is paused. Run: prefect work-queue resume {queue} --pool {pool}'
                    )
        if deployed and deployed.schedules and (deployed.paused or not any(each.active for each in deployed.schedules)):
            return Diagnosis(
                "warning", f"The schedule of {FLOW_NAME}/{self._fleet} is paused in Prefect. Resume it there."
            )
        if deployed and deployed.global_concurrency_limit:
            return Diagnosis("warning", LIMIT_WARNING)
        return f'The work pool "{pool}" takes runs.' if pool else "The deployment is served, so it needs no pool."

    def worker(self) -> str:
        if self._pool:
            with server_client() as client:
                if absent := find_pool(client, self._pool).warnings():
                    raise SweepfleetError(" ".join(absent))
            return f'The runs of "{self._pool}" are being picked up.'
        if not (self._deployed and self._deployed.status and self._deployed.status.value == "READY"):
            raise SweepfleetError("No process is serving the deployment. Start `sweepfleet deploy --serve` again.")
        return "A process is serving the deployment."

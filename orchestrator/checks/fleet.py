"""Checks a fleet, and then each part that its batches need, from where a batch would use it."""

from pathlib import Path

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.units import counted
from sweepfleet.orchestrator.batch.spec import BatchSpec, Request
from sweepfleet.orchestrator.capacity import node_types
from sweepfleet.orchestrator.checks.checklist import Checklist, Diagnosis, fault
from sweepfleet.orchestrator.checks.cluster import check_from_here
from sweepfleet.orchestrator.checks.lines import LOADS, SETTINGS, SHIPS
from sweepfleet.orchestrator.checks.nodes import Shipment
from sweepfleet.orchestrator.checks.remote import check_from_head
from sweepfleet.orchestrator.checks.store import checked_store
from sweepfleet.orchestrator.cluster import runtime_secrets
from sweepfleet.orchestrator.fleet.project import load_project
from sweepfleet.orchestrator.fleet.settings import Settings, find_settings, load_settings
from sweepfleet.orchestrator.remote.jobs_api import is_jobs_api, require_no_login


def check_fleet(checklist: Checklist, reference: str, request: Request, *, nodes: bool) -> str | None:
    """Fill in all the lines but Prefect's. Gives the fleet's name, if it loads."""
    if (settings := _settings(checklist, reference)) is None:
        return None
    spec = _loaded(checklist, reference, settings, request)
    checklist.attempt(SHIPS, lambda _: _ships(spec), needs=[LOADS])
    check_the_rest = check_from_head if is_jobs_api(settings.cluster.address) else check_from_here
    with checked_store(checklist, settings) as witness:
        check_the_rest(checklist, settings, spec, witness, nodes=nodes)
    return spec.fleet.name if spec else None


def _settings(checklist: Checklist, reference: str) -> Settings | None:
    file = Path(reference.rpartition(":")[0] if ".py:" in reference else reference).expanduser().resolve()
    if not file.is_file():
        # This raises. A mistyped name should not set off a check of whatever settings lie around.
        load_project(reference)
    try:
        settings = load_settings(file.parent)
        settings.open_store()
        require_no_login(settings.cluster.address)
        runtime_secrets.checked(settings.cluster.runtime_env)
        if settings.cluster.address and settings.cluster.config:
            node_types(settings.cluster.config, live=False)
    except SweepfleetError as error:
        checklist.record(SETTINGS, fault(error))
        return None
    checklist.runtime_env = settings.cluster.runtime_env
    found = find_settings(file.parent)
    said = f"They come from {found}." if found else "There is no sweepfleet.toml, so the defaults hold."
    checklist.record(SETTINGS, Diagnosis("ok", said))
    return settings


def _loaded(checklist: Checklist, reference: str, settings: Settings, request: Request) -> BatchSpec | None:
    """The user's file is run on the main thread and for as long as it takes, as it is in a batch."""
    checklist.on_start(LOADS)
    try:
        spec = BatchSpec(load_project(reference, settings=settings), request)
    except SweepfleetError as error:
        checklist.record(LOADS, fault(error))
        return None
    said = f'"{spec.fleet.name}" runs {counted(spec.fleet.trials, "trial")} a sweep.'
    checklist.record(LOADS, Diagnosis("warning", " ".join(spec.warnings)) if spec.warnings else Diagnosis("ok", said))
    return spec


def _ships(spec: BatchSpec | None) -> str:
    assert spec is not None
    Shipment.of(spec)
    return "Its code can be sent to a lane."

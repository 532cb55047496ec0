"""The lines that run where the batch's own process would: here, or on the head behind a Jobs API."""

import logging
import re
import threading
from collections.abc import Callable

import httpx
import ray

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.overrides import environment_set
from sweepfleet.base.units import counted
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.capacity import NodeType, Prices, lane_for, node_types, plan
from sweepfleet.orchestrator.checks.checklist import Checklist, Diagnosis, Line, fault
from sweepfleet.orchestrator.checks.lines import (
    ADDRESS,
    LANE,
    LOADS,
    NODES,
    SHARED,
    SHIPS,
    TOKEN,
    TUNE,
    VERSIONS,
    WRITE,
)
from sweepfleet.orchestrator.checks.nodes import SLOW_NODE, check_nodes, seconds_for_a_task
from sweepfleet.orchestrator.checks.source import check_source
from sweepfleet.orchestrator.checks.store import impatient_store
from sweepfleet.orchestrator.cluster.connection import Cluster
from sweepfleet.orchestrator.cluster.preflight import NodeSurvey, Preflight
from sweepfleet.orchestrator.fleet.settings import Settings
from sweepfleet.orchestrator.lanes.environment import RUNNER_ENVIRONMENT
from sweepfleet.orchestrator.remote import job

_KNOCK_SECONDS = 5


def check_from_here(
    checklist: Checklist, settings: Settings, spec: BatchSpec | None, witness: str, *, nodes: bool
) -> None:
    with Cluster(settings, witness, threading.Event()) as cluster:

        def join() -> str:
            _knock(settings.cluster.address)
            cluster.connect()
            if cluster.is_embedded:
                return "Ray starts on this machine, since cluster.address is not set."
            return f'The cluster at "{settings.cluster.address or "auto"}" answers.'

        check_connection(checklist, join)
        _check_live_nodes(checklist, settings, witness)
        checklist.attempt(
            TUNE, _tune_works, needs=[VERSIONS], seconds=seconds_for_a_task(settings), if_silent=SLOW_NODE
        )
        if ray.is_initialized() or cluster.is_embedded:
            checklist.attempt(LANE, lambda _: _lane_fits(spec, cluster.node_types()), needs=[LOADS])
        else:
            check_lane_on_paper(checklist, settings, spec, lacking=VERSIONS)
        check_source(checklist, spec, witness, joined=checklist.passed(VERSIONS), nodes=nodes)
        if nodes and checklist.ready([NODES], [SHIPS, WRITE, VERSIONS, LANE]) and spec:
            check_nodes(checklist, spec, cluster.node_types(), witness)


def check_connection(checklist: Checklist, connect: Callable[[], str]) -> None:
    """One try shows the address, the token and Ray's own check of versions. Its error says which of them failed."""
    checklist.on_start(ADDRESS)
    answers, accepted = Diagnosis("ok", "The cluster answers."), Diagnosis("ok", "The cluster lets this process in.")
    try:
        checklist.record(ADDRESS, Diagnosis("ok", connect()))
        checklist.record(TOKEN, accepted)
    except SweepfleetError as error:
        if "RAY_AUTH_TOKEN" in str(error):
            found = {ADDRESS: answers, TOKEN: fault(error)}
        elif "version mismatch" in str(error).lower():
            fix = "Install the cluster's versions here."
            found = {ADDRESS: answers, TOKEN: accepted, VERSIONS: Diagnosis("fault", f"{error}\n{fix}")}
        else:
            found = {ADDRESS: fault(error)}
        for line, verdict in found.items():
            checklist.record(line, verdict)
    checklist.ready([TOKEN], [ADDRESS])


def check_lane_on_paper(checklist: Checklist, settings: Settings, spec: BatchSpec | None, lacking: Line) -> None:
    """With the cluster out of reach, its YAML can still say whether a lane fits."""
    config = settings.cluster.config
    needs = [LOADS] if config else [LOADS, lacking]
    checklist.attempt(LANE, lambda _: _lane_fits(spec, node_types(config, live=False)), needs=needs)


def _lane_fits(spec: BatchSpec | None, types: tuple[NodeType, ...]) -> Diagnosis:
    assert spec is not None
    Prices.of(spec.settings.cluster, types)
    shape, limits = lane_for(spec.fleet.resources, types, data_bytes=0), spec.settings.limits
    if not any(kind.known and kind.room().count(shape.footprint) for kind in types):
        return Diagnosis(
            "warning",
            "No live node holds a lane, and the autoscaler's node types are unknown. "
            "Set cluster.config in sweepfleet.toml to the cluster's YAML.",
        )
    return Diagnosis("ok", plan(shape, types, max_sweeps=limits.sweeps, max_nodes=limits.nodes).explanation[-1])


def same_versions(where: str) -> str:
    *others, last = (f"{name} {version}" for name, version in job.versions().items())
    return f"{', '.join(others)} and {last}, here and on {where}."


def _check_live_nodes(checklist: Checklist, settings: Settings, witness: str) -> None:
    surveys: list[NodeSurvey] = []

    def versions(cancel: threading.Event) -> str:
        preflight = Preflight(impatient_store(settings), witness, settings.cluster.runtime_env, cancel)
        live = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
        surveys.extend(preflight.survey(live, write=checklist.passed(WRITE)))
        for survey in surveys:
            survey.require_same_version()
        return same_versions(counted(len(surveys), "live node"))

    def shared(_: threading.Event) -> str:
        for survey in surveys:
            survey.require_store()
        return f"{counted(len(surveys), 'live node')} found a new file, and wrote to it."

    if VERSIONS not in checklist.findings:
        checklist.attempt(VERSIONS, versions, needs=[TOKEN], seconds=seconds_for_a_task(settings), if_silent=SLOW_NODE)
    checklist.attempt(SHARED, shared, needs=[WRITE, VERSIONS])


def _tune_works(_: threading.Event) -> str | Diagnosis:
    """Do what a lane's runner does as it starts. On a Ray that is too new, even the import may be refused."""
    from sweepfleet.orchestrator.lanes.tune_adapter import controller

    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    with environment_set(**RUNNER_ENVIRONMENT):
        warnings = controller.check()
    return Diagnosis("warning", " ".join(warnings)) if warnings else "The lanes are tested on this release of Ray."


def _knock(address: str | None) -> None:
    """Ray would try a closed port, or the dashboard's, for many minutes."""
    if not address or not re.fullmatch(r"[^/]+:\d+", address):
        return
    try:
        httpx.get(f"http://{address}", timeout=_KNOCK_SECONDS, trust_env=False, verify=False)
    except (httpx.ConnectError, httpx.ConnectTimeout, httpx.InvalidURL) as error:
        raise SweepfleetError(
            f'Nothing answers at cluster.address = "{address}" ({error}). Start the cluster, or correct the address: '
            "it is the head's, usually on port 6379."
        ) from None
    except httpx.TransportError:
        # The head's own port speaks only gRPC.
        return
    raise SweepfleetError(
        f'A web server answers at cluster.address = "{address}". If that is Ray\'s dashboard, write '
        f'"http://{address}" to use its Jobs API. To join the cluster, give the head\'s port, usually 6379.'
    )

"""All that sweepfleet asks of Ray's core beyond its public API. What it asks of Tune is in lanes/tune_adapter/."""

import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from subprocess import list2cmdline
from typing import Any

import ray
from ray._private import ray_constants, services, utils, worker
from ray._private.client_mode_hook import client_mode_should_convert
from ray._private.node import Node
from ray._private.resource_and_label_spec import ResourceAndLabelSpec
from ray._private.state import state
from ray._raylet import Config, GcsClient  # type: ignore[attr-defined]
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.core.generated import autoscaler_pb2, gcs_pb2
from ray.util.placement_group import PlacementGroup

from sweepfleet.base.overrides import attributes_set, environment_set
from sweepfleet.orchestrator.capacity.shapes import NOTHING, Amount

HEAD_RESOURCE = "node:__internal_head__"
LOOPBACK = {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
_GROUP_RESOURCE = re.compile(r"(CPU|GPU|memory)_group_([0-9a-f]+)")
_STATUS = autoscaler_pb2.NodeStatus  # type: ignore[attr-defined]
_NODE_SECONDS = 3
# With no dashboard its agent has no work, yet a raylet waits over a second for it, and insists on some such process.
# The ports are those that the agent of a minimal installation gives.
_WITHOUT_AGENT = (
    f'--dashboard_agent_command=/bin/sh -c "exec sleep {2**31 - 1}"',
    *(f"--{port}=-1" for port in ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port")),
)


@dataclass(frozen=True)
class NodeReport:
    """One live node at one instant, up to a second or two ago."""

    id: str
    size: Amount
    used: Amount = NOTHING
    groups: tuple[Amount, ...] = ()
    """What each placement group holds here. All of it is in `used`."""
    type_name: str = ""
    head: bool = False
    draining: bool = False
    autoscaled: bool = False


def node_reports() -> tuple[NodeReport, ...]:
    """Read every live node. Ray's public calls give use only for the cluster as a whole, or need the dashboard."""
    reports = []
    gcs = worker.global_worker.gcs_client  # type: ignore[attr-defined]
    for node in get_cluster_resource_state(gcs).node_states:
        if node.status == _STATUS.DEAD:
            continue
        total, free = dict(node.total_resources), dict(node.available_resources)
        groups: dict[str, dict[str, float]] = defaultdict(dict)
        for name, amount in total.items():
            if match := _GROUP_RESOURCE.fullmatch(name):
                groups[match[2]][match[1]] = amount
        reports.append(
            NodeReport(
                id=node.node_id.hex(),
                size=_amount(total),
                used=_amount({name: amount - free.get(name, 0) for name, amount in total.items()}),
                groups=tuple(_amount(group) for group in groups.values()),
                type_name=node.ray_node_type_name,
                head=HEAD_RESOURCE in total,
                draining=node.status == _STATUS.DRAINING,
                autoscaled=bool(node.instance_id),
            )
        )
    return tuple(sorted(reports, key=lambda report: report.id))


def draining_nodes() -> frozenset[str]:
    """The nodes that Ray is draining, as after a spot notice."""
    return frozenset(state.get_draining_nodes())


def groups_of_dead_actors() -> list[PlacementGroup]:
    """The unnamed placement groups that this job's dead actors have left. Ray keeps them until the job ends."""
    table: Any = gcs_pb2.PlacementGroupTableData  # type: ignore[attr-defined]
    job, accessor = ray.get_runtime_context().get_job_id(), state._connect_and_get_accessor()
    return [
        PlacementGroup(ray.PlacementGroupID(group.placement_group_id))
        for group in map(table.FromString, accessor.get_placement_group_table())
        if group.state != table.REMOVED and group.creator_job_id.hex() == job and not (group.name or group.is_detached)
        if group.creator_actor_dead and not ray.ActorID(group.creator_actor_id).is_nil()
    ]


def drain_this_node(head: str, reason: str, deadline: float) -> bool:
    """Tell the cluster at `head` that this machine will be taken away. Say whether it is one of its nodes."""
    gcs, address = GcsClient(address=head), services.get_node_ip_address(head)
    preemption = autoscaler_pb2.DRAIN_NODE_REASON_PREEMPTION  # type: ignore[attr-defined]
    here = [
        node
        for node in get_cluster_resource_state(gcs).node_states
        if node.node_ip_address == address and node.status != _STATUS.DEAD and HEAD_RESOURCE not in node.total_resources
    ]
    for node in here:
        gcs.drain_node(node.node_id.hex(), preemption, reason, int(deadline * 1000))
    return bool(here)


def detect_resources() -> Amount:
    """What `ray.init()` would find on this machine."""
    # The address only names a resource. Left out, Ray would open a socket to learn it.
    return _amount(ResourceAndLabelSpec().resolve(is_head=True, node_ip_address="127.0.0.1").to_resource_dict())


@contextmanager
def on_loopback(launcher: str, variables: Mapping[str, str]) -> Iterator[None]:
    """Make a Ray that is started in this block listen on loopback, and connect to nothing else.

    Its processes get `variables`. Those that other threads start meanwhile do not. The script `launcher` starts each
    worker, and is given the script and the arguments that would have done so.
    """
    popen: Any = services.ConsolePopen
    slowly_get_node: Any = services.get_node

    def start_process(command: list[str], *, env: Mapping[str, str], **options: Any) -> Any:
        flags = _WITHOUT_AGENT if services.RAYLET_EXECUTABLE in command else ()
        python = f"--python_worker_command={list2cmdline([sys.executable])} "
        command = [each.replace(python, f"{python}{list2cmdline([launcher])} ") for each in command]
        # Prefect cancels by a SIGTERM to the whole process group, and the batch needs Ray in order to stop.
        return popen([*command, *flags], env={**env, **variables}, process_group=0, **options)

    def get_node(address: str, node: str) -> Any:
        """Ray looks for the new node only once a second."""
        gcs, deadline = GcsClient(address=address), time.monotonic() + _NODE_SECONDS
        while not gcs.get_all_node_info(timeout=_NODE_SECONDS) and time.monotonic() < deadline:
            time.sleep(0.02)
        return slowly_get_node(address, node)

    with (
        environment_set(**LOOPBACK),
        # Ray reads that variable once, on import, and that has happened by now.
        attributes_set(ray_constants, ENABLE_RAY_CLUSTER=False),
        # Even with the dashboard and usage reports off, this process starts, and probes the clouds' metadata addresses.
        attributes_set(services, start_api_server=lambda *_, **__: ("", None)),
        # Ray would import the dashboard's libraries, only to choose the flags of that agent.
        attributes_set(utils, get_dashboard_dependency_error=_do_nothing),
        # One machine has nothing to scale, and trials' output is kept in the store.
        attributes_set(Node, start_monitor=_do_nothing, start_log_monitor=_do_nothing),
        attributes_set(services, ConsolePopen=start_process, get_node=get_node),
    ):
        yield


def can_fork_workers() -> bool:
    """Ray 2.55 reads a worker's job and raylet only as it is imported. It is known to work from 2.61 on."""
    return tuple(map(int, ray.__version__.split(".")[:2])) >= (2, 61)


def after_fork(on_start: Callable[[], None]) -> None:
    """Prepare a forked process to become a worker. `on_start` is called once it has joined its node."""
    # Ray's core has read its settings, such as whether there is a token, as it was imported.
    Config.initialize("")
    main_loop: Any = worker.Worker.main_loop

    def announced(self: object) -> None:
        on_start()
        main_loop(self)

    worker.Worker.main_loop = announced  # type: ignore[method-assign]


def without_uv() -> AbstractContextManager[object]:
    """Under `uv run`, Ray would copy the current folder and build an environment in it for each of its processes."""
    asked_for = "RAY_ENABLE_UV_RUN_RUNTIME_ENV" in os.environ and ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV
    return attributes_set(ray_constants, RAY_ENABLE_UV_RUN_RUNTIME_ENV=asked_for)


def is_ray_client() -> bool:
    """Whether this process has joined a cluster by a ray:// address."""
    return bool(client_mode_should_convert())


def without_notices() -> AbstractContextManager[object]:
    """Keep Ray from printing that a process or a node has died. A batch says what that means for its sweeps."""
    return attributes_set(worker, print_to_stdstream=_do_nothing)


def without_crash_handler() -> AbstractContextManager[object]:
    """Keep `ray.init` from treating SIGTERM as a crash, which aborts this process in the middle of stopping."""
    return attributes_set(ray_constants, RAY_DISABLE_FAILURE_SIGNAL_HANDLER=True)


def _do_nothing(*_: object, **__: object) -> None:
    pass


def _amount(amounts: Mapping[str, float]) -> Amount:
    return Amount(round(amounts.get("CPU", 0), 4), round(amounts.get("GPU", 0), 4), int(amounts.get("memory", 0)))

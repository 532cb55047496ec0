"""Several raylets on this machine, with logical CPUs, GPUs and memory."""

import os
import pkgutil
import tempfile
from contextlib import ExitStack, contextmanager
from unittest import mock

import ray
from ray.cluster_utils import Cluster

from sweepfleet.orchestrator import lanes
from sweepfleet.orchestrator.capacity.ray_internals import can_fork_workers, on_loopback, without_notices
from sweepfleet.orchestrator.cluster import fork_client
from sweepfleet.orchestrator.cluster.fork_server import Template, serving
from sweepfleet.orchestrator.lanes.environment import FORK_SERVER, RUNNER_ENVIRONMENT
from sweepfleet.orchestrator.lanes.watchdog import MARK

GB = 10**9

_NOTICE_DEAD_NODES_SOON = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 4,
}
# There is no dashboard to show these, and Ray would start an idle process for each logical CPU.
_SWITCHES = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


class Nodes:
    def __init__(self, cluster):
        self._cluster, self.address = cluster, cluster.address

    def add(self, cpu=2, gpu=0, memory=64 * GB, **options):
        options |= {"num_cpus": cpu, "num_gpus": gpu, "memory": memory, "object_store_memory": 100_000_000}
        with on_loopback(fork_client.__file__, {}):
            return self._cluster.add_node(**options).node_id

    def ids(self):
        return sorted(node.node_id for node in self._cluster.worker_nodes)

    def kill(self, node_id):
        [node] = [node for node in self._cluster.worker_nodes if node.node_id == node_id]
        self._cluster.remove_node(node, allow_graceful=False)


@contextmanager
def ray_cluster(*nodes, join=True, on_head=None, forked=False):
    """A head that runs no trials, and a node for each dict of `Nodes.add`'s arguments.

    With `forked`, the runners and hosts of this process's batches are forked, as on a Ray that a batch starts itself.
    That saves each of them seconds of imports.
    """
    with (
        tempfile.TemporaryDirectory(prefix="sf", dir="/tmp", ignore_cleanup_errors=True) as folder,
        mock.patch.dict(os.environ, RAY_TMPDIR=folder, **_SWITCHES),
        without_notices(),
        ExitStack() as stack,
    ):
        runtime_env = stack.enter_context(_fork_server()) if forked and can_fork_workers() else None
        cluster = Cluster()
        try:
            with on_loopback(fork_client.__file__, {}):
                cluster.add_node(
                    num_cpus=0,
                    resources=on_head,
                    include_dashboard=False,
                    object_store_memory=100_000_000,
                    _system_config=_NOTICE_DEAD_NODES_SOON,
                )
            started = Nodes(cluster)
            for node in nodes:
                started.add(**node)
            if join:
                ray.init(address=cluster.address, log_to_driver=False, runtime_env=runtime_env)
            yield started
        finally:
            ray.shutdown()
            cluster.shutdown()


@contextmanager
def _fork_server():
    modules = [each.name for each in pkgutil.iter_modules(lanes.__path__, f"{lanes.__name__}.")]
    with serving([Template(modules, {}, once_for=MARK)], os.environ | RUNNER_ENVIRONMENT) as [server]:
        yield {"env_vars": {FORK_SERVER: server}}


def open_groups():
    return [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]

"""Several raylets on this machine, with logical CPUs, GPUs and memory."""

import os
import tempfile
from contextlib import contextmanager
from unittest import mock

import ray
from ray.cluster_utils import Cluster

from sweepfleet.orchestrator.capacity.ray_internals import without_notices

GB = 10**9

_NOTICE_DEAD_NODES_SOON = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 4,
}


class Nodes:
    def __init__(self, cluster):
        self._cluster, self.address = cluster, cluster.address

    def add(self, cpu=2, gpu=0, memory=64 * GB, **options):
        options |= {"num_cpus": cpu, "num_gpus": gpu, "memory": memory, "object_store_memory": 100_000_000}
        return self._cluster.add_node(**options).node_id

    def ids(self):
        return sorted(node.node_id for node in self._cluster.worker_nodes)

    def kill(self, node_id):
        [node] = [node for node in self._cluster.worker_nodes if node.node_id == node_id]
        self._cluster.remove_node(node, allow_graceful=False)


@contextmanager
def ray_cluster(*nodes, join=True, on_head=None):
    """A head that runs no trials, and a node for each dict of `Nodes.add`'s arguments."""
    with (
        tempfile.TemporaryDirectory(prefix="sf", dir="/tmp", ignore_cleanup_errors=True) as folder,
        # Ray would start an idle process for each logical CPU.
        mock.patch.dict(os.environ, RAY_TMPDIR=folder, RAY_enable_worker_prestart="0"),
        without_notices(),
    ):
        cluster = Cluster()
        try:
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
                ray.init(address=cluster.address, log_to_driver=False)
            yield started
        finally:
            ray.shutdown()
            cluster.shutdown()


def open_groups():
    return [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]

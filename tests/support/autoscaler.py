"""Ray's real autoscaler on this machine, from the local config that users get."""

import contextlib
import tempfile
from pathlib import Path

import yaml

from sweepfleet import cluster_configs
from sweepfleet.cluster_configs.local import running
from tests.support.waiting import free_port

NODE_DEFAULTS = {"object_store_memory": 100_000_000}


@contextlib.contextmanager
def autoscaling_cluster(node_types=None, *, max_workers=None, idle_seconds=3, env=None):
    """Yield a cluster at zero nodes, with `.address`, `.config` and `.env`.

    `node_types` is like {"gpu": {"CPU": 2, "GPU": 1, "max_workers": 3}}; `max_workers` caps them all together.
    Memory cannot be set: each node reports what this machine has free.
    """
    config = yaml.safe_load(cluster_configs.render("local", "test")["cluster.yaml"])
    types = config["available_node_types"]
    if node_types:
        del types["gpu"]
        for name, given in node_types.items():
            resources = NODE_DEFAULTS | given
            maximum = resources.pop("max_workers", max_workers or config["max_workers"])
            types[name] = {"min_workers": 0, "max_workers": maximum, "resources": resources, "node_config": {}}
    elif max_workers:
        types["gpu"]["max_workers"] = max_workers
    config["max_workers"] = max_workers or sum(kind["max_workers"] for kind in types.values())
    config["idle_timeout_minutes"] = idle_seconds / 60
    config["provider"]["gcs_address"] = f"127.0.0.1:{free_port()}"

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cluster.yaml")
        path.write_text(yaml.safe_dump(config))
        # Fixed ports would clash with another cluster on this machine.
        ports = ("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0")
        quick = {"AUTOSCALER_UPDATE_INTERVAL_S": "1", "RAY_enable_worker_prestart": "0", **(env or {})}
        with running(path, "--include-dashboard=false", *ports, env=quick) as cluster:
            yield cluster

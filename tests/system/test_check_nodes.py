"""`check --nodes` on Ray's real autoscaler, whose GPUs are only logical."""

import pytest
import ray
import yaml

from tests.support.autoscaler import autoscaling_cluster
from tests.support.cluster import open_groups
from tests.support.findings import Findings
from tests.support.waiting import wait_until
from tests.support.workspace import Workspace

# So that CUDA fails on a machine that has a GPU too.
NO_SUCH_DEVICE = {"CUDA_VISIBLE_DEVICES": "99"}


@pytest.mark.slow
def test_one_node_of_each_suitable_type_is_started_and_its_faults_are_named(tmp_path, command, monkeypatch):
    (tmp_path / "only_here").mkdir()
    (tmp_path / "only_here" / "boosting.py").write_text("def fit(): pass")
    monkeypatch.syspath_prepend(tmp_path / "only_here")
    # This path leads to another folder in each process, as a local path does on each machine.
    workspace = Workspace(tmp_path / "project", store="/proc/self/cwd/store")
    code = "import boosting\ndef train(config, data):\n    boosting.fit()"
    workspace.write_fleet(code, resources="sf.Resources(gpu=0.5)")

    def check(config):
        workspace.write("cluster.yaml", yaml.safe_dump(config))
        with monkeypatch.context() as inside:
            inside.chdir(workspace.folder)
            return Findings(command("check", "fleet.py", "--nodes", "--json", status=2))

    types = {"cpu": {"CPU": 2}, "gpu": {"CPU": 2, "GPU": 1}}
    with autoscaling_cluster(types, max_workers=2, idle_seconds=60, env=NO_SUCH_DEVICE) as cluster:
        config = yaml.safe_load(cluster.config.read_text())
        workspace.configure(cluster={"config": "cluster.yaml"})
        try:
            ray.init(address=cluster.address, log_to_driver=False)
            found = check(config)
            started = [node["Resources"].get("GPU") for node in ray.nodes() if node["Resources"].get("CPU")]

            workspace.write_fleet(resources="sf.Resources(cpu=8)")
            config["available_node_types"]["sold_out"] = {"resources": {"CPU": 8}}
            workspace.configure(limits={"node_wait": "0.5s"})
            sold_out = check(config)
            wait_until(lambda: not open_groups())
        finally:
            ray.shutdown()

    assert started == [1]
    assert "The autoscaler started node" in found.having("ok")["nodes: gpu: start"]
    assert "not shared with node" in found.fault("store: seen from nodes")
    assert "not shared with node" in found.fault("nodes: gpu: store")
    assert "No module named 'boosting'" in found.fault("nodes: gpu: import")
    assert "Torch cannot use the GPU" in found.fault("nodes: gpu: CUDA")
    assert "No node came within limits.node_wait" in sold_out.fault("nodes: sold_out: start")

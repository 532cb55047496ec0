"""Lanes on Ray's real autoscaler, from zero nodes."""

import pytest
import ray

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.orchestrator.capacity import lane_for, node_types, plan
from sweepfleet.orchestrator.fleet.resources import Resources
from tests.capacity.helpers import shape
from tests.capacity.lanes import BareBatch
from tests.support.autoscaler import autoscaling_cluster
from tests.support.cluster import open_groups
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def cluster():
    with autoscaling_cluster({"gpu": {"CPU": 4, "GPU": 2}}, max_workers=4, idle_seconds=1) as cluster:
        try:
            ray.init(address=cluster.address, log_to_driver=False)
            yield cluster
        finally:
            ray.shutdown()


def workers():
    return {node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")}


def test_a_cluster_at_zero_without_its_config_is_not_taken_for_one_without_gpus(cluster):
    types = node_types(None, live=True)

    lane = lane_for(Resources(gpu=1), types, data_bytes=0)

    assert "cluster.config" in " ".join(plan(lane, types, max_sweeps=None, max_nodes=None).explanation)
    with pytest.raises(SweepfleetError, match=r"cluster\.config"):
        lane_for(Resources(gpu="auto"), types, data_bytes=0)


def test_the_config_on_a_head_is_found_unasked(cluster, tmp_path, monkeypatch):
    (tmp_path / "ray_bootstrap_config.yaml").write_text(cluster.config.read_text())
    monkeypatch.setenv("HOME", str(tmp_path))

    assert [(kind.name, kind.gpu, kind.maximum) for kind in node_types(None, live=True)] == [("gpu", 2, 4)]


def test_nodes_come_for_uneven_shares_and_for_train_up_to_the_cap_and_then_go(cluster):
    types = node_types(cluster.config, live=True)
    # Without the config, and without a CPU or GPU in its group, this lane must still start a node and keep it.
    train = BareBatch("train", shape(gpu=1, workers_per_trial=2), 1, types=node_types(None, live=True), max_nodes=3)
    # A third share of 0.6 fits the sum of a node's two devices, so the autoscaler would start no node for it.
    uneven = BareBatch("uneven", shape(gpu=0.6), 99, types=types)
    try:
        train.get(1)
        uneven.get(4, beside=[train])

        assert not uneven.ask().open
        assert "limits.nodes allows 3 nodes" in uneven.reason
        assert len(set(uneven.nodes())) == 2
        assert workers() == {*uneven.nodes(), *train.nodes()}
        assert len(ray.nodes()) == 1 + 3
        [kind] = node_types(cluster.config, live=True)
        assert kind.memory == min(node["Resources"]["memory"] for node in ray.nodes() if node["NodeID"] in workers())
        assert "memory" not in uneven.shape.placeholder_for(kind).as_ray()

        uneven.end()
        wait_until(lambda: not train.ask().open and workers() == set(train.nodes()))
    finally:
        uneven.end()
        train.end()
    wait_until(lambda: not workers())
    assert not open_groups()

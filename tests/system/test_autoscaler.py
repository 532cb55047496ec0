"""The fault that sweepfleet was made for, on Ray's real autoscaler."""

import itertools
from collections import Counter

import pytest
import ray

from sweepfleet.orchestrator.journal.batches import BatchState
from tests.support.autoscaler import autoscaling_cluster
from tests.support.cluster import open_groups
from tests.support.waiting import wait_until
from tests.support.workspace import Workspace, finish_command

CODE = """
def train(config, data):
    began = time.time()
    # The first batch has work until the last one has begun.
    while time.time() < began + 4 and not Path(__file__).parents[1].joinpath("c", "journal.log").exists():
        time.sleep(0.1)
    note(data, gpus=ray.get_gpu_ids(), began=began)
    return {"loss": config["x"]}
"""
REGIONS = {"a": 24, "b": 4, "c": 2}
CAP = 2


def outside_job():
    @ray.remote(num_gpus=1, num_cpus=0)
    def hold_a_gpu():
        import time

        began = time.time()
        time.sleep(1)
        node = ray.get_runtime_context().get_node_id()
        return {"node": node, "gpus": ray.get_gpu_ids(), "began": began, "time": time.time()}

    return [hold_a_gpu.remote() for _ in range(3)]


@pytest.mark.slow
def test_three_batches_share_a_cluster_that_grows_from_zero_and_none_steals_from_another(tmp_path):
    with autoscaling_cluster({"gpu": {"CPU": 2, "GPU": 2}}, max_workers=3, idle_seconds=3) as cluster:
        workspaces, batches = [], []
        try:
            ray.init(address=cluster.address, log_to_driver=False)
            for name, count in REGIONS.items():
                workspace = Workspace(
                    tmp_path / name,
                    [str(n) for n in range(count)],
                    store=str(tmp_path / "store"),
                    source={"files": str(tmp_path / "a" / "data")},
                    cluster={"address": cluster.address, "config": str(cluster.config)},
                    limits={"nodes": CAP},
                )
                subsets = [{"region": str(n)} for n in range(count)]
                workspace.write_fleet(CODE, name=name, subsets=subsets, trials=3, resources="sf.Resources(gpu=1)")
                workspaces.append(workspace)
                batches.append(workspace.start_without_prefect())
                workspace.journal.wait_for()
                if name == "a":
                    outside = outside_job()
            states = [BatchState.model_validate_json(finish_command(batch).out) for batch in batches]
            outsiders = ray.get(outside)
            wait_until(lambda: not open_groups() and sum(node["Alive"] for node in ray.nodes()) == 1)
        finally:
            for batch in batches:
                batch.kill()
            ray.shutdown()

    assert [state.counts() for state in states] == [{"done": count} for count in REGIONS.values()]
    pulls = Counter(subset.subset["region"] for state in states for subset in state.subsets if subset.pulled)
    assert pulls == {str(n): 1 for n in range(REGIONS["a"])}
    journals = [workspace.journal.read() for workspace in workspaces]
    for journal, count in zip(journals, REGIONS.values(), strict=True):
        assert len({(entry["region"], entry["node"]) for entry in journal}) == count
    assert journals[2][0]["time"] < journals[0][-1]["time"]

    uses = sorted(
        ((each["node"], int(*each["gpus"])), each["began"], each["time"]) for each in sum(journals, outsiders)
    )
    assert all(one[0] != other[0] or one[2] <= other[1] for one, other in itertools.pairwise(uses))
    lanes = [lane for state in states for lane in state.lanes if lane.node]
    held = [{lane.node for lane in lanes if lane.placed <= each.placed < lane.closed} for each in lanes]
    assert max(map(len, held)) == CAP

"""The manual's resource cases, run on raylets with logical GPUs. tests/capacity has their arithmetic."""

from collections import Counter

import pytest
import ray

from sweepfleet import SweepfleetError

ALL_AT_ONCE = """
def train(config, data):
    note(data, gpus=ray.get_gpu_ids(), threads=os.environ["OMP_NUM_THREADS"])
    while len(notes(data)) < {count}:
        time.sleep(0.1)
    for _ in range(4):
        tune.report({{"loss": config["x"]}})
"""


def test_two_trials_with_8_cpus_and_half_a_gpu_each_run_at_once_on_16_cpus(make_workspace):
    workspace = make_workspace(cluster={"prices": {"16-CPU node": 2, "8-CPU node": 9}})
    workspace.write_fleet(ALL_AT_ONCE.format(count=2), resources="sf.Resources(cpu=8, gpu=0.5, parallel_trials=2)")

    batch = workspace.run()

    assert (batch.counts(), {(lane.node_type, lane.rate) for lane in batch.lanes}) == (
        {"done": 1},
        {("16-CPU node", 2)},
    )
    assert [(list(map(int, entry["gpus"])), entry["threads"]) for entry in workspace.journal.read()] == [([0], "8")] * 2


def test_16_trials_under_asha_run_four_on_each_of_4_gpus(make_workspace):
    workspace = make_workspace()
    resources = "sf.Resources(cpu=0.5, gpu=0.25, parallel_trials=16)"
    workspace.write_fleet(ALL_AT_ONCE.format(count=16), resources=resources, trials=16, scheduler='"asha"')

    assert workspace.run().counts() == {"done": 1}
    assert Counter(int(gpu) for entry in workspace.journal.read() for gpu in entry["gpus"]) == {0: 4, 1: 4, 2: 4, 3: 4}
    assert {trial.reports for trial in workspace.trials("emea")} == {1, 4}


def test_a_trial_as_large_as_a_node_runs_and_a_larger_one_is_refused_before_any_pull(make_workspace):
    workspace = make_workspace()
    workspace.write_fleet(resources="sf.Resources(gpu=8)")
    with pytest.raises(SweepfleetError, match=r"needs 8 GPUs.*has 4.*Set gpu=4"):
        workspace.run()
    assert workspace.store.walk("snapshots") == []

    workspace.write_fleet(ALL_AT_ONCE.format(count=1), resources="sf.Resources(cpu=8, gpu=4)", trials=1)

    assert workspace.run().counts() == {"done": 1}
    assert sorted(map(int, workspace.journal.read()[0]["gpus"])) == [0, 1, 2, 3]


def test_a_trial_s_own_actors_run_inside_its_lane_and_read_its_data(make_workspace):
    workspace = make_workspace()
    code = """
    def where(data):
        context = ray.get_runtime_context()
        return [context.get_node_id(), context.get_placement_group_id(), data.table().num_rows]

    @ray.remote(num_cpus=1)
    class Runner:
        def where(self, data):
            return where(data)

    def train(config, data):
        runners = [Runner.remote() for _ in range(2)]
        note(data, own=where(data), runners=ray.get([runner.where.remote(data) for runner in runners]))
        return {"loss": 1}
    """
    workspace.write_fleet(code, resources='sf.Resources(actors_per_trial=[{"cpu": 1}] * 2)')

    assert [(subset.state, subset.error) for subset in workspace.run().subsets] == [("done", None)]
    assert [entry["runners"] == [entry["own"]] * 2 for entry in workspace.journal.read()] == [True, True]


def test_a_batch_that_gets_no_lane_says_why_and_stops_at_node_wait(make_workspace):
    workspace = make_workspace(limits={"node_wait": "5s"})
    workspace.write_fleet(resources="sf.Resources(gpu=4)")
    outside = ray.util.placement_group([{"GPU": 4}])
    assert outside.wait(60)

    try:
        # The dispatcher may or may not have heard of the group by the time that the batch asks.
        with pytest.raises(SweepfleetError, match=r"within limits.node_wait, 5s: the cluster has no room"):
            workspace.run()
    finally:
        ray.util.remove_placement_group(outside)


def test_a_library_that_a_node_lacks_is_named(make_workspace):
    workspace = make_workspace()
    workspace.write("ignored/local_only.py", "LOSS = 1")
    workspace.write(".gitignore", "ignored/")
    workspace.write_fleet("from ignored import local_only\ndef train(config, data):\n    return local_only.LOSS")

    with pytest.raises(SweepfleetError, match=r"cannot be loaded on the node: ModuleNotFoundError.*ignored"):
        workspace.run()

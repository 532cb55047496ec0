"""Faults of the machine: each costs at most the trial that was running."""

import signal

import psutil
import pytest
import ray
from ray.core.generated import autoscaler_pb2

from sweepfleet.orchestrator.journal.garbage import find_garbage, remove
from tests.support.waiting import wait_until
from tests.support.workspace import by_region, finish, finish_command

FAULTS = """
LEAKED = []

def train(config, data):
    note(data, x=config["x"])
    first = len(notes(data)) == 1
    match data.subset["region"]:
        case "crashes_once" if first:
            os.kill(os.getpid(), signal.SIGKILL)
        case "always_crashes":
            os.abort()
        case "leaks" if first:
            LEAKED.append(b"x" * 1_100_000_000)
        case "stopped_while_holding" if first:
            held = b"x" * 1_100_000_000
            try:
                tune.report({"loss": 1, "enough": 1})
            finally:
                LEAKED.append(held)
        case "needs_memory" if first:
            raise MemoryError
        case "resumes":
            checkpoint = tune.get_checkpoint()
            start = int(Path(checkpoint.path, "saved").read_text()) + 1 if checkpoint else 0
            for epoch in range(start, 4):
                note(data, "epoch", epoch=epoch)
                if first and epoch == 2:
                    os.kill(os.getpid(), signal.SIGKILL)
                report(config["x"] + abs(epoch - 1), saved=epoch)
            return
    tune.report({"loss": config["x"]})
"""
REGIONS = ["crashes_once", "always_crashes", "leaks", "stopped_while_holding", "needs_memory", "resumes"]


@pytest.fixture(scope="module")
def faulty(make_workspace):
    workspace = make_workspace(*REGIONS, sweeps=2)
    workspace.write_fleet(FAULTS, stop={"enough": 1}, resources='sf.Resources(memory="1GB")')
    workspace.state = workspace.run()
    workspace.subsets = by_region(workspace.state)
    return workspace


def test_a_trial_whose_host_died_runs_again_with_the_same_configuration(faulty):
    first, again, other = (entry["x"] for entry in faulty.journal.read(region="crashes_once"))

    assert first == again != other
    assert [trial.score for trial in faulty.trials("crashes_once")] == [first, other]


def test_a_subset_that_kills_its_host_each_time_fails_with_the_cause_and_the_rest_go_on(faulty):
    assert "crashed or was killed" in faulty.subsets["always_crashes"].error.summary
    assert "fleet.py" in faulty.store.read_bytes(faulty.subsets["always_crashes"].error.log).decode()
    assert len(faulty.journal.read(region="always_crashes")) <= 6
    assert faulty.state.counts() == {"done": len(REGIONS) - 1, "failed": 1}


def test_trial_timeout_frees_a_host_that_waits_for_its_own_task(make_workspace):
    workspace = make_workspace()
    code = """
    def train(config, data):
        note(data)
        if len(notes(data)) == 1:
            ray.get(ray.remote(lambda: time.sleep(3600)).options(num_cpus=0).remote())
        tune.report({"loss": 1})
    """
    workspace.write_fleet(code, trial_timeout='"5s"')

    workspace.run()

    hung, later = workspace.trials("emea")
    assert "trial_timeout" in hung.error.summary
    assert later.score is not None


@pytest.mark.parametrize("region", ["leaks", "stopped_while_holding"])
def test_a_host_that_has_grown_is_replaced(faulty, region):
    grown, fresh = faulty.journal.read(region=region)

    assert grown["pid"] != fresh["pid"]
    assert all(trial.score is not None for trial in faulty.trials(region))


def test_a_trial_out_of_memory_runs_again_on_a_larger_lane(faulty):
    position = [subset.subset["region"] for subset in faulty.state.subsets].index("needs_memory")
    lanes = [lane for lane in faulty.state.lanes if any(span.subset == position for span in lane.spans)]

    assert len(lanes) == 2
    assert all(trial.score is not None for trial in faulty.trials("needs_memory"))


def test_a_trial_goes_on_from_its_last_checkpoint_and_keeps_its_best(faulty):
    epochs = [entry["epoch"] for entry in faulty.journal.read(region="resumes", event="epoch")]

    assert epochs == [0, 1, 2, 2, 3, 0, 1, 2, 3]
    assert [trial.score - trial.config["x"] for trial in faulty.trials("resumes")] == [0, 0]
    assert faulty.saved("resumes") == "1"


def test_a_batch_killed_at_trial_7_of_20_goes_on_with_trial_8(make_workspace, cluster):
    workspace = make_workspace(cluster={"address": cluster.address})
    code = """
    def train(config, data):
        note(data, x=config["x"])
        if len(notes(data)) == 8:
            wait_for_file("never")
        report(config["x"], saved=config["x"])
    """
    workspace.write_fleet(code, trials=20, space='{"x": tune.randint(0, 20)}', search='"optuna"')
    process = workspace.start_without_prefect()
    host = psutil.Process(workspace.journal.wait_for(8)[-1]["pid"])
    process.kill()
    finish_command(process, -signal.SIGKILL)
    recorded = workspace.trials("emea")
    wait_until(lambda: not host.is_running())

    with workspace.running() as batch:
        while not batch.wait(0.05):
            remove(workspace.store, find_garbage(workspace.store, older_than=0))
        [subset] = finish(batch).subsets

    ran = workspace.journal.read()
    assert (len(recorded), subset.trials, subset.pulled, len(ran)) == (7, 20, False, 21)
    assert sorted(entry["x"] for entry in ran[:7] + ran[8:]) == list(range(20))
    assert workspace.saved("emea") == "0"
    assert not list((workspace.folder / "node.d" / "scratch").iterdir())


def test_a_sweep_leaves_a_draining_node_with_its_checkpoint_and_a_lost_one_with_no_new_pull(make_workspace, cluster):
    workspace = make_workspace()
    code = """
    def train(config, data):
        checkpoint = tune.get_checkpoint()
        note(data, resumed=checkpoint and Path(checkpoint.path, "saved").read_text())
        if len(notes(data)) == 2:
            report(5, saved="before the notice")
            wait_for_file("never")
        report(config["x"], saved="at the end")
    """
    workspace.write_fleet(code, trials=3, resources="sf.Resources(cpu=20)")
    spot = cluster.add(cpu=20)
    with workspace.running() as batch:
        workspace.journal.wait_for(2)
        preemption = autoscaler_pb2.DrainNodeReason.Value("DRAIN_NODE_REASON_PREEMPTION")
        ray._raylet.GcsClient(cluster.address).drain_node(spot, preemption, "spot notice", 0)
        wait_until(lambda: any(file.path.endswith("progress/1.json") for file in workspace.store.walk("fleets")))
        cluster.kill(spot)
        other = cluster.add(cpu=20)
        [subset] = finish(batch).subsets
    cluster.kill(other)

    ran = [(entry["node"], entry["resumed"]) for entry in workspace.journal.read()]
    assert ran == [(spot, None), (spot, None), (other, "before the notice"), (other, None)]
    assert subset.trials == 3
    assert sum(file.path.endswith(".parquet") for file in workspace.store.walk("snapshots")) == 1


def test_a_trial_out_of_gpu_memory_gets_a_larger_share_and_a_grown_runner_is_replaced(make_workspace):
    workspace = make_workspace()
    code = """
    class Hoarder(tune.Callback):
        def on_trial_complete(self, iteration, trials, trial, **_):
            tune.hoard = b"x" * 1_200_000_000

    def train(config, data):
        share = tune.get_context().get_trial_resources().required_resources["GPU"]
        note(data, share=share)
        if share < 1 and data.subset["region"] == "amer":
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return {"loss": 1}
    """
    workspace.write_fleet(code, trials=1, resources="sf.Resources(gpu=0.5)", callbacks="lambda: [Hoarder()]")
    workspace.set_sales({"amer": [1], "emea": [1, 2]})

    state = workspace.run()

    assert state.counts() == {"done": 2}
    assert [entry["share"] for entry in workspace.journal.read(region="amer")] == [0.5, 1]
    assert [len(lane.spans) for lane in state.lanes if lane.spans] == [1, 1, 1]

"""The examples in examples/, each for one trial, on a lane that takes all the CPUs of its node."""

from pathlib import Path

import pytest
import ray
import torch

from sweepfleet.cache.data import Data, TrainPlacement
from sweepfleet.orchestrator.capacity.reservation import remove_group, remove_groups_of_killed_trials
from sweepfleet.starter import starter_files
from tests.support.cluster import open_groups
from tests.support.waiting import wait_until

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("example", "workers", "model"),
    [("ray_train", 2, "model.pt"), pytest.param("ray_lightning", 1, "checkpoint.ckpt", marks=pytest.mark.slow)],
)
def test_train_s_workers_stay_on_the_lane_s_node_and_report_to_the_sweep(make_workspace, example, workers, model):
    workspace = make_workspace()
    (workspace.folder / "data" / "sales.parquet").unlink()
    workspace.write("data/sales.csv", starter_files("test", None)["data/sales.csv"].decode())
    source = (EXAMPLES / f"{example}.py").read_text().replace("cpu=1", f"cpu={16 // workers}")
    workspace.write("fleet.py", source.replace("trials=8", 'trials=1, search="random"'))
    before = set(ray._private.state.actors())

    state = workspace.run(subsets=[{"region": "emea"}])

    [subset], [lane] = state.subsets, state.lanes
    assert subset.state == "done", subset.error
    [trial] = workspace.trials("emea", state.fleet)
    assert trial.reports == 2
    assert torch.load(workspace.results(state.fleet).best({"region": "emea"}).download(workspace.folder) / model)
    started = [actor for key, actor in ray._private.state.actors().items() if key not in before]
    nodes = [actor["Address"]["NodeID"] for actor in started if actor["ActorClassName"] == "RayTrainWorker"]
    assert nodes == [lane.node] * workers
    assert [actor["Address"]["NodeID"] for actor in started if actor["ActorClassName"] == "_QueueActor"] == [lane.node]


@pytest.mark.slow
def test_a_trainer_is_refitted_and_its_workers_get_the_held_out_model_in_the_final_fit(make_workspace):
    workspace = make_workspace()
    code = """
    import ray.train
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    def loop(config):
        data, folder = config["data"], tempfile.mkdtemp()
        earlier = data.final and (data.final.path / "saved").read_text()
        Path(folder, "saved").write_text(f"{data.table().num_rows} rows after {earlier}")
        ray.train.report({} if data.final else {"loss": 1}, checkpoint=ray.train.Checkpoint.from_directory(folder))

    def train(config, data):
        configs = dict(scaling_config=data.scaling_config(), run_config=data.run_config())
        DataParallelTrainer(loop, train_loop_config={"data": data}, **configs).fit()
    """
    settings = {"trials": 1, "resources": "sf.Resources(workers_per_trial=1)", "retune": '"never"'}
    workspace.write_fleet(code, **settings)
    workspace.run()
    workspace.write_fleet(code, final_fit=True, **settings)
    workspace.set_sales({"emea": [1, 2]})

    [subset] = workspace.run().subsets

    assert (subset.work, workspace.saved("emea")) == ("refit", "2 rows after 2 rows after None")


def test_only_the_groups_that_a_killed_actor_has_left_are_removed(cluster):
    @ray.remote(num_cpus=0)
    class Controller:
        def reserve(self):
            (group := ray.util.placement_group([{"CPU": 1}])).wait(60)
            return group

    living, killed = Controller.remote(), Controller.remote()
    kept = [ray.get(living.reserve.remote()), ray.util.placement_group([{"CPU": 1}])]
    left = ray.get(killed.reserve.remote())
    ray.kill(killed)

    wait_until(lambda: remove_groups_of_killed_trials() or ray.util.placement_group_table(left)["state"] == "REMOVED")

    assert {each["placement_group_id"] for each in open_groups()} == {each.id.hex() for each in kept}
    for group in kept:
        remove_group(group)


@pytest.mark.parametrize(("shares_gpu", "backend"), [(True, "gloo"), (False, None)])
def test_train_s_workers_use_gloo_when_they_share_a_gpu(shares_gpu, backend):
    assert Data(None, TrainPlacement({}, shares_gpu, Path())).torch_config().backend == backend

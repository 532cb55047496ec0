"""One batch with no timeouts, whose subsets hang, or would, each in its own way."""

from unittest import mock

import pyarrow.parquet as pq
import pytest

from sweepfleet.orchestrator.lanes import watchdog
from tests.support.workspace import by_region

IDLE_SECONDS = 4
CODE = f"""
import multiprocessing, pickle
import numpy as np
import pyarrow as pa
from sklearn.ensemble import HistGradientBoostingRegressor

def fitted(level):
    rows = np.arange(200.0).reshape(-1, 1)
    return round(HistGradientBoostingRegressor(max_iter=2).fit(rows, np.full(200, level)).predict(rows)[0])

def compute():
    end = time.monotonic() + {2 * IDLE_SECONDS}
    while time.monotonic() < end:
        pass

def train(config, data):
    if data.subset["region"] == "trial_sleeps":
        time.sleep(3600)
    if data.subset["region"] == "task_computes":
        ray.get(ray.remote(compute).options(num_cpus=0).remote())
    report(1, saved=pickle.dumps([fitted, config["function"]]).hex())

def predict(model, data):
    if data.subset["region"] == "predict_sleeps":
        time.sleep(3600)
    function, _ = pickle.loads(bytes.fromhex((model.path / "saved").read_text()))
    with multiprocessing.Pool(1) as pool:
        return pa.table(dict(units=[*pool.map(function, [3]), function(4)]))
"""
HEALTHY = ["amer", "emea", "task_computes"]


@pytest.fixture(scope="module")
def workspace(make_workspace):
    workspace = make_workspace(*HEALTHY, "trial_sleeps", "predict_sleeps")
    space = '{"function": tune.choice([fitted])}'
    workspace.write_fleet(CODE, predict="predict", trials=1, space=space, resources="sf.Resources(cpu=2)")
    with mock.patch.object(watchdog, "IDLE_SECONDS", IDLE_SECONDS):
        workspace.subsets = by_region(workspace.run(predict_to=str(workspace.folder / "forecasts")))
    return workspace


def test_every_call_with_a_pool_and_openmp_ends_and_so_does_one_whose_ray_task_computes(workspace):
    rows = pq.read_table(workspace.folder / "forecasts").to_pylist()

    assert sorted((row["region"], row["units"]) for row in rows) == [(each, n) for each in HEALTHY for n in (3, 4)]


def test_an_idle_trial_fails_and_its_log_shows_where_it_waited(workspace):
    [trial] = workspace.trials("trial_sleeps")

    assert "the trial used no CPU or GPU and reported nothing for 4s" in trial.error.summary
    assert b"in train" in workspace.store.read_bytes(trial.error.log)


def test_an_idle_forecast_fails(workspace):
    assert "predict used no CPU or GPU" in workspace.subsets["predict_sleeps"].forecast.error.summary


@pytest.mark.slow
def test_a_ray_train_worker_keeps_its_trial_alive_only_while_it_computes(make_workspace):
    workspace = make_workspace()
    code = """
    import ray.train
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    HUNG = str(Path(__file__).with_name("hung"))

    def loop(config):
        if Path(HUNG).exists():
            return ray.train.report({"loss": 1}, checkpoint=ray.train.Checkpoint.from_directory(tempfile.mkdtemp()))
        Path(HUNG).touch()
        end = time.monotonic() + 20
        while time.monotonic() < end:
            pass
        note(config["data"], "computed")
        time.sleep(3600)

    def train(config, data):
        configs = dict(scaling_config=data.scaling_config(), run_config=data.run_config())
        DataParallelTrainer(loop, train_loop_config={"data": data}, **configs).fit()
    """
    # The second trial needs the whole node, which the first one's workers held.
    workspace.write_fleet(code, trials=2, resources="sf.Resources(cpu=16, workers_per_trial=1)")

    with mock.patch.object(watchdog, "IDLE_SECONDS", 15):
        workspace.run()

    assert len(workspace.journal.read(event="computed")) == 1
    assert "used no CPU or GPU" in workspace.trials("emea")[0].error.summary
    assert workspace.trials("emea")[1].score == 1

"""The examples that use no Ray Train, on the data that `sweepfleet init` writes."""

import shutil
from datetime import date, timedelta
from pathlib import Path

import pytest

from sweepfleet.orchestrator.fleet.project import load_project
from sweepfleet.starter import starter_files
from tests.support.forecasts import read_forecasts
from tests.support.workspace import by_region

EXAMPLES = Path(__file__).parents[2] / "examples"
EMEA = {"region": "emea"}
LOGICAL_GPU = """
import os
from pathlib import Path

import ray
import torch

# A host refuses a CUDA build of torch that finds no driver.
if not torch.cuda.is_available():
    torch.version.cuda = None


def note(folder):
    Path(folder, str(os.getpid())).write_text(str(ray.get_gpu_ids()[0]))
"""


@pytest.fixture
def workspace(make_workspace, monkeypatch):
    made = make_workspace()
    (made.folder / "data" / "sales.parquet").unlink()
    made.write("data/sales.csv", starter_files("test", None)["data/sales.csv"].decode())
    monkeypatch.chdir(made.folder)
    return made


def falls_with_the_price(rows):
    cheapest, *_, dearest = sorted(rows, key=lambda row: row["price"])
    return cheapest["units"] > dearest["units"]


def test_lightgbm_stops_early_and_its_final_fit_forecasts(workspace):
    import lightgbm

    shutil.copy(EXAMPLES / "lightgbm_forecasts.py", "fleet.py")
    workspace.run(subsets=[EMEA])
    with Path("data/sales.csv").open("a") as sales:
        sales.write("emea,2026-04-11,10.00,50\n")

    state = workspace.run(subsets=[EMEA], predict_to="forecasts")

    best = workspace.results(state.fleet).best(EMEA)
    booster = lightgbm.Booster(model_file=best.download("model") / "model.txt")
    assert booster.num_trees() == best.metrics["rounds"] < 1000
    assert booster.dump_model()["tree_info"][0]["tree_structure"]["internal_count"] == 101
    assert [(each.work, each.trials) for each in state.subsets] == [("refit", 1)]
    rows = read_forecasts("forecasts")
    assert [row["day"] for row in rows] == [date(2026, 4, 12) + timedelta(days) for days in range(7)]
    assert {row["model_id"] for row in rows} == {best.id}
    assert [row["units"] for row in rows] == [pytest.approx(50, abs=8)] * 7


@pytest.mark.slow
def test_lightning_s_trials_share_a_gpu_and_asha_stops_some(workspace):
    source = (EXAMPLES / "lightning_asha.py").read_text()
    # Each host takes seconds to import Lightning.
    source = source.replace("gpu=0.25, parallel_trials=4", "gpu=0.5, parallel_trials=2")
    (hosts := workspace.folder / "hosts").mkdir()
    workspace.write("logical_gpu.py", LOGICAL_GPU)
    source = source.replace("import torch\n", "import logical_gpu\nimport torch\n")
    workspace.write(
        "fleet.py", source.replace("    trainer.fit(", f"    logical_gpu.note('{hosts}')\n    trainer.fit(")
    )

    state = workspace.run(subsets=[EMEA], predict_to="forecasts")

    reports = {trial.reports for trial in workspace.trials("emea", state.fleet)}
    assert min(reports) < max(reports) == 16
    assert [(each.state, each.trials, each.failed_trials) for each in state.subsets] == [("done", 16, 0)]
    gpus = [file.read_text() for file in hosts.iterdir()]
    assert len(gpus) >= 2
    assert len(set(gpus)) == 1
    assert falls_with_the_price(read_forecasts("forecasts"))


def test_a_package_under_src_logs_to_mlflow_by_subset_and_batch(workspace):
    from mlflow import MlflowClient

    shutil.copytree(EXAMPLES / "shop" / "src", "src")
    address = f"sqlite:///{workspace.folder}/mlflow.db"
    client = MlflowClient(address)
    experiment = client.create_experiment("demand-curve", artifact_location=str(workspace.folder / "artifacts"))
    workspace.configure(cluster={"runtime_env": {"env_vars": {"MLFLOW_TRACKING_URI": address}}})

    fleet = load_project("shop.fleet:fleet").fleet
    state = workspace.run(fleet, subsets=[EMEA, {"region": "amer"}], predict_to="forecasts")

    assert state.warnings == ()
    for region in ("emea", "amer"):
        runs = client.search_runs([experiment], f"tags.region = '{region}' and tags.batch = '{state.id}'")
        assert len(runs) == 8
        assert min(run.data.metrics["mae"] for run in runs) == by_region(state)[region].score
        assert falls_with_the_price([row for row in read_forecasts("forecasts") if row["region"] == region])

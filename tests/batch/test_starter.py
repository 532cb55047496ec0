"""The project that `sweepfleet init` writes, after one night of one region."""

import re

import pyarrow.parquet as pq
import pytest

from sweepfleet.starter import starter_files
from tests.support.manual import ADDITION, ROOT, as_addition, code_blocks

EMEA = ["fleet.py", "--subset", "region=emea", "--json"]
FILES = {name: content.decode() for name, content in starter_files("demand", None).items()}
# One trial with a config that learns stands for the sweep.
FLEET = (
    FILES["fleet.py"]
    .replace("trials=10", 'trials=1, search="random"')
    .replace("loguniform(1e-3, 1.0)", "choice([0.3])")
    .replace("[8, 32, 128]", "[128]")
)


@pytest.fixture(scope="module")
def trained(make_workspace):
    workspace = make_workspace()
    (workspace.folder / "data" / "sales.parquet").unlink()
    for name in ("data/sales.csv", "data/upcoming.csv"):
        workspace.write(name, FILES[name])
    workspace.write("fleet.py", FLEET)
    state = workspace.run(subsets=[{"region": "emea"}], predict_to=str(workspace.folder / "forecasts"))
    assert not state.has_failures, state
    return workspace


def test_the_forecast_follows_the_demand_that_made_the_rows(trained):
    prices = [float(line.split(",")[2]) for line in FILES["data/upcoming.csv"].splitlines() if "emea" in line]

    rows = pq.read_table(trained.folder / "forecasts")

    assert rows["units"].to_pylist() == pytest.approx([50 * (10 / price) ** 1.2 for price in prices], rel=0.2)
    assert set(rows["model_id"].to_pylist()) == {trained.results().best({"region": "emea"}).id}


@pytest.mark.parametrize(
    ("old", "new", "work"),
    [
        ('"units": units.numpy()', '"units": units.clamp(0).numpy()', None),
        ("net.requires_grad_(False)", "net.eval().requires_grad_(False)", None),
        ("torch.nn.ReLU()", "torch.nn.Tanh()", "sweep"),
    ],
    ids=["predict", "its helper", "a helper that training shares"],
)
def test_only_an_edit_to_what_training_uses_trains_again(trained, command, monkeypatch, old, new, work):
    monkeypatch.chdir(trained.folder)
    assert old in FLEET
    trained.write("fleet.py", FLEET.replace(old, new))

    assert [each["work"] for each in command("plan", *EMEA).json["subsets"]] == [work]


def test_the_functions_of_the_forecasts_page_work_and_train_nothing(trained, command, monkeypatch):
    monkeypatch.chdir(trained.folder)
    blocks = [text for _, text in code_blocks((ROOT / "docs/forecasts.md").read_text()) if re.search(ADDITION, text)]
    trained.write("fleet.py", FLEET + "".join(map(as_addition, blocks)))
    forecast = {"rows": 7, "columns": ["day", "units"]}

    assert [each["reason"] for each in command("plan", *EMEA).json["subsets"]] == ["unchanged"]
    assert command("try", *EMEA, "--predict").json["forecast"] == forecast
    untrained = command("try", "fleet.py", "--subset", "region=apac", "--predict", "--json").json
    assert (untrained["model"], untrained["forecast"]) == (None, forecast)
    score = trained.results().best({"region": "emea"}).score
    assert command("try", *EMEA, "--evaluate").json["score"] == pytest.approx(score, rel=1e-4)

"""sweepfleet as users install it, run outside the checkout from a folder with a cache/ and a flows/ of its own."""

import json
import re
import shlex
import zipfile

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.support.installs import install, run
from tests.support.manual import ROOT


def packaged(names):
    return {name for name in names if name.startswith("sweepfleet/") and "__pycache__" not in name}


def test_the_wheel_holds_every_file_under_the_one_name(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    tracked = run("git", "ls-files", "cache", "cluster_configs", "flows", "orchestrator", cwd=ROOT).splitlines()

    assert {f"sweepfleet/{name}" for name in tracked} <= packaged(names)
    assert {name.partition("/")[0].partition("-")[0] for name in names} == {"sweepfleet"}


@pytest.mark.slow
def test_the_demo_runs_from_the_wheel_beats_the_baseline_and_predicts(wheel, tmp_path):
    command, _ = install(wheel, tmp_path)
    write = "import pathlib, sweepfleet.demo as demo; demo.write_project(pathlib.Path('sweepfleet-demo'))"
    run(command.with_name("python"), "-P", "-c", write, cwd=tmp_path / "work")
    # The demo keeps a project that is there, so one destination and half the trials can stand for the whole.
    fleet = tmp_path / "work" / "sweepfleet-demo" / "flights.py"
    fleet.write_text(
        fleet.read_text().replace('"destinations": 8', '"destinations": 1').replace("trials=12", "trials=6")
    )

    printed = run(command, "demo", cwd=tmp_path / "work")

    [(error, _)] = re.findall(r"^ORD +([\d.]+) +([\d.]+)", printed, re.MULTILINE)
    [scored] = re.findall(r"^dest=ORD +\d+ +\d+ +([\d.]+)", printed, re.MULTILINE)
    assert float(scored) == pytest.approx(float(error), abs=0.01)
    assert re.search(r"^flights has [\d.]+% less error than the baseline.\n\nTry next:", printed, re.MULTILINE)
    assert fleet.with_name("report.html").is_file()
    forecasts = pq.read_table(fleet.with_name("forecasts")).to_pydict()
    [model] = set(forecasts["model_id"])
    assert set(forecasts["dest"]) == {"ORD"}
    changes = np.subtract(forecasts["predicted_delay"], forecasts["dep_delay"])
    assert 0 < np.abs(changes).mean() < 30
    assert f"predicted delays of {len(changes)} flights" in printed
    assert re.search(rf"^ORD .* {model}$", printed, re.MULTILINE)

    # The steps that it suggests: a challenger, which `evaluate` must score as `train` did, and a rollback.
    fleet.write_text(fleet.read_text().replace("trials=6", "trials=1"))
    status, challenge, rollback = (shlex.split(line, comments=True)[1:] for line in printed.splitlines()[-3:])
    run(command, *challenge, cwd=fleet.parent)
    [ord_] = json.loads(run(command, *status, "--json", cwd=fleet.parent))["subsets"]
    verdict = ord_["promotion"]
    assert (verdict["evaluated"], verdict["rival"]) == (True, model)
    assert verdict["score"] == pytest.approx(ord_["score"], rel=1e-4)
    assert f"the model {model} now serves" in run(command, *rollback, cwd=fleet.parent)


def test_a_git_url_installs_the_same_files_as_the_wheel(repository, wheel, tmp_path):
    command, site = install(f"git+file://{repository}", tmp_path)

    installed = (file.relative_to(site).as_posix() for file in site.rglob("*") if file.is_file())
    assert packaged(installed) == packaged(zipfile.ZipFile(wheel).namelist())
    assert "Wrote fleet.py" in run(command, "init", cwd=tmp_path / "work")

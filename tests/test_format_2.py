"""A store with nights. amer was swept and then refitted, each time with a final fit, and polar was skipped."""

import shutil
from pathlib import Path

import pytest

import sweepfleet as sf
from sweepfleet.orchestrator.batch.spec import Request
from sweepfleet.orchestrator.fleet.project import load_project
from sweepfleet.orchestrator.launch import launched
from tests.support.workspace import finish, statuses


@pytest.fixture(autouse=True)
def format_2(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("fixtures") / "format-2", tmp_path / "project"))


def test_its_models_can_be_read():
    swept, refitted = sf.results("demand").history({"region": "amer"})

    assert [(each.download("model") / "model.txt").read_text() for each in (swept, refitted)] == [
        "5 units, final",
        "10 units, final",
    ]
    assert (refitted.work, refitted.metrics["bias"], refitted.config["layers"]) == ("refit", 3, (4, 2))


def test_the_same_code_rows_and_params_start_no_lane():
    with launched(load_project("fleet.py"), Request(params={"run_date": "2026-01-04"})) as batch:
        state = finish(batch)

    assert (statuses(state), state.lanes) == ({"amer": "unchanged", "polar": "skipped"}, ())

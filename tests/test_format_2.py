"""A store with nights. In "demand", amer was swept and then refitted, each with a final fit, and polar was skipped.

"served" has three models and their forecasts. The second is pinned, and the third was held back.
"""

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


def test_the_same_rows_and_tables_neither_train_nor_promote():
    with launched(load_project("served.py"), Request(params={"run_date": "2026-01-04"})) as batch:
        [amer] = finish(batch).subsets

    assert (amer.state, amer.model, amer.serving) == ("unchanged", "b9c23f024767", "84e670ded279")


def test_its_pin_holds_and_its_rollback_model_has_what_prepare_saved(command):
    assert "is pinned" in command("rollback", "served", "--subset", "region=amer", status=2).err
    sf.promote("served", subset={"region": "amer"}, pin=False)

    done = sf.rollback("served", subset={"region": "amer"})

    assert [each.params["run_date"] for each in done.forecasts] == ["2026-01-03", "2026-01-04"]
    tried = command("try", "served.py", "--evaluate", "--json").json
    assert (tried["model"], tried["score"]) == ("41bef708e2b2", 1)

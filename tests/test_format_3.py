"""A store with a journal. Each subset had a sweep and two refits in packs. emea was pinned after the first refit."""

import shutil
from pathlib import Path

import pytest

import sweepfleet as sf
from tests.support.no_cluster import no_cluster


@pytest.fixture(autouse=True)
def format_3(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("fixtures") / "format-3", tmp_path / "project"))


def test_its_models_can_be_read_after_gc(command):
    command("gc", "--older-than", "0s")

    history = sf.results("demand").history({"region": "emea"})

    assert [(each.id, each.serves, (each.download("model") / "model.txt").read_text()) for each in history] == [
        ("2f4373cff2cb", False, "1 days"),
        ("cad8a1e7f071", True, "2 days"),
        ("0d58b1b7f4cb", False, "3 days"),
    ]


def test_its_status_can_be_read_and_its_last_batch_rolled_back(command):
    status = command("status", "demand", "--json").json

    assert (status["counts"], status["warnings"]) == ({"done": 2}, [])
    assert status["serving"] == {"latest": 1, "held_back": 1, "none": 0, "pinned": 1}
    [change] = sf.rollback("demand", batch=status["batches"][0]["batch"]).subsets
    assert (change.before, change.serving) == ("dbf17f5ffec0", "1faecf97aded")


def test_the_same_code_and_rows_are_still_unchanged(command):
    with no_cluster():
        result = command("run", "fleet.py", "--param", "run_date=2026-01-04", "--json").json

    assert [each["status"] for each in result["subsets"]] == ["unchanged"] * 2

"""What the readers show of refits, skips, failed trials and a winner's other facts."""

import re
from datetime import timedelta

import pytest

import sweepfleet as sf
from sweepfleet.orchestrator.fleet.configs import encode
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.results.report.sweeps import read_sweeps
from sweepfleet.orchestrator.results.status import StatusReader
from tests.support.history import publish
from tests.support.played_nights import PlayedNights


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """Twelve subsets over four nights, each swept on the first and once more."""
    nights = PlayedNights(tmp_path_factory.mktemp("nights"), 4, subsets=12, retune="3d")
    for _ in range(4):
        nights.play()
    return nights


@pytest.fixture
def nights(played, monkeypatch):
    monkeypatch.chdir(played.folder)
    return played


def test_status_gives_each_subset_s_nights_and_when_its_next_sweep_is_due(nights, command):
    subsets = command("status", "demand", "--json").json["subsets"]
    text = command("status", "demand").out

    for each in subsets:
        swept = [night["run_date"] for night in each["nights"] if night["work"] == "sweep"]
        assert (len(each["nights"]), len(swept), each["nights"][-1]["score"]) == (4, 2, each["score"])
        assert each["next_sweep"] == str(nights.run_date.fromisoformat(swept[-1]) + timedelta(3))
    assert len(re.findall(r"store=\d+ +•[▁-█•]{5} ", text)) == 10
    assert "These 10 of 12 subsets fared worst" in text
    assert f"due on {nights.run_date + timedelta(1)}" in text


def test_a_winner_has_its_metrics_params_rows_and_work_everywhere(nights, command):
    results = sf.results("demand")
    winner, row = results.best({"store": 0}), results.table().to_pylist()[0]
    listed = command("best", "demand", "--json").json["subsets"][0]
    day, work = str(nights.run_date), "sweep" if winner.trials == 3 else "refit"
    expected = {"metrics": {"loss": winner.score, "bias": 0.25}, "params": {"run_date": day}, "rows": 104, "work": work}

    assert {name: getattr(winner, name) for name in expected} == {name: listed[name] for name in expected} == expected
    assert (row["metrics.bias"], row["params.run_date"], row["rows"], row["work"]) == (0.25, day, 104, work)
    assert set(results.trials()["metrics.bias"].to_pylist()) == {0.25}
    assert "bias=0.25" in command("best", "demand").out


def test_a_refit_has_the_gain_of_the_sweep_behind_it(nights):
    sweeps = list(read_sweeps(nights.records, StatusReader(nights.records).read().subsets, []))

    assert {each.winner.work for each, _, _ in sweeps} == {"sweep", "refit"}
    for each, table, _ in sweeps:
        assert (len(table.trials), each.gain_over_first, each.gain_over_median) == pytest.approx((3, 2 / 3, 1 / 2))
        assert (table.best, each.point) == (2, {"x": 0.5})


def test_a_key_keeps_its_column_when_a_winner_s_fact_has_the_same_name(history):
    history.batch().done({"work": "sales"}).end()

    [row] = sf.results("demand").table().to_pylist()

    assert (row["work"], row["winner.work"]) == ("sales", "sweep")


def test_a_winner_s_config_is_what_train_was_given_and_json_stays_plain(history, command):
    exact, plain, amer = {"weights": {0: (1, 2)}}, {"weights": {"0": [1, 2]}}, Subset({"region": "amer"})
    history.batch().done(amer, [1.0], configs=[plain]).end()
    changes = {"exact_config": encode(exact, str), "trials": 2}
    winner = history.records.latest(amer.id).winner.model_copy(update=changes)
    publish(history.records, amer, "done", "later", winner=winner)

    assert sf.results("demand").best({"region": "amer"}).config == exact
    assert command("best", "demand", "--json").json["subsets"][0]["config"] == plain


def test_failed_trials_and_warnings_are_in_status_and_the_report(history, command, tmp_path):
    batch = history.batch().done("amer", [None, 1.0, None, 2.0]).done("apac", [None, 1.0]).done("emea")
    batch.end(warnings=("The query has no <key>.",))

    document, text = command("status", "demand", "--json").json, command("status", "demand").out
    command("report", "demand")

    assert [each["failed_trials"] for each in document["subsets"]] == [2, 1, 0]
    assert document["subsets"][0]["trial_error"] == "RuntimeError: the loss is <nan>"
    assert document["warnings"] == ["The query has no <key>."]
    assert "3 trials failed: RuntimeError: the loss is <nan>\n  in region=amer; region=apac" in text
    page = (tmp_path / "report.html").read_text()
    assert "3 trials failed in 2 subsets" in page
    assert "The query has no &lt;key&gt;." in page


def test_a_skipped_subset_has_its_reason_everywhere(history, command):
    history.batch(ago=900).done("amer").end()
    history.batch(ago=500).skipped("amer", "too few rows").skipped("apac", "too few rows").end()

    for reader in ("status", "best"):
        subsets = command(reader, "demand", "--json").json["subsets"]
        assert [(each["status"], each["reason"], each["stale"]) for each in subsets] == [
            ("skipped", "too few rows", True),
            ("skipped", "too few rows", False),
        ]
        assert "too few rows" in command(reader, "demand").out
    with pytest.raises(sf.SweepfleetError, match="it was skipped: too few rows"):
        sf.results("demand").best({"region": "apac"})


def test_a_subset_is_listed_until_a_full_batch_leaves_it_out(history, command):
    history.batch().done("amer").done("emea").end()
    assert sf.results("demand").table()["listed"].to_pylist() == [True, True]
    history.records.update_summary(listed=[Subset({"region": "emea"}).id])

    for reader in ("status", "best"):
        assert [each["listed"] for each in command(reader, "demand", "--json").json["subsets"]] == [False, True]
        assert "unlisted" in command(reader, "demand").out
    assert not sf.results("demand").best({"region": "amer"}).listed


def test_a_running_refit_wants_one_trial(history, command):
    history.batch().lists("amer", "running", work="refit").running("emea", trials=2).save()

    assert "region=amer (0 of 1 trial); region=emea (2 of 12 trials)" in command("status", "demand").out

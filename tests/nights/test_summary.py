"""What `run` and `status` say of last night, whatever has come before it or after it."""

from pathlib import Path

import pytest

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.orchestrator.batch import batch
from sweepfleet.orchestrator.results import status as status_module
from tests.nights.grocer import Grocer, day, doubled, times

GOOD_NIGHT = {"subsets": 6, "trained": 6, "refits": 6, "trials": 6, "promoted": 6, "written": 6, "rows": 6, "pulled": 6}


@pytest.fixture
def grocer(trials, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Grocer(command)


def counts(document):
    return {name: count for name, count in document["night"]["counts"].items() if count}


def lines_of(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def shown(project, fleet="grocer"):
    return lines_of(project.command("status", fleet).out)


def test_status_has_last_night_s_figures_after_a_subset_was_dropped_and_the_target_changed(grocer):
    grocer.night(0)
    assert grocer.night(1, doubled, "--accept")["warnings"]
    grocer.categories = list("abcdeg")
    grocer.load(2, doubled)
    ran = grocer.ask("run", 2, "--predict-to", "elsewhere")

    assert ran["night"] == grocer.status()["night"]
    assert counts(ran) == GOOD_NIGHT | {"refits": 5, "sweeps": 1, "came": 1, "went": 1}
    assert (ran["night"]["came"], ran["night"]["went"]) == ([{"category": "g"}], [{"category": "f"}])
    lines = shown(grocer)
    assert lines[:5] == [
        "grocer: the night of 2026-03-03 went well.",
        "Training 6 trained (1 sweep, 5 refits; 6 trials), 0 suspect, 0 failed",
        "Models 6 promoted, 0 held back",
        f"Forecasts 6 written, 0 suspect, 0 failed; 6 rows to {Path('elsewhere').absolute()}",
        "Subsets 6; 1 came (category=g), 1 went (category=f)",
    ]
    assert "grocer has 6 subsets: 6 done; and 1 unlisted" in lines
    assert f"Forecasts to {Path('forecasts').absolute()}, up to 2026-03-02: 6 done; 6 rows" in lines
    [warning] = (line for line in lines if "--accept has overruled" in line)
    assert " for 2026-03-02: " in warning


def test_what_comes_after_the_night_takes_nothing_from_it(grocer, monkeypatch):
    monkeypatch.setattr(status_module, "RECENT_BATCHES", 2)
    grocer.night(0)
    assert counts(grocer.night(1)) == GOOD_NIGHT
    assert counts(grocer.run(1))["unchanged"] == 6
    grocer.predict(1)
    grocer.ask("run", 2, "--no-promote")
    grocer.ask("run", 1, "--subset", "category=mistyped", status=1)
    grocer.ask("run", 2, "--subset", "category=a")
    grocer.run(-1)
    grocer.predict(-1, status=1)

    found = grocer.status()
    assert (found["night"]["run_date"], found["night"]["verdict"], counts(found)) == (str(day(1)), "ok", GOOD_NIGHT)
    assert len(found["night"]["batches"]) == 3
    assert shown(grocer)[-1].startswith("category=a (2026-02-28); ")


def test_retry_of_the_subset_that_failed_mends_the_night(grocer):
    grocer.night(0)
    grocer.edit(forecast="1 / 0")
    assert counts(grocer.night(1, status=1)) == GOOD_NIGHT | {"failed": 1, "written": 5, "rows": 5}
    assert shown(grocer)[0] == "grocer: the night of 2026-03-02 went wrong: 1 subset failed."
    grocer.edit(forecast="[level]")
    grocer.predict(1, "--subset", "category=a")
    assert (grocer.status()["night"]["verdict"], counts(grocer.status())) == ("ok", GOOD_NIGHT)


def test_night_that_only_predicts_dates_the_last_training_and_its_objection(grocer):
    grocer.night(0)
    assert counts(grocer.night(1, times(100), status=1))["suspect"] == 6
    headline, objection, training = shown(grocer)[:3]
    assert headline == 'grocer: the night of 2026-03-02 went wrong: the check "rows" objects.'
    assert (objection[:17], training) == ('The check "rows" ', "Training 0 trained, 6 suspect, 0 failed")

    grocer.load(2)
    grocer.predict(2)
    lines = shown(grocer)
    assert lines[:2] == [
        "grocer: the night of 2026-03-03 went well.",
        "Training 0 trained: only forecasts were asked for",
    ]
    assert lines[lines.index("The last night that trained:") + 1 :][:2] == [headline, objection]


def test_night_whose_cluster_could_not_be_reached_is_not_taken_for_the_one_before(grocer, monkeypatch):
    def refuse(_):
        raise SweepfleetError("The cluster cannot be joined.")

    grocer.night(0)
    with monkeypatch.context() as patch:
        patch.setattr(batch, "lane_config", lambda spec, *_, **__: refuse(spec))
        grocer.night(1, status=2)
    headline, problem = shown(grocer)[:2]
    assert headline == "grocer: the night of 2026-03-02 went wrong: its batch stopped."
    assert problem.endswith("The cluster cannot be joined.")
    grocer.run(1)
    assert grocer.status()["night"]["verdict"] == "ok"


def test_run_counts_queries_and_not_subsets_and_gives_a_skip_s_reason_under_why(grocer):
    grocer.categories = [f"c{number}" for number in range(20)]
    grocer.load(0, times(-1, lambda row: row["category"] == "c0"))
    arguments = ("run", "fleet.py", "--param", f"run_date={day(0)}")
    out = grocer.command(*arguments).out
    assert any(line.endswith("; 1 query pulled the rows of 20 subsets") for line in lines_of(out))
    heading, _, skipped, *_ = out.splitlines()
    assert skipped.index("it has negative units") == heading.index("why")
    assert "no rows were pulled" in grocer.command(*arguments).out


def test_new_model_is_called_better_or_worse_with_both_scores_on_the_same_rows(make_shop):
    # A model's error is the gap between its last day's units and the first day's.
    shop = make_shop("amer", "apac", "emea", promote="guarded")
    shop.sell(100, 1)
    shop.sell(200, 2)
    shop.run(3)
    for region, units in {"amer": 193, "apac": 204, "emea": 250}.items():
        shop.sell(units, 3, regions=[region])
    ending = lines_of(shop.command("run", "fleet.py", "--param", "run_date=2026-01-04").out)

    assert [(each["held_back"] or each["promotion"])["why"] for each in shop.status()["subsets"]] == [
        "it is 7% better on the same rows (93 against 100)",
        "it is 4% worse on the same rows (104 against 100), which is within the tolerance of 10%",
        "it is 50% worse on the same rows (150 against 100), which is over the tolerance of 10%",
    ]
    for lines in (ending, shown(shop, "demand")):
        assert "Models 2 promoted, 1 held back; on the same rows, 1 beat the last model and 2 lost to it" in lines
        assert any(line.startswith("region=amer") and "7% better: 93 against 100" in line for line in lines)


def test_night_s_cost_is_that_of_its_batches_in_all_and_by_subset(grocer):
    grocer.load(0)
    batches = grocer.ask("run", 0), grocer.predict(0)
    found = grocer.status()

    assert found["cost"] == pytest.approx(sum(each["cost"] for each in batches))
    assert [each["cost"] for each in found["batches"]] == [each["cost"] for each in reversed(batches)]
    by_subset = [one["cost"] + other["cost"] for one, other in zip(*(each["subsets"] for each in batches), strict=True)]
    assert [each["cost"] for each in found["subsets"]] == pytest.approx(by_subset)
    assert min(by_subset) > 0
    assert sum(by_subset) + found["overhead_cost"] == pytest.approx(found["cost"])
    [line] = (line for line in shown(grocer) if line.startswith("Cost "))
    assert " node-hours, " in line
    assert f"category={'abcdef'[by_subset.index(max(by_subset))]} cost most" in line

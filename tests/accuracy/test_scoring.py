"""The ledger follows the actuals and the target from night to night, and refuses what cannot be scored."""

import shutil
from datetime import datetime, time
from pathlib import Path
from unittest import mock

import pytest

import sweepfleet as sf
from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.batch import batch
from tests.accuracy.planner import day


def errors(planner, **how):
    total = planner.accuracy(**how)["total"]
    return total["rows"], total["unscored"], total["mae"]


def test_late_revised_and_withdrawn_actuals_are_scored_again(planner):
    planner.plan(("emea", 1, {1: 10, 2: 10, 3: 10}))
    planner.sell(emea={0: 1})
    planner.run(1)
    assert errors(planner) == (0, 3, None)

    steps = [({1: 8, 3: 8}, (2, 1, 2)), ({1: 8, 2: 5, 3: 8}, (3, 0, 3)), ({1: 11, 2: 5, 3: 10}, (3, 0, 2))]
    for sold, expected in [*steps, ({1: 11, 3: None}, (1, 2, 1))]:
        planner.sell(emea=sold)
        assert errors(planner, fleet="demand.py") == errors(planner) == expected


def test_history_outlives_a_window_of_actuals_a_subset_the_target_the_source_and_gc(planner, command):
    planner.plan(("emea", 1, {1: 11}), ("apac", 1, {1: 12}), ("emea", 40, {43: 13}), ("new", 40, {40: 14}))
    planner.sell(emea={1: 10}, apac={1: 10})
    planner.run(1)
    shutil.rmtree("forecasts")
    planner.sell(emea={39: 0, 43: 10}, new={40: 10})
    planner.run(40)
    shutil.rmtree("data")
    command("gc", "--older-than", "0s")

    assert planner.groups("subset", "rows", "mae", "baseline_mae") == {
        "apac": (1, 2, None),
        "emea": (2, 2, 0),
        "new": (1, 4, None),
    }


def test_forecasts_from_before_the_fleet_had_actuals_count_and_nothing_trains(anywhere, trials):
    anywhere.define(actuals=False)
    anywhere.plan(("emea", 1, {1: 11}), ("emea", 2, {2: 13}))
    anywhere.sell(emea={1: 10, 2: 10})
    assert [anywhere.run(night)["accuracy"] for night in (1, 2)] == [None, None]
    assert "has no `actuals`" in anywhere.accuracy(fleet="demand.py", status=2)["error"]
    assert "has not been scored" in anywhere.accuracy(status=2)["error"]

    anywhere.define()

    assert errors(anywhere, fleet="demand.py") == (2, 0, 2)
    assert anywhere.run(2)["subsets"][0]["status"] == "unchanged"


def test_only_the_fleet_s_own_issued_rows_count(anywhere, command):
    anywhere.define("other", "others")
    anywhere.sell(emea={1: 10, 2: 10}, apac={1: 10}, amer={1: 10})
    anywhere.plan(("apac", 1, {1: 99}), table="others")
    command("run", "other.py", "--predict-to", anywhere.target, "--param", f"run_date={day(1)}")
    anywhere.plan(("amer", 1, {1: 99}))
    assert anywhere.run(1, "--no-promote")["accuracy"] is None
    anywhere.plan(("emea", 1, {1: 11}), ("emea", 2, {2: 11}))
    anywhere.run(1)
    anywhere.run(2)
    anywhere.plan(("emea", 1, {1: 10}))

    assert anywhere.run(1)["subsets"][0]["forecast"]["status"] == "kept"
    assert anywhere.groups("subset", "rows", "mae") == {"emea": (2, 1)}
    anywhere.run(1, "--accept")
    assert anywhere.groups("subset", "rows", "mae") == {"emea": (2, 0.5)}


def test_a_what_if_run_does_not_replace_the_forecast_with_the_fleet_s_own_params(planner):
    planner.define(params={"discount": 0})
    planner.sell(emea={1: 10})
    for units, flags in ((11, ()), (99, ("--param", "discount=5"))):
        planner.plan(("emea", 1, {1: units}))
        assert planner.run(1, *flags)["accuracy"]["mae"] == 1


def test_each_value_of_a_param_in_the_actuals_query_has_its_own_actuals(planner):
    planner.define(
        params={"scale": 1}, query="select region, day, units * :scale as units from sales where day < :run_date"
    )
    planner.sell(emea={1: 10})
    planner.plan(("emea", 1, {1: 10}), ("emea", 2, {2: 10}))
    for night in (1, 2):
        planner.run(night)
        planner.run(night, "--param", "scale=3")
    planner.run(1)

    found = [(each["subset"]["scale"], each["mae"]) for each in planner.accuracy()["groups"]]
    assert found == [(1, 0), (3, 20)]


class Killed(BaseException):
    pass


def test_a_kill_at_any_write_is_made_good_by_the_next_scoring(planner, command):
    planner.sell(emea={1: 10})
    planner.plan(("emea", 1, {1: 11}))
    planner.run(1)
    planner.plan(("emea", 1, {1: 15}))
    with mock.patch.object(batch, "score", side_effect=sf.SweepfleetError("killed")):
        planner.run(1, status=2)
    planner.sell(emea={1: 12})
    shutil.copytree(".sweepfleet", "before")

    for writes in range(100):
        left, replace = [None] * writes, Store.replace

        def dying(store, path, *more, left=left, replace=replace, **named):
            if "/accuracy/" in path and path.startswith("fleets") and not (left and [left.pop()]):
                raise Killed
            replace(store, path, *more, **named)

        shutil.rmtree(".sweepfleet")
        shutil.copytree("before", ".sweepfleet")
        try:
            with mock.patch.object(Store, "replace", dying):
                planner.accuracy(fleet="demand.py")
            break
        except Killed:
            assert errors(planner, fleet="demand.py") == (1, 0, 3)
    assert 3 < writes < 10


SOLD = {"region": "emea", "day": day(1), "units": 10}


@pytest.mark.parametrize(
    ("sales", "changes", "said"),
    [
        ([SOLD], {"value": "unit"}, 'no column "unit" in the actuals query, only region, day, units. Did you mean'),
        ([SOLD], {"forecast": "yhat"}, 'no column "yhat" in the forecasts in'),
        ([SOLD], {"quantiles": {"p10": 0.1}}, 'no column "p10" in the forecasts in'),
        ([SOLD], {"query": "select day, units from sales"}, 'no column "region" in the actuals query'),
        ([SOLD], {"query": "select * from sale"}, "The actuals query fails"),
        ([SOLD], {"query": "select * from sales where region = :region"}, "must give every subset"),
        ([SOLD, SOLD], {}, "gives 2 rows for region='emea', day='2026-01-01'"),
        ([SOLD], {"on": "region"}, "have 2 rows for region='emea'"),
        ([SOLD | {"units": "many"}], {}, "such as many. It must hold numbers"),
        (
            [SOLD | {"region": "EMEA"}],
            {},
            "A forecast has region='emea', day='2026-01-02', and an actual has region='EMEA'",
        ),
        ([SOLD | {"day": datetime.combine(day(n), time(12))} for n in (0, 1, 2)], {}, "day='2026-01-02T12:00:00'"),
    ],
)
def test_what_cannot_be_scored_is_named_and_costs_no_forecast_and_no_history(planner, command, sales, changes, said):
    planner.plan(("emea", 1, {1: 11, 2: 11}))
    planner.table("sales", [SOLD])
    planner.run(1)
    planner.define(**changes)
    planner.table("sales", sales)

    night = planner.run(1)

    assert night["subsets"][0]["forecast"]["status"] == "done"
    assert said in night["accuracy"]["error"]
    assert said in night["warnings"][-1]
    assert said in command("status", "demand").out
    assert said in planner.accuracy(fleet="demand.py", status=2)["error"]
    shutil.rmtree("forecasts")
    planner.define()
    planner.table("sales", [SOLD])
    assert errors(planner, fleet="demand.py") == (1, 1, 1)


def test_duplicates_on_one_date_do_not_stop_the_others_from_being_scored(planner):
    planner.sell(emea={1: 10, 2: 10})
    planner.plan(("emea", 1, {1: 11}), ("emea", 1, {1: 11}), ("emea", 2, {2: 12}))
    planner.run(1)

    found = planner.run(2)["accuracy"]

    assert (found["mae"], "forecasts of 2026-01-01" in found["error"]) == (2, True)
    planner.plan(("emea", 1, {1: 11}))
    assert planner.run(1, "--accept")["accuracy"] == found | {"rows": 2, "mae": 1.5, "error": None}


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("x")])
def test_damaged_sums_are_an_error_and_never_a_smaller_total(planner, damage):
    planner.sell(emea={1: 10})
    planner.plan(("emea", 1, {1: 11}))
    planner.run(1)
    damage(next(Path(".sweepfleet").glob("fleets/demand/accuracy/*/sums/*")))

    assert "from a backup" in planner.accuracy(status=2)["error"]


@pytest.mark.parametrize(
    "changes",
    [
        {"on": []},
        {"value": "day"},
        {"season": 7},
        {"season": "0d"},
        {"quantiles": {"p10": 10}},
        {"quantiles": {"mae": 0.5}},
    ],
)
def test_bad_arguments_are_refused_at_once(changes):
    with pytest.raises(sf.SweepfleetError, match=f"In sf.Actuals, {next(iter(changes))} is"):
        sf.Actuals("select 1", **{"on": "day", "value": "units"} | changes)

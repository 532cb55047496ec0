"""The figures are right, wherever the rows come from and however they are typed."""

import csv
from datetime import UTC, datetime, time
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from utilsforecast import losses

import sweepfleet as sf
from tests.accuracy.planner import day

approx = pytest.approx


def test_figures_by_hand_with_any_source_and_target(anywhere):
    anywhere.sell(emea={1: 10, 2: 0, 8: 14, 9: -2}, apac={1: 5, 8: 5})
    anywhere.plan(("emea", 8, {7: 999, 8: 15, 9: 0, 10: 7}), ("apac", 8, {8: 2}))

    standing = anywhere.run(8)["accuracy"]

    total = {"rows": 3, "unscored": 1, "mae": 2, "rmse": (14 / 3) ** 0.5, "wape": 6 / 21, "bias": 0}
    assert anywhere.accuracy()["total"] == approx(total | {"baseline_mae": 2, "skill": 0})
    assert anywhere.groups("subset", "mae", "skill") == {"apac": (3, None), "emea": (1.5, 0.5)}
    assert anywhere.groups("horizon", "rows", "unscored") == {0: (2, 0), 1: (1, 0), 2: (0, 1)}
    assert [list(each["subset"].values()) for each in standing["losing"]] == [["apac"]]
    assert sf.results("demand").accuracy().to_json() == anywhere.accuracy()


def test_figures_agree_with_utilsforecast(planner):
    random, regions, nights = np.random.default_rng(0), ["a", "b", "c"], [15, 16, 17]
    sales = pd.DataFrame([(region, day(n)) for region in regions for n in range(1, 30)], columns=["region", "day"])
    sales["units"] = random.integers(-2, 6, len(sales))
    rows = [(region, day(night), day(night + ahead)) for region in regions for night in nights for ahead in range(10)]
    plans = pd.DataFrame(rows, columns=["region", "issued", "day"])
    plans["guess"], plans["p90"] = random.normal(2, 2, len(plans)), random.integers(2, 6, len(plans))
    planner.table("sales", pa.table(sales))
    planner.table("plans", pa.table(plans))
    planner.define(forecast="guess", quantiles={"p90": 0.9})
    for night in nights:
        planner.run(night)

    both = plans.merge(sales).rename(columns={"region": "unique_id", "units": "y"})
    known = sales.set_index(["region", "day"])["units"]
    weeks = [pd.Timedelta(weeks=(row.day - row.issued).days // 7 + 1) for row in both.itertuples()]
    both["naive"] = [known[row.unique_id, row.day - back] for row, back in zip(both.itertuples(), weeks, strict=True)]
    theirs = {name: getattr(losses, name)(both, ["guess"])["guess"] for name in ("mae", "rmse", "bias")}
    theirs["wape"] = losses.nd(both, ["guess"])["guess"]
    theirs["baseline_mae"] = losses.mae(both, ["naive"])["naive"]
    theirs["skill"] = 1 - losses.rmae(both, ["guess"], "naive")["guess"]
    theirs["p90"] = losses.calibration(both, {"guess": "p90"})["guess"]
    ours = sf.results("demand").accuracy().table()
    assert ours["region"].to_pylist() == regions
    for name, values in theirs.items():
        assert ours[name].to_pylist() == approx(list(values)), name


def test_the_baseline_goes_back_whole_seasons_to_before_the_run_date(planner):
    planner.sell(emea={1: 1, 8: None, 15: 100, 22: 50, 23: 7})
    planner.plan(("emea", 15, {15: 100, 22: 50, 23: 9}))
    planner.run(15)

    found = planner.groups("horizon", "mae", "baseline_mae", "skill")

    assert found == {0: (0, 99, 1), 7: (0, 49, 1), 8: (2, None, None)}
    assert planner.accuracy()["total"]["skill"] == 1


BERLIN = ZoneInfo("Europe/Berlin")
SPELLINGS = {
    "date": lambda each: each,
    "text": str,
    "timestamp": lambda each: datetime.combine(each, time()),
    "zoned": lambda each: datetime.combine(each, time(), UTC),
    "same instant": lambda each: datetime.combine(each, time(), UTC).astimezone(BERLIN),
}


@pytest.mark.parametrize(
    ("actual", "forecast"),
    [
        ("date", "timestamp"),
        ("timestamp", "date"),
        ("text", "date"),
        ("date", "text"),
        ("date", "zoned"),
        ("zoned", "date"),
        ("zoned", "same instant"),
    ],
)
def test_timestamps_meet_dates_and_numbers_meet_whatever_their_type(planner, actual, forecast):
    sold = {"REGION": Decimal("7.00"), "Units": Decimal("2.5")}
    planner.table("sales", [sold | {"DAY": SPELLINGS[actual](day(n))} for n in (1, 8)])
    planner.table("plans", [{"region": 7, "issued": day(8), "day": SPELLINGS[forecast](day(8)), "units": 3}])
    planner.run(8)

    assert planner.groups("subset", "rows", "mae", "baseline_mae") == {7: (1, 0.5, 0)}
    assert list(planner.groups("horizon")) == [0]


def test_rows_with_no_time_have_neither_horizon_nor_baseline(planner):
    planner.define(on="ticket")
    planner.table("plans", [{"region": "emea", "issued": day(1), "ticket": n, "units": 1.0} for n in (1, 2, None)])
    planner.table("sales", [{"region": "emea", "ticket": 0, "units": 5}])
    assert planner.run(1)["accuracy"]["error"] is None

    planner.table("sales", [{"region": "emea", "ticket": n, "units": 4} for n in (1, None)])
    total = planner.accuracy(fleet="demand.py")["total"]

    assert [total[name] for name in ("rows", "unscored", "mae", "baseline_mae", "skill")] == [2, 1, 3, None, None]
    assert "has no horizons" in planner.accuracy("--by", "horizon", status=2)["error"]


def test_last_counts_back_from_the_newest_scored_run_date_and_status_from_28_days(planner, command):
    planner.sell(emea=dict.fromkeys(range(-10, 41), 10), apac={n: n for n in range(-10, 41)})
    nights = {1: 50, 39: 1, 40: 2, 45: 3}
    planner.plan(
        *(
            (region, n, {n: 10 + error if region == "emea" else n})
            for n, error in nights.items()
            for region in ("emea", "apac")
        )
    )
    for night in nights:
        planner.run(night)

    assert planner.accuracy("--last", "2d")["total"] == approx(
        {
            "rows": 4,
            "unscored": 2,
            "mae": 0.75,
            "rmse": 1.25**0.5,
            "wape": 3 / 99,
            "bias": 0.75,
            "baseline_mae": 3.5,
            "skill": 11 / 14,
        }
    )
    assert list(planner.groups("run_date")) == [str(day(n)) for n in nights]
    assert len(planner.groups("model")) == 8
    for printed in (command("status", "demand").out, command("run", "demand.py", "--param", f"run_date={day(45)}").out):
        assert "78.6% less error than the baseline" in printed
        assert "issued in the 28 days to 2026-02-09" in printed
        assert "1 subset lost to the baseline: region=emea" in printed
    assert command("status", "demand", "--json").json["accuracy"]["losing"] == [
        {"subset": {"region": "emea"}, "skill": None}
    ]


def test_out_writes_the_groups_and_keys_stay_text(planner, command):
    planner.sell(**{"=1+1'[red]": {1: 4}})
    planner.plan(("=1+1'[red]", 1, {1: 5}))
    planner.run(1)

    assert "region==1+1'[red]" in command("accuracy", "demand", "--out", "a.csv").out

    with Path("a.csv").open(encoding="utf-8-sig") as file:
        assert [(row["region"], row["mae"]) for row in csv.DictReader(file)] == [("'=1+1'[red]", "1.0")]


def test_a_pooled_rival_is_compared_on_the_rows_that_both_forecast(anywhere, command):
    anywhere.define("pooled", "pooled_plans", pooled=True, on=["region", "day"])
    anywhere.sell(emea=dict.fromkeys(range(1, 5), 10), apac=dict.fromkeys(range(1, 5), 20))
    anywhere.plan(("emea", 1, {1: 11}), ("apac", 1, {1: 99}), ("emea", 2, {2: 13, 9: 1}), ("emea", 3, {3: 99}))
    anywhere.plan(("emea", 1, {1: 14, 2: 99}), ("emea", 2, {2: 6, 9: 1}), table="pooled_plans")
    for night in (1, 2, 3):
        anywhere.run(night)
    assert [anywhere.run(night, name="pooled")["subsets"][0]["subset"] for night in (1, 2)] == [{}, {}]

    [found] = anywhere.accuracy("--against", "pooled")["against"]

    counts = {"fleet": "pooled", "rows": 2, "run_dates": 2}
    assert found == counts | {"mae": 4, "own_mae": 2, "skill": 0.5, "low": 0.25, "high": 0.75}
    assert sf.results("pooled").accuracy(against="demand").against[0]["skill"] == -1
    assert "takes more than 2 run dates" in command("accuracy", "demand", "--against", "pooled").out


def test_a_pooled_fleet_works_with_every_command(planner, command):
    planner.define(pooled=True, on=["region", "day"])
    planner.sell(emea={1: 1})
    planner.plan(("emea", 1, {1: 2}), ("emea", 2, {2: 2}))
    first, second = (planner.run(night)["subsets"][0]["model"] for night in (1, 2))

    assert sf.results("demand").best({}).id == second
    assert command("rollback", "demand", "--subset", "all", "--json").json["subsets"][0]["serving"] == first
    night = "--param", f"run_date={day(2)}"
    command("predict", "demand.py", "--to", "forecasts", "--subset", "all", *night)
    assert "one pooled model" in command("run", "demand.py", "--subset", "region=emea", status=2).err
    assert (
        "all"
        in command("best", "demand", "--download", "models", "--out", "best.csv").out + command("best", "demand").out
    )
    assert [path.name for path in Path("models").glob("*/*")] == ["model"]
    for arguments in (
        ("plan", "demand.py"),
        ("try", "demand.py", "--predict", *night),
        ("status", "demand"),
        ("report", "demand"),
        ("gc",),
    ):
        command(*arguments)
    assert set(planner.groups("model")) == {first}

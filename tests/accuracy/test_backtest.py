"""Backtests through the command, with no cluster but for the last."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sweepfleet as sf
from sweepfleet.orchestrator import backtest
from tests.accuracy.planner import day
from tests.support.forecasts import read_forecasts
from tests.support.waiting import wait_until

# A model forecasts the last units that it saw. Each trial is logged, with its process.
FLEET = """
import json, os, tempfile
from pathlib import Path

import pyarrow as pa
from ray import tune
import sweepfleet as sf

def train(config, data):
    last = data.table().to_pylist()[-1]
    with open({log!r}, "a") as log:
        print(json.dumps([str(last["day"]), config["x"], os.getpid()]), file=log)
    if last["units"] < 0:
        raise ValueError("negative units")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model").write_text(str(last["units"]))
        tune.report(dict(loss=abs(config["x"] - last["units"])), checkpoint=tune.Checkpoint.from_directory(folder))

def predict(model, data):
    return pa.table(dict(day=[data.params["run_date"]], units=[float((model.path / "model").read_text()) + {bias}]))

fleet = sf.Fleet(
    {name!r},
    query="select day, units from sales where region = :region and {cut} order by day",
    subsets=[dict(region="emea")],
    train=train,
    predict=predict,
    space=dict(x=tune.uniform(0, 1000)),
    metric="loss",
    search="random",
    trials=3,
    retune={retune!r},
    actuals=sf.Actuals({actuals!r}, on="day", value="units"),
)
"""
PLAYED = ".sweepfleet/backtests"


def write(name="demand", bias=0, cut="day < :run_date", retune="never", actuals="select * from sales"):
    Path(f"{name}.py").write_text(FLEET.format(log=str(Path("trials.log").absolute()), **locals()))


def logged():
    """The trials since the last call: the last day that each saw, its config and its process."""
    lines = Path("trials.log").read_text().splitlines() if Path("trials.log").exists() else []
    Path("trials.log").unlink(missing_ok=True)
    return [tuple(json.loads(line)) for line in lines]


def between(first, last):
    return "--from", day(first), "--to", day(last)


@pytest.fixture
def play(planner, command):
    write()
    planner.sell(emea={n: n for n in range(1, 21)})
    return lambda first, last, *flags, status=0: command(
        "backtest", "demand.py", *between(first, last), "--json", *flags, status=status
    )


def test_a_backtest_follows_the_fleet_s_policy_with_any_source_and_compares_rivals(anywhere, command, trials):
    write(actuals="select * from sales where day < :run_date")
    write("rival", bias=-3)
    anywhere.sell(emea={n: n for n in range(1, 21)})

    printed = command("backtest", "demand.py", *between(9, 14), "--every", "2d", "--against", "rival.py", "--json")

    found = printed.json
    assert [found["total"][name] for name in ("rows", "bias", "baseline_mae")] == [3, -1, 7]
    assert [(each["fleet"], each["mae"], each["skill"]) for each in found["against"]] == [("rival", 4, 0.75)]
    assert [task for _, task, _ in trials] == (["sweep"] * 3 + ["refit"] * 2) * 2
    assert "demand on 2026-01-11: 1 done; 1 row;" in printed.err
    assert "4 nights to go" in printed.err
    assert command("accuracy", "demand", "--store", PLAYED, "--against", "rival", "--json").json == found


def test_no_night_sees_a_later_model_config_or_warm_start(planner, play, command, trials):
    """The leak is a future of 900 units, which production and a later backtest have both tuned and trained on."""
    write(retune=None)
    planner.sell(emea={n: 900 if n > 10 else n for n in range(1, 21)})
    play(8, 10)
    clean, first_night = logged(), [origin for _, _, origin in trials[:3]]
    command("run", "demand.py", "--param", f"run_date={day(20)}", "--predict-to", "forecasts")
    play(18, 19)
    future = {x for _, x, _ in logged()}
    before = command("status", "demand", "--json").json, read_forecasts("forecasts")

    found = play(8, 10).json

    assert logged() == clean
    assert future.isdisjoint(x for _, x, _ in clean)
    assert first_night == ["sampled"] * 3
    assert [seen for seen, _, _ in clean] == [str(day(n)) for n in (7, 8, 9) for _ in range(3)]
    assert clean[3][1] == min(x for _, x, _ in clean[:3]), "a night starts from the winner of the night before"
    assert found["total"]["mae"] == 1
    assert (command("status", "demand", "--json").json, read_forecasts("forecasts")) == before


def test_nights_are_played_again_only_if_their_result_may_differ(planner, play):
    def nights(*arguments):
        found = play(*arguments).json["total"]
        return len({seen for seen, _, _ in logged()}), found["rows"], found["bias"]

    assert nights(8, 9) == (2, 2, -1)
    assert nights(8, 9) == (0, 2, -1)
    assert nights(8, 10) == (1, 3, -1)
    assert nights(8, 9) == (2, 2, -1)
    assert nights(8, 9, "--force") == (2, 2, -1)
    write(bias=1)
    assert nights(8, 9) == (2, 2, 0)
    planner.sell(emea={n: 1.1 * n for n in range(1, 21)})
    assert nights(8, 9) == (2, 2, pytest.approx(-0.1))


def test_an_interrupted_backtest_goes_on_from_its_night(play):
    real = backtest._Replay._night

    def until_the_tenth(replay, night, *more):
        failures = real(replay, night, *more)
        if night == day(10):
            raise KeyboardInterrupt
        return failures

    with mock.patch.object(backtest._Replay, "_night", until_the_tenth):
        play(8, 12, status=130)
    logged()

    assert sf.backtest("demand.py", start=day(8), end=str(day(12))).total["rows"] == 5
    assert [seen for seen, _, _ in logged()] == [str(day(10)), str(day(11))]


def test_a_failed_night_is_told_and_the_others_are_played(planner, play):
    planner.sell(emea={n: -1 if n == 8 else n for n in range(1, 21)})

    found = play(8, 10, status=1).json

    assert found["total"]["rows"] == 3
    assert [("On 2026-01-09" in each, "negative units" in each) for each in found["warnings"]] == [(True, True)]


@pytest.mark.parametrize(
    ("changes", "flags", "said"),
    [
        ({"cut": "true"}, (), "cannot see run_date"),
        ({"actuals": "select region, day from sales"}, (), 'no column "units"'),
        ({}, ("--every", "12h"), "whole number of days"),
        ({}, ("--against", "demand.py"), "a name of its own"),
        ({}, ("--param", "run_date=2026-01-01"), "sets run_date itself"),
    ],
)
def test_what_cannot_be_played_is_refused_before_any_night(play, trials, changes, flags, said):
    write(**changes)

    assert said in play(8, 9, *flags, status=2).json["error"]
    assert trials == []


@pytest.mark.parametrize(
    ("start", "end", "said"),
    [("2026-01-09", "2026-01-08", "Swap"), ("9 Jan", "2026-01-09", "no date"), ("2999-01-01", "2999-01-02", "future")],
)
def test_bad_dates_are_refused(play, start, end, said):
    with pytest.raises(sf.SweepfleetError, match=said):
        sf.backtest("demand.py", start=start, end=end)


@pytest.mark.slow
def test_a_killed_backtest_resumes_and_its_nights_share_one_host(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write()
    Path("data").mkdir()
    sales = [{"region": "emea", "day": day(n), "units": n} for n in range(1, 31)]
    pq.write_table(pa.Table.from_pylist(sales), "data/sales.parquet")
    command = [sys.executable, "-m", "sweepfleet", "backtest", "demand.py", *map(str, between(10, 25)), "--json"]

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as killed:
        try:
            wait_until(lambda: Path(PLAYED, "forecasts/demand/part-2026-01-13-00000.parquet").exists())
        finally:
            os.kill(killed.pid, signal.SIGKILL)
    before = logged()
    done = subprocess.run(command, capture_output=True, text=True, check=True)

    after = logged()
    assert json.loads(done.stdout)["total"]["rows"] == 16
    assert after
    assert len(before) + len(after) <= 3 + 15 + 1
    assert [len({process for _, _, process in each}) for each in (before, after)] == [1, 1]

"""What the report says. test_report_in_browser.py has what it does."""

import random
from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa
import pytest
from ray import tune

from sweepfleet.orchestrator.accuracy.database import database
from sweepfleet.orchestrator.accuracy.ledger import Ledger
from sweepfleet.orchestrator.accuracy.scoring import Labelling, Scoring
from sweepfleet.orchestrator.fleet.actuals import Actuals
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.results.report.accuracy import FleetAccuracy
from sweepfleet.orchestrator.results.report.ranges import read_ranges, spread_of
from sweepfleet.orchestrator.results.report.sweeps import read_sweeps
from sweepfleet.orchestrator.results.report.timeline import Timeline, first_shown, lane_times, read_timelines
from sweepfleet.orchestrator.results.status import RECENT_BATCHES, BatchStatus, StatusReader
from sweepfleet.orchestrator.search.space import Space, generator
from tests.nights.shop import january
from tests.support.history import SPACE


def timelines(history):
    return read_timelines(history.records, StatusReader(history.records).read())


def sweeps(history):
    return [sweep for sweep, *_ in read_sweeps(history.records, StatusReader(history.records).read().subsets, [])]


def with_lanes(timeline, *changes):
    state = timeline.batch.state
    lanes = tuple(lane.model_copy(update=each) for lane, each in zip(state.lanes, changes, strict=True))
    return Timeline(BatchStatus.of(state.model_copy(update={"lanes": lanes})))


def test_lane_time_adds_up_to_the_lanes_lives(history):
    history.batch(ago=900).done("amer", seconds=100).done("apac", seconds=60, lane=1).end()
    (timeline,) = timelines(history)
    expected = {"training": 128, "between trials": 24, "staging": 8, "start-up": 20, "idle": 60}
    assert timeline.lane_seconds == pytest.approx(expected)
    two_at_once = with_lanes(timeline, {"hosts": 2}, {"hosts": 2})
    assert two_at_once.lane_seconds == pytest.approx(expected | {"training": 64, "between trials": 88})


def test_lanes_of_a_dead_batch_end_when_it_was_last_heard_of(history):
    history.batch(ago=1000).running("amer").save(silent_for=900)
    (timeline,) = timelines(history)
    assert timeline.lane_seconds == pytest.approx({"start-up": 10, "not measured": 90}, abs=5)
    assert timeline.chart["nodes"][0]["rows"][0][0]["tasks"][0]["outcome"] == "interrupted"


def test_sweep_that_lost_its_lane_is_shown_to_have_moved(history):
    batch = history.batch(ago=900).done("amer", lane=4)
    batch.stay(0, 30, lost=True)
    batch.done("apac", lane=4).end()
    (timeline,) = timelines(history)
    assert (timeline.tasks, timeline.nodes, timeline.moved) == ({"sweep": 2}, 2, 1)
    drawn = [[each["outcome"] for each in node["rows"][0][0]["tasks"]] for node in timeline.chart["nodes"]]
    assert drawn == [["interrupted"], ["done", "done"]]


def test_later_tasks_of_a_subset_neither_interrupt_nor_move_its_sweep(history):
    batch = history.batch(ago=900, to="/out").done("amer", seconds=100)
    batch.stay(4, 20, task="evaluate", position=0)
    batch.forecast("amer", "failed", error="'price'", lane=4, seconds=40).end()
    (timeline,) = timelines(history)
    drawn = [each for node in timeline.chart["nodes"] for each in node["rows"][0][0]["tasks"]]
    assert [(each["task"], each["outcome"]) for each in drawn] == [
        ("sweep", "done"),
        ("evaluate", "done"),
        ("forecast", "failed"),
    ]
    assert (timeline.work, timeline.moved) == ("1 sweep, 1 evaluation, 1 forecast", 0)
    uses = {"training": 80, "between trials": 15, "evaluating": 19, "predicting": 38, "staging": 8}
    assert timeline.lane_seconds == pytest.approx(uses | {"start-up": 20, "idle": 60})


def test_hourly_forecasts_hide_neither_the_night_s_timeline_nor_its_lane_times(history):
    history.batch(ago=9000).done("amer", seconds=500).end()
    night = history.batch(ago=5000, to="/out").done("amer", seconds=100).forecast("amer").end()
    for _ in range(RECENT_BATCHES + 1):
        last = history.batch(ago=100, trains=False, to="/out").forecast("amer").forecast("apac", "fallback").end()
    found = timelines(history)
    titles = {each.batch.heading.id: each.batch.title for each in found}
    assert first_shown(found).batch.state.id == night.id
    assert lane_times(found) == {
        "region=amer": {"batch": titles[night.id], "tasks": {"sweep": 100, "forecast": 2}},
        "region=apac": {"batch": titles[last.id], "tasks": {"forecast": 2}},
    }


def test_lane_takes_the_row_of_the_one_it_follows_and_one_never_placed_has_none(history):
    history.batch(ago=900).done("amer").done("apac", lane=1).done("emea", lane=2).end()
    (timeline,) = timelines(history)
    end = timeline.batch.until
    timeline = with_lanes(timeline, {"closed": end - 5}, {"placed": end - 4}, {"node": None, "spans": ()})
    assert [[lane["number"] for lane in row] for row in timeline.chart["nodes"][0]["rows"]] == [[1, 2]]


def test_pull_is_saved_only_where_a_subset_got_its_rows(history):
    history.batch(ago=9000).done("amer").end()
    batch = history.batch(ago=900).unchanged("amer").done("apac", pulled=False).done("emea")
    batch.lists("latam", "not_run").lists("anz", "failed").end()
    assert [(each.pulled, each.cached) for each in timelines(history)] == [(1, 2), (1, 0)]


def test_timeline_is_of_the_last_batch_that_trained_however_long_ago(history):
    history.batch(ago=9000).done("amer").end()
    trained = history.batch(ago=8000).done("amer").end()
    for _ in range(RECENT_BATCHES + 1):
        history.batch(ago=100).unchanged("amer").end()
    assert first_shown(timelines(history)).batch.state.id == trained.id


@pytest.mark.parametrize(
    ("mode", "scores", "gain"),
    [
        ("min", [None, 4.0, 1.0], 0.75),
        ("max", [0.5, 0.6], 0.2),
        ("max", [-4.0, -3.0], 0.25),
        ("min", [0.0, -1.0], None),
        ("min", [1.0], None),
    ],
)
def test_above_zero_is_better_in_either_mode(history, mode, scores, gain):
    history.batch(mode=mode).done("amer", scores).end()
    (sweep,) = sweeps(history)
    assert sweep.gain_over_first == pytest.approx(gain)


@pytest.mark.parametrize(
    ("name", "values", "crowds"),
    [
        ("lr", [0.1, 0.09, 0.06, 0.07, 0.001], [("high", "0.1", 4)]),
        ("lr", [0.002, 0.003, 0.004, 0.005, 0.006], []),
        ("lr", [0.1, 0.1], []),
        ("dropout", [0.0] * 10 + [0.5] * 10, [("low", "0", 10), ("high", "0.5", 10)]),
        ("dropout", ["none", 7, None], []),
        ("layers", [5] * 9 + [2], [("high", "5", 9)]),
        ("layers", [1, 2, 3, 4, 5] * 50, []),
        ("optimizer", ["adam"] * 20, []),
    ],
)
def test_hint_is_given_where_winners_crowd_at_an_edge(name, values, crowds):
    assert [(each.edge, each.bound, each.winners) for each in spread_of(name, SPACE[name], values).crowds] == crowds


@pytest.mark.parametrize("winners", [5, 8, 30, 300])
def test_evenly_spread_winners_seldom_get_a_hint(winners):
    noise = random.Random(0)
    draws = ([noise.uniform(0, 0.5) for _ in range(winners)] for _ in range(200))
    assert sum(bool(spread_of("dropout", SPACE["dropout"], values).crowds) for values in draws) <= 8


def test_every_winner_falls_in_its_bin():
    tenths = {"kind": "float", "low": 0.1, "high": 0.4, "log": False, "step": 0.1}
    spread = spread_of("x", tenths, [0.3, 0.3, 0.4])
    assert dict(zip(spread.bins, spread.counts, strict=True)) == {"0.1": 0, "0.2": 0, "0.3": 2, "0.4": 1}
    assert spread_of("x", {"kind": "choice", "values": [1, True, None]}, [True, None, None]).counts == [0, 1, 2]
    assert spread_of("x", {"kind": "choice", "values": [64, 8, 16]}, [64]).counts == [0, 0, 1]


@pytest.mark.parametrize(("low", "high", "log"), [(1, 21, False), (2, 64, True), (1, 30, True), (0, 999, False)])
def test_bins_of_integers_are_whole_and_none_is_empty_for_want_of_a_value(low, high, log):
    described = {"kind": "int", "low": low, "high": high, "log": log, "step": 1}
    spread = spread_of("x", described, range(low, high + 1))
    ends = [[int(each) for each in text.split(" to ")] for text in spread.bins]
    assert [each for pair in ends for each in range(pair[0], pair[-1] + 1)] == list(range(low, high + 1))
    assert spread.counts == [pair[-1] - pair[0] + 1 for pair in ends]
    assert all(len(set(pair)) == len(pair) for pair in ends)
    assert log or len(set(spread.counts[:-1])) == 1
    assert spread.ticks == [str(low), str(high)]


def test_ranges_are_read_from_a_real_space():
    space = Space(
        {
            "net": {"width": tune.lograndint(8, 129), "sizes": tune.choice([(8,), (8, 8)])},
            "momentum": tune.uniform(0.999, 0.9999),
            "dropout": tune.quniform(0, 0.3, 0.1),
            "noise": tune.randn(),
            "epochs": 6,
        }
    )
    points = [space.draw(generator(seed)) for seed in range(10)]
    found = (spread_of(name, each, [point.get(name) for point in points]) for name, each in space.describe().items())
    assert {each.name: (each.ticks, sum(each.counts)) for each in found if each} == {
        "dropout": (["0", "0.1", "0.2", "0.3"], 10),
        "momentum": (["0.999", "0.9999"], 10),
        "net/sizes": (["(8,)", "(8, 8)"], 10),
        "net/width": (["8", "128"], 10),
    }


def test_winners_of_another_space_are_left_out_of_the_ranges(history):
    history.batch(ago=900).done("amer").done("apac").end()
    history.batch(space={"lr": SPACE["lr"] | {"high": 1.0}}).done("emea").end()
    ranges = read_ranges(history.records, sweeps(history))
    assert (ranges.winners, ranges.from_other_spaces) == (2, 1)
    assert [each.name for each in ranges.spreads] == ["dropout", "layers", "lr", "optimizer"]


def test_report_reads_one_file_of_trials_per_sweep_and_one_space(history, command, files_read):
    history.batch().done("amer").done("apac").done("emea").end()
    files_read.clear()
    command("report", "demand")
    assert sorted(path.split("/")[6] for path in files_read if "/sweeps/" in path) == [
        *["conclusions"] * 3,
        "opening.json",
    ]


@pytest.mark.parametrize(("out", "message"), [("fleet.py", "End its name in .html"), ("no/such.html", "another place")])
def test_bad_place_for_the_report_is_refused(history, command, out, message):
    history.batch().done("amer").end()
    assert message in command("report", "demand", "--out", out, status=2).err
    assert not Path(out).exists()


def plotted(history, actuals, forecasts, on, keys=()):
    """Score these rows, with forecasts by their day of January. Give the fleet's one subset as the report plots it."""
    ledger, labels = Ledger(history.records.store, "demand"), Labelling(keys, {}, {}, [])
    with database(ledger.store) as db:
        scoring = Scoring(db, ledger, Actuals("select 1", on=on, value="units"), labels, pa.Table.from_pylist(actuals))
        for day, rows in forecasts.items():
            scoring.add("/out", january(day), pa.Table.from_pylist([row | {"model_id": "m"} for row in rows]))
        ledger.save_standing(scoring.finish())
    status = StatusReader(history.records).read()
    points = FleetAccuracy(ledger, ledger.index(), status).of(Subset(status.subsets[0].subset).id).points
    days = (datetime.fromtimestamp(each, UTC).day for each in points["moments"])
    return list(zip(days, points["forecasts"], points["actuals"], strict=True))


def test_pooled_model_s_plot_sums_only_the_forecasts_that_have_an_actual_once_some_do(history):
    def rows(*given):
        return [{"shop": shop, "day": january(day), "units": units} for shop, day, units in given]

    history.batch().done({}).end()
    actuals = rows(("a", 1, 1), ("b", 1, 2), ("a", 2, 10), ("b", 2, 20), ("a", 3, 11), ("not forecast", 1, 500))
    actuals += rows(("a", 20, 7))
    forecasts = {
        2: rows(("a", 2, 9), ("b", 2, 19), ("a", 3, 999), ("b", 3, 999)),
        3: rows(("a", 3, 12), ("b", 3, 22), ("a", 4, 13), ("b", 4, 23)),
    }
    assert plotted(history, actuals, forecasts, ["shop", "day"]) == [
        (1, None, 3),
        (2, 28, 30),
        (3, 12, 11),
        (4, 36, None),
    ]


def test_forecasts_without_a_time_are_plotted_by_run_date(history):
    def rows(**units):
        return [{"region": "amer", "order": order, "units": each} for order, each in units.items()]

    history.batch().done("amer").end()
    forecasts = {2: rows(a=1, b=2), 3: rows(c=4)}
    assert plotted(history, rows(a=2, b=5), forecasts, "order", ["region"]) == [(2, 3, 7), (3, 4, None)]


def test_forecast_that_was_dated_in_the_future_is_not_plotted(history):
    history.batch(params={"run_date": "2026-01-02"}).done("amer").end()
    rows = {day: [{"region": "amer", "day": january(day), "units": day}] for day in (2, 30)}
    assert plotted(history, rows[2], rows, "day", ["region"]) == [(2, 2, 2)]


def test_damaged_ledger_costs_only_the_charts_of_accuracy(history, command):
    history.batch().done("amer").end()
    rows = [{"region": "amer", "day": january(2), "units": 1}]
    plotted(history, rows, {2: rows}, "day", ["region"])
    (damaged,) = Path().glob(".sweepfleet/fleets/demand/accuracy/*/forecasts/*")
    damaged.write_bytes(b"no Parquet")
    command("report", "demand")
    assert f"{damaged} is damaged" in Path("report.html").read_text()
    assert "1 row issued" in Path("report.html").read_text()

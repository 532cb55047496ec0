"""One batch under ASHA with a failing logger, in which each subset could get a wrong result in its own way."""

import pytest

from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.unfinished import UnfinishedSweeps
from sweepfleet.orchestrator.results.summary import summarise
from tests.support.workspace import by_region, statuses

CODE = """
import decimal, sys
import numpy as np
import pyarrow as pa
from ray.tune.logger import LoggerCallback

class Tracker(LoggerCallback):
    def log_trial_result(self, iteration, trial, result):
        raise OSError("table experiments already exists")

def prepare(data):
    note(data, "prepare")
    if data.subset["region"] == "prepare_hangs":
        time.sleep(3600)

def fill_the_disk():
    with open("/dev/full", "w") as file:
        file.write("weights")

def train(config, data):
    note(data, x=config["x"])
    number, saves = len(notes(data)), data.table().num_rows == 3
    match data.subset["region"]:
        case "masked":
            report(np.ma.masked if number == 1 else 5, saved=number)
        case "decimal":
            for loss in (decimal.Decimal("2.5"), pa.scalar(1.5)):
                report(loss, saved=1, bias=decimal.Decimal(3), name="a word")
        case "none_first":
            tune.report({"loss": None})
            report(1, saved=1)
        case "nan_under_asha":
            for _ in range(20):
                report(1 if number == 1 else float("nan"), saved=1)
        case "saves_last":
            tune.report({"loss": 1})
            report(None, saved="after the epochs")
        case "exits":
            report(1, saved=1)
            sys.exit(0)
        case "stops_saving":
            report(1, saved="a real model") if saves else tune.report({"loss": 0})
        case "half_fail":
            report(1 / (number - 2), saved=1)
        case "disk_fills_once" | "disk_stays_full":
            if number == 1 or "stays" in data.subset["region"]:
                fill_the_disk()
            report(number, saved=config["x"])
"""
DONE = ["masked", "decimal", "none_first", "nan_under_asha", "saves_last", "exits", "stops_saving", "half_fail"]
DONE += ["disk_fills_once"]
FAILED = ["disk_stays_full", "prepare_hangs"]


@pytest.fixture(scope="module")
def workspace(make_workspace):
    workspace = make_workspace(*DONE, *FAILED)
    workspace.write_fleet(
        CODE,
        prepare="prepare",
        prepare_timeout=3,
        space='{"x": tune.uniform(0, 1), "weights": {0: (1, 2), 1: tune.choice([5.0])}}',
        scheduler='"asha"',
        stop={"los": 0},
        callbacks="lambda: [Tracker()]",
        warm_start=False,
        checks="sf.Checks(coverage=None)",
    )
    workspace.state = workspace.run()
    workspace.subsets = by_region(workspace.state)
    return workspace


def test_a_logger_s_fault_costs_no_model_and_is_named(workspace):
    assert statuses(workspace.state) == dict.fromkeys(DONE, "done") | dict.fromkeys(FAILED, "failed")
    assert any("The logger Tracker raised OSError: table" in each for each in workspace.state.warnings)


def test_a_score_is_what_was_reported(workspace):
    scores = {region: workspace.subsets[region].score for region in ("masked", "decimal", "none_first", "exits")}

    assert scores == {"masked": 5, "decimal": 1.5, "none_first": 1, "exits": 1}
    assert workspace.trials("decimal")[0].metrics == {"loss": 1.5, "bias": 3, "training_iteration": 2}


def test_asha_stops_a_trial_that_reports_nan(workspace):
    assert [trial.reports for trial in workspace.trials("nan_under_asha")] == [20, 1]


def test_where_no_scored_report_has_a_checkpoint_the_last_one_is_the_model(workspace):
    assert workspace.saved("saves_last") == "after the epochs"


def test_the_result_has_the_config_that_train_got_and_its_json_has_failed_trials_and_warnings(workspace):
    result = summarise(workspace.state, workspace.store)
    document = result.to_json()
    [half] = [each for each in document["subsets"] if each["subset"] == {"region": "half_fail"}]

    assert result.subsets[0].config["weights"] == {0: (1, 2), 1: 5.0}
    assert half["config"]["weights"] == {"0": [1, 2], "1": 5.0}
    assert (half["failed_trials"], half["trial_error"]) == (1, "ZeroDivisionError: division by zero")
    assert any('stop has "los"' in each for each in document["warnings"])


def test_a_trial_that_met_a_full_disk_runs_again_and_can_win(workspace):
    first, again, _ = (entry["x"] for entry in workspace.journal.read(region="disk_fills_once", event="trial"))

    assert (first, workspace.saved("disk_fills_once")) == (again, str(first))
    assert workspace.subsets["disk_fills_once"].failed_trials == 0


def test_a_disk_that_stays_full_fails_the_subset_by_name_and_no_trial(workspace):
    assert "Disk full: the disk of node" in workspace.subsets["disk_stays_full"].error.summary
    assert workspace.trials("disk_stays_full") == []


def test_prepare_has_a_time_limit(workspace):
    assert "prepare ran for longer than prepare_timeout, 3s" in workspace.subsets["prepare_hangs"].error.summary


def test_a_night_without_a_model_fails_and_leaves_the_real_one(workspace):
    workspace.set_sales({"stops_saving": [9]})

    [subset] = workspace.run().subsets

    assert (subset.state, subset.error.kind, workspace.saved("stops_saving")) == ("failed", "No model", "a real model")


def test_a_damaged_record_fails_only_its_subset_and_force_mends_it_and_prepares_again(workspace):
    workspace.set_sales({region: [1, 2, 3 + DONE.index(region)] for region in ("masked", "exits", "decimal")})
    winners = {each.subset["region"]: each for each in workspace.spec().records.outcomes().values()}
    root, attempt = workspace.folder / ".sweepfleet", winners["exits"].winner.attempt
    (root / attempt / "conclusions/2.json").write_text("")
    for file in (*root.glob("snapshots/*/*.json"), *root.glob("prepared/*/manifest.json")):
        file.write_text("{")
    assert set(statuses(workspace.run()).values()) == {"unchanged"}
    # As if its batch had died before it could publish.
    UnfinishedSweeps(workspace.store, "fleets/demand").begin(Subset({"region": "exits"}).id, attempt)

    state = workspace.run()
    assert statuses(state) == {"masked": "unchanged", "exits": "failed", "decimal": "unchanged"}
    assert "--force" in by_region(state)["exits"].error.summary
    assert workspace.saved("masked") == "2"

    for _ in range(2):
        assert statuses(workspace.run(force=True, subsets=[{"region": "exits"}])) == {"exits": "done"}
    assert len(workspace.journal.read(region="exits", event="prepare")) == 3

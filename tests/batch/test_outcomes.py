"""One batch on two lanes, in which each subset's trials behave in a way of their own."""

import pytest

from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.results.report.sweeps import read_sweeps
from sweepfleet.orchestrator.results.status import StatusReader
from tests.support.workspace import by_region

CODE = """
import sys
import numpy as np

def prepare(data):
    note(data, "prepare")
    if data.subset["region"] == "bad_prepare":
        raise KeyError("no such column")
    return np.array(data.table()["units"].to_pylist())

def train(config, data):
    rows, threads = data.table()["region"].to_pylist(), os.environ["OMP_NUM_THREADS"]
    cpus = tune.get_context().get_trial_resources().head_cpus
    note(data, rows=rows, units=sorted(data.prepared.tolist()), threads=threads, cpus=cpus)
    match data.subset["region"]:
        case "best_in_the_middle":
            for loss in (0.9, 0.5, 0.7):
                report(loss, saved=loss)
        case "some_checkpoints":
            report(0.4, saved="with a checkpoint")
            tune.report({"loss": 0.1})
        case "writes_to_its_data":
            data.prepared[:] = 0
            report(config["x"], saved=config["x"])
        case "raises_once":
            return {"loss": 1 / (len(notes(data)) - 2)}
        case "large_checkpoints":
            for epoch in range(12):
                report(-epoch - config["x"], saved="x" * 5_000_000)
                scratch = Path(tempfile.gettempdir()).parents[1]
                note(data, "disk", checkpoints=sum("saved" in names for _, _, names in os.walk(scratch)))
        case "raises":
            print("about to divide")
            1 / 0
        case "all_nan":
            tune.report({"loss": float("nan")})
        case "misnamed":
            tune.report({"los": 1})
        case "undeclared_task":
            ray.remote(num_cpus=1)(lambda: 1).remote()
        case "exits":
            sys.exit(3)
"""
GOOD = ["best_in_the_middle", "some_checkpoints", "writes_to_its_data", "raises_once", "large_checkpoints"]
BAD = {
    "raises": "ZeroDivisionError: division by zero",
    "bad_prepare": "KeyError: 'no such column'",
    "all_nan": '"loss" was never a finite number',
    "misnamed": 'the metric "loss" was never reported, only: los',
    "silent": "the trial reported nothing",
    "undeclared_task": "Declare it: Resources(actors_per_trial=",
    "exits": "SystemExit: 3",
}
TRIALS = 3


@pytest.fixture(scope="module")
def workspace(make_workspace):
    workspace = make_workspace(*GOOD, *BAD, sweeps=2)
    subsets = [{"region": region} for region in (*GOOD, *BAD, "no_rows")]
    workspace.write_fleet(CODE, prepare="prepare", subsets=subsets, trials=TRIALS, resources="sf.Resources(cpu=2)")
    return workspace


@pytest.fixture(scope="module")
def state(workspace):
    return workspace.run()


@pytest.fixture(scope="module")
def subsets(state):
    return by_region(state)


def test_failed_and_empty_subsets_leave_the_others_alone(subsets):
    assert {region: subsets[region].state for region in GOOD} == dict.fromkeys(GOOD, "done")
    assert {subsets[region].trials for region in GOOD} == {TRIALS}
    assert subsets["no_rows"].state == "empty"


@pytest.mark.parametrize("region", BAD)
def test_a_subset_fails_with_the_user_s_own_error(subsets, region):
    assert subsets[region].state == "failed"
    assert BAD[region] in subsets[region].error.summary


def test_a_misspelt_metric_ends_its_sweep_after_two_trials(subsets):
    assert (subsets["misnamed"].trials, subsets["all_nan"].trials) == (2, TRIALS)


def test_the_report_finds_the_trials_of_a_sweep_that_failed(workspace, state):
    records = FleetRecords(workspace.store, "demand")
    found = StatusReader(records).read().subsets
    sweeps = zip(found, read_sweeps(records, found, []), strict=True)
    failed = {each.subset["region"]: trials for each, (_, _, trials) in sweeps}

    assert [len(failed[region].trials) for region in ("raises", "all_nan")] == [TRIALS, TRIALS]
    assert failed["bad_prepare"] is failed["raises_once"] is None


def test_the_user_s_exception_fails_its_trial_and_is_not_retried(workspace, subsets):
    assert [trial.score for trial in workspace.trials("raises_once")] == [-1, None, 1]
    assert len(workspace.journal.read(event="trial", region="raises_once")) == TRIALS


def test_a_trial_s_output_and_traceback_are_kept_without_our_frames(workspace, subsets):
    log = workspace.store.read_bytes(subsets["raises"].error.log).decode()

    assert "about to divide" in log
    assert "1 / 0" in log
    assert "orchestrator" not in log


def test_the_score_is_the_best_report_and_the_model_is_the_one_sent_with_it(workspace, subsets):
    assert (subsets["best_in_the_middle"].score, workspace.saved("best_in_the_middle")) == (0.5, "0.5")
    assert (subsets["some_checkpoints"].score, workspace.saved("some_checkpoints")) == (0.4, "with a checkpoint")
    assert float(workspace.saved("writes_to_its_data")) == subsets["writes_to_its_data"].config["x"]


def test_every_trial_sees_its_own_rows_untouched_by_other_trials(workspace, state):
    for entry in workspace.journal.wait_for(10 * TRIALS, event="trial"):
        assert entry["rows"] == [entry["region"]] * 3
        assert entry["units"] == [1, 2, 3 + [*GOOD, *BAD].index(entry["region"])]


def test_each_subset_is_prepared_once(workspace, state):
    assert sorted(entry["region"] for entry in workspace.journal.read(event="prepare")) == sorted([*GOOD, *BAD])


def test_hosts_stay_warm_and_have_as_many_threads_as_cpus(workspace, state):
    trials = workspace.journal.read(event="trial")

    assert len({entry["pid"] for entry in trials}) <= 2
    assert {(entry["threads"], entry["cpus"]) for entry in trials} == {("2", 2)}


def test_only_the_checkpoints_that_are_needed_are_kept(workspace, state):
    stored = [file for file in workspace.store.walk("fleets") if "/checkpoints/" in file.path]

    assert len(stored) == len(GOOD) - 1
    assert 1 <= max(entry["checkpoints"] for entry in workspace.journal.read(event="disk")) <= 3
    assert not list((workspace.folder / "node.d" / "scratch").iterdir())

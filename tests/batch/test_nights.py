"""One fleet through several nights. The tests run in order."""

import pytest

from sweepfleet.orchestrator.preview import preview
from tests.support.workspace import by_region

CODE = """
def prepare(data):
    note(data, "prepare")
    if data.table().num_rows < 2:
        raise sf.Skip("too few rows")
    return sum(data.table()["units"].to_pylist())

def train(config, data):
    held_out = data.final and [(data.final.path / "saved").read_text(), data.final.metrics["bias"], data.final.config]
    resumed, day = tune.get_checkpoint() is not None, str(data.params["run_date"])
    note(data, x=config["x"], day=day, horizon=data.params["horizon"], held_out=held_out, resumed=resumed)
    if data.final:
        assert data.prepared != 13, "an unlucky number"
        report(None, saved="early")
        report(None, saved=f"all {data.prepared}")
        return
    if data.prepared == 12 and not resumed:
        report(999, saved="before the kill")
        os.kill(os.getpid(), signal.SIGKILL)
    report(10 * data.prepared + config["x"], saved=f"most of {data.prepared}", bias=7)
    report(0, saved="past the stop rule")
"""
SETTINGS = {"prepare": "prepare", "trials": 3, "retune": '"never"', "retune_if_worse": 1, "final_fit": True}
SETTINGS |= {"params": {"horizon": 7}, "warm_start": False, "stop": {"bias": 7}, "checks": "sf.Checks(coverage=None)"}


@pytest.fixture(scope="module")
def workspace(make_workspace):
    workspace = make_workspace()
    workspace.write_fleet(CODE, **SETTINGS)
    return workspace


def night(workspace, day, sales, **params):
    workspace.set_sales(sales)
    return workspace.run(params={"run_date": f"2026-01-{day:02}", **params})


def work(state):
    return {region: (each.state, each.work, each.trials) for region, each in by_region(state).items()}


def ran(workspace, day, region="emea"):
    return workspace.journal.read(event="trial", day=f"2026-01-{day:02}", region=region)


def planned(workspace, day, **params):
    found = preview(workspace.spec(params={"run_date": f"2026-01-{day:02}", **params}))
    return {each.subset.values["region"]: (each.work, each.reason) for each in found.subsets}


def test_the_first_night_sweeps_and_its_model_is_the_final_fit_s_last_checkpoint(workspace):
    state = night(workspace, 1, {"emea": [5, 5], "amer": [5, 5], "polar": [1]})

    *trials, final = ran(workspace, 1)
    best = min(trial["x"] for trial in trials)
    assert work(state) == {"amer": ("done", "sweep", 3), "emea": ("done", "sweep", 3), "polar": ("skipped", None, 0)}
    assert (final["x"], final["held_out"], final["horizon"]) == (best, ["most of 10", 7, {"x": best}], 7)
    assert (by_region(state)["emea"].score, workspace.saved("emea")) == (100 + best, "all 10")
    assert by_region(state)["polar"].reason == "too few rows"


def test_the_same_night_again_starts_no_lane_not_even_for_the_skipped_subset(workspace):
    state = workspace.run(params={"run_date": "2026-01-01"})

    assert (state.counts(), state.lanes) == ({"unchanged": 2, "skipped": 1}, ())


def test_new_rows_are_refitted_through_a_kill_and_a_much_worse_refit_is_swept_with_new_points(workspace):
    sales = {"emea": [5, 7], "amer": [5, 50], "polar": [1, 2]}
    workspace.set_sales(sales)
    assert [kind for kind, _ in planned(workspace, 2).values()] == ["refit", "refit", "sweep"]

    state = night(workspace, 2, sales)

    assert work(state) == {"amer": ("done", "sweep", 3), "emea": ("done", "refit", 1), "polar": ("done", "sweep", 3)}
    best = ran(workspace, 1)[-1]["x"]
    # It dies twice in a block, and then gets an attempt of its own, which keeps its checkpoint.
    assert [each["resumed"] for each in ran(workspace, 2)] == [False, False, False, True, False]
    assert {each["x"] for each in ran(workspace, 2)} == {best}
    assert (by_region(state)["amer"].work_reason, workspace.saved("emea")) == ("its refit got worse", "all 12")
    assert len({each["x"] for day in (1, 2) for each in ran(workspace, day, "amer")}) == 6
    assert planned(workspace, 2)["emea"] == (None, "unchanged")


def test_a_failed_final_fit_leaves_the_earlier_model_and_says_so(workspace):
    [subset] = night(workspace, 3, {"emea": [5, 8]}).subsets

    assert (subset.state, workspace.saved("emea")) == ("failed", "all 12")
    assert "The final fit failed, so any earlier model stays. AssertionError: an unlucky" in subset.error.summary
    assert planned(workspace, 3) == {"emea": ("refit", "only its rows changed")}


def test_a_new_value_of_a_param_that_only_the_code_reads_means_a_sweep(workspace):
    assert planned(workspace, 3, horizon="14")["emea"][0] == "sweep"
    assert "params changed" in planned(workspace, 3, horizon="14")["emea"][1]


def test_a_class_is_refitted_and_its_final_fit_ends_where_its_scheduler_says(make_workspace):
    workspace = make_workspace()
    code = """
    class train(tune.Trainable):
        def setup(self, config, data):
            self.data = data

        def step(self):
            return {"steps": 1} if self.data.final else {"loss": abs(self.iteration - 1) + self.config["x"]}

        def save_checkpoint(self, folder):
            best = self.data.final and self.data.final.metrics["training_iteration"]
            Path(folder, "saved").write_text(f"{self.iteration} of {self.data.table().num_rows} rows, best at {best}")
    """
    scheduler = "lambda: tune.schedulers.ASHAScheduler(max_t=4, grace_period=4)"
    workspace.write_fleet(code, scheduler=scheduler, retune='"never"', final_fit=True)
    workspace.run()
    workspace.set_sales({"emea": [1]})

    assert work(workspace.run()) == {"emea": ("done", "refit", 1)}
    assert workspace.saved("emea") == "4 of 1 rows, best at 2"


def test_a_refit_knows_its_trial_and_ends_at_its_stop_rule_or_its_timeout(make_workspace):
    workspace = make_workspace("amer", "emea")
    code = """
    def train(config, data):
        is_refit, context = data.table().num_rows == 1, tune.get_context()
        note(data, name=context.get_trial_name(), cpu=context.get_trial_resources().required_resources["CPU"])
        if is_refit and data.subset["region"] == "amer" and len(notes(data)) == 2:
            wait_for_file("never")
        report(1, saved="first")
        try:
            for round in range(2, 1000):
                tune.report({"loss": 1 / round})
        finally:
            note(data, "stopped", round=round)
    """
    limits = {"stop": {"training_iteration": 30}, "trial_timeout": '"5s"'}
    workspace.write_fleet(code, trials=1, retune='"never"', warm_start=False, **limits)
    workspace.run()
    workspace.set_sales({"amer": [1], "emea": [1]})

    state = workspace.run()

    assert work(state) == {"amer": ("done", "sweep", 1), "emea": ("done", "refit", 1)}
    assert [(each["name"], each["cpu"]) for each in workspace.journal.read(event="trial", region="emea")] == [
        ("demand-region=emea-0", 1)
    ] * 2
    assert [each["round"] for each in workspace.journal.read(event="stopped", region="emea")] == [30, 30]
    assert ["A refit failed" in each and "Timeout" in each for each in state.warnings] == [True]

"""What users bring from Tune: searchers, schedulers, classes and callbacks, in a real Tuner on a lane."""

import pytest
from tensorboardX.proto.event_pb2 import Event

from tests.support.workspace import by_region, finish, statuses


@pytest.mark.parametrize(("mode", "best"), [("min", 1), ("max", 3)])
def test_ax_goes_on_past_nan_and_infinity_and_the_best_finite_score_wins(make_workspace, mode, best):
    workspace = make_workspace()
    code = """
    def train(config, data):
        note(data)
        return {"loss": [float("nan"), 1, 3, float("inf"), float("-inf"), 2, 2][len(notes(data)) - 1]}
    """
    workspace.write_fleet(code, search='"ax"', mode=repr(mode), trials=7)

    [subset] = workspace.run().subsets

    assert (subset.score, subset.trials) == (best, 7)
    assert [trial.origin for trial in workspace.trials("emea")][-2:] == ["ax", "ax"]


def test_scouts_follow_a_siblings_winner_unless_patience_is_set(make_workspace):
    workspace = make_workspace()
    code = "def train(config, data):\n    return {'loss': 1}"
    workspace.write_fleet(code, trials=5)
    workspace.run()

    workspace.set_sales({"amer": [1], "apac": [2]})
    workspace.run(subsets=[{"region": "amer"}])
    workspace.write_fleet(code, trials=5, patience=2)
    workspace.run(subsets=[{"region": "apac"}])

    assert [trial.origin for trial in workspace.trials("amer")] == ["siblings", "scout", "scout", "random", "random"]
    assert [trial.origin for trial in workspace.trials("apac")] == ["siblings", "random", "random"]


def test_a_class_runs_under_asha_and_a_stop_rule_with_tensorboard_logging(make_workspace):
    workspace = make_workspace()
    code = """
    import shutil
    from ray.tune.logger import TBXLoggerCallback

    class Boards(TBXLoggerCallback):
        def log_trial_end(self, trial, failed=False):
            super().log_trial_end(trial, failed)
            shutil.copytree(trial.local_path, Path(__file__).with_name("boards") / str(trial))

    class train(tune.Trainable):
        def setup(self, config, data):
            note(data)
            self.level = len(notes(data))

        def step(self):
            return {"loss": self.level + abs(self.iteration - 2) / 10}

        def save_checkpoint(self, folder):
            Path(folder, "saved").write_text(str(self.iteration))
    """
    workspace.write_fleet(
        code, trials=4, scheduler='"asha"', stop={"training_iteration": 6}, callbacks="lambda kind=Boards: [kind()]"
    )

    [subset] = workspace.run().subsets

    assert (subset.score, workspace.saved("emea")) == (1, "3")
    assert [trial.reports for trial in workspace.trials("emea")] == [6, 1, 1, 1]
    [events] = (workspace.folder / "boards" / "demand-region=emea-0").glob("events.*")
    assert logged(events, "ray/tune/loss") == pytest.approx([1.2, 1.1, 1, 1.1, 1.2, 1.3])


def test_callbacks_that_take_an_argument_are_told_the_fleet_the_subset_and_the_batch(make_workspace):
    workspace = make_workspace("amer", "emea")
    code = """
    class Tagger(tune.Callback):
        def __init__(self, sweep):
            self.sweep = sweep

        def on_trial_complete(self, iteration, trials, trial, **_):
            note(self.sweep, fleet=self.sweep.fleet, subset=self.sweep.subset, batch=self.sweep.batch, name=str(trial))

    def train(config, data):
        return {"loss": 1}
    """
    workspace.write_fleet(code, trials=1, callbacks="lambda sweep: [Tagger(sweep)]")

    batch = workspace.run().id

    assert sorted(
        (each["name"], each["fleet"], each["subset"], each["batch"]) for each in workspace.journal.read()
    ) == [(f"demand-region={region}-0", "demand", {"region": region}, batch) for region in ("amer", "emea")]


def logged(file, tag):
    content, values = file.read_bytes(), []
    while content:
        end = 12 + int.from_bytes(content[:8], "little")
        values += [each.simple_value for each in Event.FromString(content[12:end]).summary.value if each.tag == tag]
        content = content[end + 4 :]
    return values


def test_two_projects_at_once_with_one_function_name_each_run_their_own_code(make_workspace):
    own_searcher, optuna = make_workspace(), make_workspace()
    for workspace, factor in ((own_searcher, 1), (optuna, 2)):
        workspace.write("model.py", f"def loss():\n    return {factor}")
    code = """
    import model
    from ray.tune.search.optuna import OptunaSearch

    def train(config, data):
        note(data)
        wait_for_file("go")
        return {"loss": model.loss()}
    """
    own_searcher.write_fleet(code, search="lambda: OptunaSearch()", patience=2, trials=9)
    optuna.write_fleet(code, search='"optuna"')

    with own_searcher.running() as first, optuna.running() as second:
        for workspace in (own_searcher, optuna):
            workspace.journal.wait_for()
        for workspace in (own_searcher, optuna):
            workspace.write("go", "")

        assert [(each.score, each.trials) for batch in (first, second) for each in finish(batch).subsets] == [
            (1, 3),
            (2, 2),
        ]
    assert statuses(own_searcher.run()) == {"emea": "unchanged"}


def test_thirty_parameters_and_a_very_long_key_make_no_name_too_long(make_workspace):
    key = "région/" * 500
    workspace = make_workspace(key)
    space = '{f"a_rather_long_parameter_name_{n}": {"inner": tune.uniform(0, 1)} for n in range(30)}'
    resources = "sf.Resources(parallel_trials=2)"
    workspace.write_fleet("def train(config, data):\n    report(1, len(config))", space=space, resources=resources)

    assert by_region(workspace.run())[key].trials == 2
    assert workspace.saved(key) == "30"

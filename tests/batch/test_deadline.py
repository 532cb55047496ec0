"""A deadline on a real cluster. The trials that would outlast it wait for a file, so they do on any machine."""

import time

from tests.support.forecasts import read_forecasts
from tests.support.workspace import by_region

CODE = """
import pyarrow as pa

def train(config, data):
    note(data, x=config["x"])
    if len(notes(data)) > 2:
        wait_for_file("morning")
    report(config["x"], saved=config["x"])

def predict(model, data):
    note(data, "predict")
    return pa.table({"units": [float((model.path / "saved").read_text())]})
"""


def test_a_batch_with_endless_sweeps_ends_on_time_with_every_forecast_and_the_next_takes_them_up(make_workspace):
    workspace = make_workspace("amer", "apac", "emea")
    workspace.write_fleet(CODE, predict="predict", trials=5, resources="sf.Resources(parallel_trials=2)")
    target, deadline = str(workspace.folder / "forecasts"), time.time() + 60

    cut = workspace.run(predict_to=target, finish_by=deadline)

    assert cut.ended <= deadline
    assert (cut.has_failures, cut.deferred) == (False, 3)
    assert [each.failed_trials for each in cut.subsets] == [0, 0, 0]
    assert {row["region"]: (row["units"], row["model_id"]) for row in read_forecasts(target)} == {
        region: (each.score, each.model) for region, each in by_region(cut).items()
    }
    assert sorted(each.trials for each in cut.subsets)[:2] == [1, 1]
    finished = {region: workspace.trials(region) for region in by_region(cut)}

    workspace.write("morning", "")
    whole = workspace.run(predict_to=target)

    assert (whole.deferred, [each.trials for each in whole.subsets]) == (0, [5, 5, 5])
    assert all(trial in workspace.trials(region) for region, trials in finished.items() for trial in trials)

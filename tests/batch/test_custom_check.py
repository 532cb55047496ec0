"""The checks on real lanes. tests/nights/test_checks.py has their rules."""

CODE = """
def train(config, data):
    report(config["x"], saved="a model")

def predict(model, data):
    import pyarrow as pa
    return pa.table({"units": [float("nan") if data.subset["region"] == "apac" else 1.0]})

def custom(data):
    assert data.subset["region"] != "emea", "its prices are missing"
"""


def test_the_custom_check_and_the_forecast_s_measures_reach_the_batch_from_a_host(make_workspace):
    workspace = make_workspace()
    workspace.set_sales({"amer": [1], "apac": [2], "emea": [3]})
    workspace.write_fleet(CODE, trials=1, predict="predict", checks="sf.Checks(custom=custom)")

    state = workspace.run(predict_to=str(workspace.folder / "forecasts"))

    found = {each.subset["region"]: (each.state, each.forecast.state) for each in state.subsets}
    assert found == {"amer": ("done", "done"), "apac": ("done", "suspect"), "emea": ("suspect", "suspect")}
    assert "region=emea: AssertionError: its prices are missing" in state.objections[1].message

"""From a schedule to a table in the warehouse, with no other code than the fleet's file."""

from tests.deploy.conftest import POOL
from tests.support.forecasts import read_forecasts
from tests.support.waiting import wait_until
from tests.support.workspace import Workspace

CODE = """
import pyarrow as pa

def train(config, data):
    report(config["x"], saved=data.table()["units"][0])

def predict(model, data):
    return pa.table({"units": [int((model.path / "saved").read_text())]})
"""
TARGET = "snowflake:db.public.forecasts"


def test_a_schedule_trains_promotes_and_predicts_and_a_remote_predict_names_the_subset_without_a_model(
    tmp_path, server, worker, head, warehouse, command
):
    workspace = Workspace(tmp_path, cluster={"address": head.url}, source={"snowflake": "test"}, limits={"sweeps": 1})
    workspace.write_fleet(CODE, name="whole", subsets=[{"region": "emea"}], trials=1, predict="predict")
    command(workspace, "deploy", "fleet.py", "--pool", POOL, "--cron", "0 2 * * 0", "--predict-to", TARGET)

    run = wait_until(lambda: server.runs_of("whole"))[0]
    server.bring_forward(run)
    assert server.ended(run)["state_name"] == "Completed"
    server.ask("DELETE", f"deployments/{run['deployment_id']}")
    model, [row] = workspace.results("whole").best({"region": "emea"}).id, read_forecasts(TARGET, warehouse)
    day = run["expected_start_time"][:10]
    assert (row["region"], str(row["run_date"]), row["units"], row["model_id"]) == ("emea", day, 2, model)

    flags = ["--subset=region=emea", "--subset=region=apac", f"--param=run_date={day}", "--accept", "--json"]
    printed = command(workspace, "predict", "fleet.py", "--to", TARGET, *flags, status=1).json
    assert [(each["status"], each["rows"], each["model"]) for each in printed["subsets"]] == [
        ("done", 1, model),
        ("no_model", 0, None),
    ]
    assert (printed["to"], read_forecasts(TARGET, warehouse)) == (TARGET, [row])

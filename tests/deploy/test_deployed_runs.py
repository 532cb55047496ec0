"""Runs that a real Prefect worker, or `--serve`, starts."""

import json
import os
import signal
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import yaml

from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from tests.deploy.conftest import LIMIT, POOL, SECRET
from tests.support.daemons import BIN, daemon, is_gone
from tests.support.waiting import wait_until
from tests.support.workspace import Workspace

# The second trial of emea waits until the test lets it go.
HELD = """
def train(config, data):
    note(data, key=os.environ.get("TRACKER_API_KEY"))
    if data.subset["region"] == "emea" and len(notes(data)) > 1:
        wait_for_file("go")
    if data.subset["region"] == "oops":
        raise ValueError("too few rows")
    return dict(loss=config["x"])
"""


def prefect(server, *arguments, cwd=None):
    done = subprocess.run([BIN / "prefect", *arguments], env=os.environ | server.env, cwd=cwd, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_schedule_trains_beside_a_backfill_and_outlives_the_server(tmp_path, server, worker, head, command):
    runtime_env = {"env_vars": {"TRACKER_API_KEY": "hunter2-at-deploy"}}
    workspace = Workspace(tmp_path, cluster={"address": head.address, "runtime_env": runtime_env}, limits={"sweeps": 1})
    listed = '''"select distinct region from sales where region != 'apac'"'''
    workspace.write_fleet(HELD, name="nightly", subsets=listed)
    workspace.set_sales({"emea": [1, 2, 3], "apac": [4]})
    command(workspace, "deploy", "fleet.py", "--pool", POOL, "--cron", "0 2 * * 0")
    workspace.set_sales({"emea": [1, 2, 3], "apac": [4], "new": [5]})
    workspace.write("fleet.py", "raise SystemExit('Runs must not read this file.')")

    first = wait_until(lambda: server.runs_of("nightly"))[0]
    server.bring_forward(first)
    backfill = server.trigger("nightly", subsets=[{"region": "apac"}])
    workspace.journal.wait_for(2, timeout=300, region="emea")
    assert first["auto_scheduled"]
    assert server.ended(backfill)["state_name"] == "Completed"
    assert list(server.task_states(backfill, 1)) == ["region=apac"]
    assert len(workspace.journal.read(region="apac")) == 2

    server.kill()
    (tmp_path / "go").touch()
    wait_until(lambda: len(workspace.trials("emea", "nightly")) == 2)
    server.start()
    assert server.ended(first)["state_name"] == "Completed"
    outcome = FleetRecords(workspace.store, "nightly").latest(Subset({"region": "emea"}).id)
    assert str(outcome.winner.run_date) == first["expected_start_time"][:10]
    states = server.task_states(first, 2)
    assert {name: state["name"] for name, state in states.items()} == {
        "region=emea": "Completed",
        "region=new": "Completed",
    }

    server.ask("DELETE", f"deployments/{first['deployment_id']}")
    assert [entry["key"] for entry in workspace.journal.read()] == [SECRET] * 6
    assert not server.holds("hunter2")
    assert not any(b"hunter2" in workspace.store.read_bytes(file.path) for file in workspace.store.walk("fleets"))


@pytest.mark.slow
def test_cancelled_run_gives_all_back_and_the_next_fails_only_after_doing_what_is_left(
    tmp_path, server, worker, head, command
):
    workspace = Workspace(tmp_path, ("emea", "oops"), cluster={"address": head.url}, limits={"sweeps": 1})
    workspace.write_fleet(HELD, name="cancelled", retune='"never"')
    command(workspace, "deploy", "fleet.py", "--pool", POOL)

    run = server.trigger("cancelled", subsets=[{"region": "emea"}])
    held = workspace.journal.wait_for(2, timeout=240, region="emea")[-1]
    wait_until(lambda: [each["state_type"] for each in server.task_runs(run)] == ["RUNNING"])
    assert head.open_groups()
    server.cancel(run)
    wait_until(lambda: is_gone(held["pid"]) and not head.open_groups())
    assert server.ended(run)["state_type"] == "CANCELLED"
    assert head.last_job_ended("cancelled")["status"] == "STOPPED"
    assert server.task_states(run, 1)["region=emea"]["type"] == "CANCELLED"
    [kept] = workspace.trials("emea", "cancelled")

    (tmp_path / "go").touch()
    run = server.ended(server.trigger("cancelled"))
    assert run["state_type"] == "FAILED"
    assert run["state"]["message"].startswith('1 of 2 subsets of "cancelled" failed.')
    states, artifacts = server.task_states(run, 2), server.artifacts(run)
    assert (states["region=emea"]["type"], states["region=oops"]["type"]) == ("COMPLETED", "FAILED")
    assert "too few rows" in states["region=oops"]["message"]
    assert not server.holds("NoneType: None")
    assert artifacts["progress"]["data"] == 100
    winners = {row["subset"]: row for row in json.loads(artifacts["winners"]["data"])}
    best = workspace.results("cancelled").best({"region": "emea"})
    assert winners["region=emea"]["score"] == best.score
    assert winners["region=emea"]["winner or error"] == f"x={best.config['x']:.4g}"
    assert winners["region=oops"]["winner or error"] == "ValueError: too few rows"
    assert "sweepfleet report cancelled --store" in artifacts["winners"]["description"]
    assert workspace.trials("emea", "cancelled")[0] == kept
    assert len(workspace.journal.read(region="emea")) == 3
    assert head.last_job_ended("cancelled")["driver_exit_code"] == 1

    workspace.set_sales({"emea": [9]})
    # An earlier date would make it a backtest, which changes no winner.
    params = {"run_date": str(datetime.now(UTC).date() + timedelta(1))}
    run = server.trigger("cancelled", subsets=[{"region": "emea"}], params=params)
    assert server.ended(run)["state_type"] == "COMPLETED"
    refit = workspace.results("cancelled").best({"region": "emea"})
    assert (refit.work, refit.trials, refit.params) == ("refit", 1, params)


@pytest.mark.slow
def test_served_deployment_runs_without_a_pool(tmp_path, server, worker, command):
    workspace = Workspace(tmp_path)
    workspace.write_fleet(name="served")
    made = command(workspace, "deploy", "fleet.py", "--pool", POOL, "--cron", "0 2 * * *", "--json").json["id"]
    [schedule] = server.deployment("served")["schedules"]
    server.ask("PATCH", f"deployments/{made}/schedules/{schedule['id']}", parameters={"force": True})
    server.ask("PATCH", f"deployments/{made}", **LIMIT)
    serve = ["sweepfleet", "deploy", "fleet.py", "--serve", "--cron", "0 2 * * *"]

    with daemon(serve, tmp_path / "serve.log", server.env | {"PREFECT_RUNNER_POLL_FREQUENCY": "1"}) as process:
        wait_until(lambda: "Serving" in (tmp_path / "serve.log").read_text() or process.poll() is not None)
        assert server.deployment("served")["work_pool_name"] is None
        run = server.ended(server.trigger("served", subsets=[{"region": "nowhere"}]))
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0

    assert "is not listed by the fleet" in server.task_states(run, 1)["region=nowhere"]["message"]
    left = server.deployment("served")
    assert (left["paused"], left["global_concurrency_limit"]["limit"]) == (True, 3)
    assert left["concurrency_options"]["collision_strategy"] == "CANCEL_NEW"
    assert [each["parameters"] for each in left["schedules"]] == [{"force": True}]
    command(workspace, "deploy", "fleet.py", "--pool", POOL)
    assert not server.deployment("served")["paused"]


def test_example_prefect_yaml_runs_the_fleet_in_the_pulled_code(tmp_path, server, worker):
    workspace = Workspace(tmp_path)
    workspace.write_fleet(name="demand").rename(tmp_path / "demand.py")
    example = yaml.safe_load((Path(__file__).parents[2] / "examples" / "prefect.yaml").read_text())
    example["pull"] = [{"prefect.deployments.steps.set_working_directory": {"directory": str(tmp_path)}}]
    example["deployments"][0]["schedules"][0]["active"] = False
    workspace.write("prefect.yaml", yaml.safe_dump(example))

    prefect(server, "--no-prompt", "deploy", "--all", cwd=tmp_path)
    run = server.ended(server.trigger("demand", subsets=[{"regoin": "emea"}]))

    assert run["state_type"] == "FAILED"
    assert run["state"]["message"].endswith('this fleet\'s keys are region. Did you mean "region"?')
    assert wait_until(lambda: server.errors(run)) == [run["state"]["message"]]

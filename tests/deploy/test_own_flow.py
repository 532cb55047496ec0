"""Batches that are started by hand, with a Prefect server to watch them."""

import os
import signal
import subprocess
import sys

import pytest

from tests.deploy.test_remote import SLOW_AFTER_ONE, last_batch
from tests.support.daemons import descendants, is_gone
from tests.support.waiting import wait_until
from tests.support.workspace import Workspace, finish_command

PIPELINE = """
import os
import sweepfleet as sf
from prefect import flow, task

@task
def choose():
    return [{"region": "emea"}]

@task
def publish(result):
    print("published", result.subsets[0].status, result.subsets[0].trials)

@flow(flow_run_name="pipeline")
def pipeline():
    publish(sf.run("fleet.py", subsets=choose()))

pipeline()
"""


@pytest.mark.slow
def test_run_that_is_cancelled_in_prefect_is_finished_inside_the_users_flow(tmp_path, server, head, monkeypatch):
    workspace = Workspace(tmp_path, ["emea"], cluster={"address": head.address})
    workspace.write_fleet(SLOW_AFTER_ONE, name="by-hand")
    process = workspace.start("run", "fleet.py", "--json", env=server.env)
    held = workspace.journal.wait_for(2)[-1]
    [run] = wait_until(lambda: [each for each in server.runs_named("by-hand-") if each["state_type"] == "RUNNING"])

    server.cancel(run)
    printed = finish_command(process, 130)

    assert printed.json["error"].startswith("Cancelled in Prefect.")
    assert server.ended(run)["state_type"] == "CANCELLED"
    wait_until(lambda: is_gone(held["pid"]) and not head.open_groups())

    (tmp_path / "go").touch()
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    done = subprocess.run([sys.executable, workspace.write("pipeline.py", PIPELINE)], cwd=tmp_path, capture_output=True)

    assert b"published done 2" in done.stdout, done.stderr
    assert len(workspace.journal.read()) == 3
    [pipeline], subflow = server.runs_named("pipeline"), server.runs_named("by-hand-")[-1]
    assert server.ask("GET", f"task_runs/{subflow['parent_task_run_id']}")["flow_run_id"] == pipeline["id"]
    assert (pipeline["state_type"], subflow["state_type"]) == ("COMPLETED", "COMPLETED")
    assert list(server.task_states(subflow, 1)) == ["region=emea"]


def test_sigterm_to_the_process_group_ends_the_ray_that_the_run_started(tmp_path, server):
    workspace = Workspace(tmp_path, ["emea"])
    workspace.write_fleet(SLOW_AFTER_ONE, name="terminated")
    process = workspace.start("run", "fleet.py", env=server.env)
    workspace.journal.wait_for(2)
    wait_until(lambda: [each for each in server.runs_named("terminated-") if each["state_type"] == "RUNNING"])
    started = descendants(process.pid)

    os.killpg(process.pid, signal.SIGTERM)
    printed = finish_command(process, 130)

    assert "Traceback" not in printed.err
    wait_until(lambda: all(is_gone(each.pid) for each in started))
    assert len(workspace.trials("emea", "terminated")) == 1
    # A batch whose Ray had died of the same signal would have hung, and left its state unfinished.
    assert last_batch(workspace, "terminated").ended

"""Batches that are submitted through Ray's Jobs API."""

import os
import signal
from unittest import mock

import httpx
import pytest

from sweepfleet import SweepfleetError
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.remote import job_request
from tests.support.daemons import is_gone
from tests.support.waiting import free_port, wait_until
from tests.support.workspace import Workspace, finish_command

SLOW_AFTER_ONE = """
def train(config, data):
    note(data)
    if len(notes(data)) > 1:
        wait_for_file("go")
    return dict(loss=config["x"])
"""


def last_batch(workspace, name):
    records = FleetRecords(workspace.store, name)
    return records.batch(records.store.names(f"{records.folder}/batches")[-1].removesuffix(".json"))


def test_job_uses_the_heads_login_and_its_own_libraries_and_a_failed_subset_gives_status_1(
    tmp_path, server, head, warehouse
):
    (tmp_path / "libraries").mkdir()
    (tmp_path / "libraries" / "boosting.py").write_text("LOSS = 0.25")
    variables = {"PYTHONPATH": str(tmp_path / "libraries"), "TRACKER_API_KEY": "hunter2"}
    cluster = {"address": head.url, "runtime_env": {"env_vars": variables}, "prices": {"3-CPU node": 5}}
    workspace = Workspace(tmp_path / "project", cluster=cluster, source={"snowflake": "test"}, limits={"sweeps": 1})
    workspace.write("src/shop/checks.py", "def check(region):\n    assert region != 'apac', 'too few rows'")
    code = """
        from shop.checks import check

        def train(config, data):
            import boosting
            note(data, key=os.environ["TRACKER_API_KEY"])
            check(data.subset["region"])
            return dict(loss=boosting.LOSS)
    """
    workspace.write_fleet(code, name="remote").rename(workspace.write("fleets/demand.py", ""))
    workspace.write("some.csv", "region\napac\n")
    no_login = server.env | {"SNOWFLAKE_HOME": str(tmp_path), "RAY_ADDRESS": f"http://127.0.0.1:{free_port()}"}

    flags = ["--subset", "region=emea", "--subsets-file", "some.csv", "--json"]
    printed = workspace.cli("run", "fleets.demand:fleet", *flags, env=no_login, status=1)

    emea, apac = printed.json["subsets"]
    assert (emea["status"], emea["score"], emea["trials"], emea["pulled"]) == ("done", 0.25, 2, True)
    assert (apac["status"], "too few rows" in apac["error"]) == ("failed", True)
    assert {entry["key"] for entry in workspace.journal.read()} == {"hunter2"}
    batch = last_batch(workspace, "remote")
    assert (batch.cost.unit, all(each.cost > 0 for each in batch.subsets)) == ("currency", True)
    assert head.last_job_ended("remote")["status"] == "FAILED"
    assert workspace.store.names("jobs") == []
    assert not any(b"hunter2" in workspace.store.read_bytes(file.path) for file in workspace.store.walk("fleets"))
    assert "hunter2" not in printed.out + printed.err


@pytest.mark.slow
def test_job_ends_when_its_caller_falls_silent(tmp_path, head, monkeypatch):
    workspace = Workspace(tmp_path, ["emea"], cluster={"address": head.url})
    workspace.write_fleet(SLOW_AFTER_ONE, name="silent")
    monkeypatch.setattr(job_request, "CALLER_SILENCE_SECONDS", 6.0)

    with workspace.running() as batch:
        held = workspace.journal.wait_for(2)[-1]
        wait_until(lambda: batch.state().subsets[0].trials == 1)
        # The tunnel to the Jobs API drops, and the caller's heartbeat no longer reaches the store.
        monkeypatch.setattr(httpx, "request", mock.Mock(side_effect=httpx.ConnectError("refused")))
        monkeypatch.setattr(type(workspace.store), "replace", lambda *_, **__: None)
        assert batch.wait(180)
        with pytest.raises(SweepfleetError, match="no longer heard from this process"):
            batch.raise_if_broken()

    wait_until(lambda: is_gone(held["pid"]) and not head.open_groups())
    assert len(workspace.trials("emea", "silent")) == 1


@pytest.mark.slow
def test_job_that_is_killed_gives_status_1_and_is_not_left_as_running(tmp_path, head, command):
    workspace = Workspace(tmp_path, cluster={"address": head.url})
    code = """
        def train(config, data):
            os.kill(JOB, signal.SIGKILL)
            wait_for_file("go")

        JOB = os.getpid()
    """
    workspace.write_fleet(code, name="killed")

    printed = command(workspace, "run", "fleet.py", "--subset", "region=emea", "--json", status=1)

    assert f"The Ray job {head.jobs('killed')[0]['submission_id']} failed" in printed.json["error"]
    assert [each["status"] for each in printed.json["subsets"]] == ["not_run"]
    assert last_batch(workspace, "killed").ended
    wait_until(lambda: not head.open_groups())


def test_ctrl_c_stops_the_job_and_aborts_its_query(tmp_path, server, head, warehouse):
    workspace = Workspace(tmp_path, cluster={"address": head.url}, source={"snowflake": "test"})
    workspace.write_fleet(name="interrupted", subsets='[{"region": "emea"}]')
    warehouse.reset()
    warehouse.slow(600)
    process = workspace.start("run", "fleet.py", env=server.env)
    try:
        wait_until(lambda: [query.status for query in warehouse.queries()] == ["running"])
        os.killpg(process.pid, signal.SIGINT)
        printed = finish_command(process, 130)
        wait_until(lambda: [query.status for query in warehouse.queries()] == ["aborted"])
    finally:
        process.kill()
        warehouse.reset()

    assert "Traceback" not in printed.err
    assert head.last_job_ended("interrupted")["status"] == "STOPPED"
    assert last_batch(workspace, "interrupted").cancelled


def test_wrong_token_and_wrong_address_each_give_one_message(tmp_path, head, server, command, monkeypatch):
    workspace = Workspace(tmp_path)
    workspace.write_fleet(name="refused")

    def refusal(address):
        workspace.configure(cluster={"address": address})
        [line] = command(workspace, "run", "fleet.py", status=2).err.splitlines()
        return line

    assert "cannot be reached" in refusal(f"http://127.0.0.1:{free_port()}")
    assert "swordfish" not in refusal(head.url.replace("//", "//me:swordfish@"))
    monkeypatch.setenv("RAY_AUTH_TOKEN", "0" * 32)
    assert "refused the token. Set RAY_AUTH_TOKEN" in refusal(head.url)
    assert head.jobs("refused") == []


def other_release(folder):
    """A runtime environment in which sweepfleet says that it is another release."""
    (folder / "sweepfleet-9.9.dist-info").mkdir(parents=True)
    (folder / "sweepfleet-9.9.dist-info" / "METADATA").write_text("Name: sweepfleet\nVersion: 9.9\n")
    return {"env_vars": {"PYTHONPATH": str(folder)}}


@pytest.mark.parametrize(("way", "machine"), [("url", "the cluster's head"), ("address", "node")])
def test_other_version_and_unshared_folder_are_refused_before_any_work(tmp_path, head, command, way, machine):
    workspace = Workspace(tmp_path / "project")
    workspace.write_fleet(SLOW_AFTER_ONE, name="unfit")

    workspace.configure(cluster={"address": getattr(head, way), "runtime_env": other_release(tmp_path / "site")})
    [version] = command(workspace, "run", "fleet.py", status=2).err.splitlines()
    # This path leads to another folder in each process, as a local path does on each machine.
    workspace.configure(cluster={"runtime_env": {}}, store="/proc/self/cwd/store")
    [folder] = command(workspace, "run", "fleet.py", status=2).err.splitlines()

    assert f"here, and 9.9 on {machine}" in version
    assert f"/proc/self/cwd/store is a folder that is not shared with {machine}" in folder
    assert not workspace.journal.read()
    assert not list(workspace.folder.rglob("snapshots"))

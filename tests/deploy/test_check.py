"""`check` against a Ray head, a warehouse and a Prefect server."""

from unittest import mock

import pytest

from sweepfleet.cache.sources import SnowflakeSource, SourceError
from sweepfleet.orchestrator.lanes.tune_adapter import releases, self_test
from sweepfleet.orchestrator.remote import job
from tests.deploy.conftest import POOL
from tests.deploy.test_remote import other_release
from tests.support.findings import Findings
from tests.support.waiting import free_port
from tests.support.warehouse import PASSWORD
from tests.support.workspace import Workspace

# This path leads to another folder in each process, as a local path does on each machine.
UNSHARED = "/proc/self/cwd/store"


@pytest.fixture
def workspace(tmp_path):
    made = Workspace(tmp_path / "project", cluster={"address": f"127.0.0.1:{free_port()}"})
    made.write_fleet(name="checked")
    return made


@pytest.fixture
def check(workspace, command):
    def run(*flags, status=2, **options):
        return Findings(command(workspace, "check", "fleet.py", "--json", *flags, status=status, **options))

    return run


def test_all_is_well_behind_a_jobs_api_where_only_the_head_can_sign_in(workspace, check, head, worker):
    workspace.configure(cluster={"address": head.url}, source={"snowflake": "test"})
    workspace.write("model.py", "def fit(config, data):\n    return dict(loss=1)")
    workspace.write_fleet("from model import fit as train", name="checked")

    found = check("--nodes", "--pool", POOL, status=0)

    passed = found.having("ok")
    assert len(passed) == len(found.document["checks"]), found.printed
    assert "account FAKESNOW" in passed["source: sign-in"]
    assert passed["source: queries"] == "3 subsets, with the columns region (string), units (int64)."
    assert {"store: seen from nodes", "cluster: job", "nodes: 3-CPU node: import", "prefect: worker"} <= passed.keys()
    assert [file.path for file in workspace.store.walk("jobs") + workspace.store.walk("leases")] == []


def test_a_jobs_api_that_refuses_the_token(workspace, check, head, monkeypatch):
    workspace.configure(cluster={"address": head.url})
    monkeypatch.setenv("RAY_AUTH_TOKEN", "0" * 32)

    found = check()

    assert list(found.having("fault")) == ["cluster: token"]
    assert found.having("skipped")["source: sign-in"] == 'Needs "cluster: token".'
    assert "0" * 32 not in found.printed


def test_the_dashboard_s_port_without_http(workspace, check, head):
    workspace.configure(cluster={"address": head.url.removeprefix("http://")})

    assert f'write "{head.url}"' in check().fault("cluster: address")


def test_a_cluster_to_join_that_runs_another_ray(workspace, check, head):
    workspace.configure(cluster={"address": head.address})

    with mock.patch("ray.__version__", "2.0.0"):
        found = check()

    assert list(found.having("fault")) == ["cluster: versions"]
    assert "Ray: 2.0.0" in found.fault("cluster: versions")


def test_a_head_without_sweepfleet(workspace, check, head):
    workspace.configure(cluster={"address": head.url})

    with mock.patch("sweepfleet.orchestrator.checks.on_head.__name__", "sweepfleet_not_installed.on_head"):
        assert "has no sweepfleet" in check().fault("cluster: job")


def test_a_head_with_another_python(workspace, check, head):
    workspace.configure(cluster={"address": head.url})

    with mock.patch.object(job, "versions", return_value=job.versions() | {"Python": "3.9"}):
        found = check()

    assert list(found.having("fault")) == ["cluster: versions"]
    assert "Python is 3.9 here" in found.fault("cluster: versions")


def test_a_node_with_another_sweepfleet(workspace, check, head, tmp_path):
    workspace.configure(cluster={"address": head.address, "runtime_env": other_release(tmp_path / "site")})

    found = check()

    assert list(found.having("fault")) == ["cluster: versions"]
    assert "here, and 9.9 on node" in found.fault("cluster: versions")
    assert "cluster: lane fits" in found.having("ok")


def test_a_newer_ray_that_fails_the_self_test(workspace, check, head):
    workspace.configure(cluster={"address": head.address})

    with mock.patch.object(releases, "NEWEST", (2, 0)), mock.patch.object(self_test, "fault", return_value="it hung"):
        found = check()

    assert list(found.having("fault")) == ["cluster: Tune"]
    assert "it hung" in found.fault("cluster: Tune")


def test_a_folder_that_the_head_does_not_share(workspace, check, head):
    workspace.configure(cluster={"address": head.url}, store=UNSHARED)

    found = check()

    assert list(found.having("fault")) == ["store: seen from nodes"]
    assert "not shared with the cluster's head" in found.fault("store: seen from nodes")
    assert "cluster: versions" in found.having("ok")


@pytest.fixture
def snowflake(workspace, warehouse, monkeypatch):
    workspace.configure(source={"snowflake": "test"})
    for name, value in warehouse.env.items():
        monkeypatch.setenv(name, value)
    warehouse.reset()
    yield warehouse
    warehouse.reset()


def test_a_zone_that_nobody_chose_and_a_wrong_column_are_found_without_a_pull(workspace, check, snowflake):
    workspace.write_fleet(query='"select unitz, current_date as day from sales where region = :region"')

    found = check()

    assert "current_date, and Snowflake runs it in America/Los_Angeles" in found.having("warning")["source: time zone"]
    assert "The query fails" in found.fault("source: queries")
    assert [query.sql.endswith("limit 0") for query in snowflake.queries() if "unitz" in query.sql] == [True]


def test_a_zone_that_cannot_be_asked_for(check, snowflake):
    with mock.patch.object(SnowflakeSource, "time_zone", side_effect=SourceError("Snowflake could not run it.")):
        found = check()

    assert found.fault("source: time zone") == "Snowflake could not run it."
    assert "source: queries" in found.having("ok")


def test_a_warehouse_that_refuses_the_sign_in_is_asked_once(check, snowflake):
    snowflake.refuse_logins()

    found = check()

    assert len(snowflake.logins()) == 1
    assert "Check its account, user, role and key" in found.fault("source: sign-in")
    assert PASSWORD not in found.printed


def test_a_prefect_server_that_is_down(check):
    found = check(api=f"http://me:swordfish@127.0.0.1:{free_port()}/api")

    assert "correct PREFECT_API_URL" in found.fault("prefect: server")
    assert "swordfish" not in found.printed


def test_a_pool_that_is_missing_then_unattended_then_paused(workspace, check, command, server):
    assert "--pool" in check().having("skipped")["prefect: pool"]
    assert "prefect work-pool create" in check("--pool", "lonely").fault("prefect: pool")

    server.ask("POST", "work_pools/", name="lonely", type="process")
    workspace.write_fleet(name="lonely")
    command(workspace, "deploy", "fleet.py", "--pool", "lonely")
    assert "prefect worker start --pool lonely" in check().fault("prefect: worker")

    server.ask("PATCH", "work_pools/lonely/queues/default", is_paused=True)
    assert "prefect work-queue resume default" in check().fault("prefect: pool")

    server.ask("PATCH", "work_pools/lonely", is_paused=True)
    assert "prefect work-pool resume lonely" in check().fault("prefect: pool")

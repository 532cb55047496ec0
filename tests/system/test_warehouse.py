"""Whole batches from fakesnow, through the real connector."""

import os
from collections import Counter
from unittest import mock

import pytest

from sweepfleet import SweepfleetError
from sweepfleet.orchestrator.journal.batches import BatchState
from tests.support.cluster import open_groups, ray_cluster
from tests.support.waiting import wait_until
from tests.support.warehouse import PASSWORD
from tests.support.warehouse import warehouse as start_warehouse
from tests.support.workspace import Workspace, finish, finish_command

REGIONS = ["amer", "apac", "emea", "O'Hare"]
CODE = """
def train(config, data):
    note(data, units=sorted(data.table()["units"].to_pylist()))
    while len({entry["node"] for entry in map(json.loads, Path(__file__).with_name("journal.log").open())}) < 2:
        time.sleep(0.05)
    report(config["x"], saved=data.subset["region"])
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, s3_server):
    with start_warehouse(tmp_path_factory.mktemp("warehouse")) as started, mock.patch.dict(os.environ, started.env):
        started.execute("create table sales (region varchar, units integer)")
        for number, region in enumerate(REGIONS):
            quoted = region.replace("'", "''")
            started.execute(f"insert into sales values ('{quoted}', {number}), ('{quoted}', 10)")
        yield started


@pytest.fixture(scope="module")
def cluster(server):
    with ray_cluster({"cpu": 1}, {"cpu": 1}, {"cpu": 0, "resources": {"pull": 4}}, forked=True) as nodes:
        yield nodes


@pytest.fixture
def warehouse(server):
    server.reset()
    return server


@pytest.fixture
def make_workspace(tmp_path, s3_server, cluster):
    store = s3_server.new_store_url()

    def make(name="project", joined=True, **settings):
        place = {
            "store": store,
            "source": {"snowflake": "test"},
            "cluster": {"address": cluster.address} if joined else {},
        }
        return Workspace(tmp_path / name, **place, **settings)

    return make


def pulls(warehouse, status=None):
    queries = (query for query in warehouse.queries() if status in (None, query.status))
    return Counter(query.tag["subset"] for query in queries if "subset" in query.tag)


def test_a_fleet_runs_from_the_warehouse_to_s3_on_two_nodes(warehouse, make_workspace):
    workspace = make_workspace(limits={"pulls": 2})
    workspace.write_fleet(CODE)
    warehouse.slow(300, matching="units")

    with workspace.running() as batch:
        wait_until(lambda: pulls(warehouse, "running").total() == 2)
        assert not batch.wait(1)
        assert (pulls(warehouse).total(), batch.state().lanes, open_groups()) == (2, (), [])
        warehouse.slow(0)
        assert finish(batch).counts() == {"done": 4}

    assert pulls(warehouse) == {f"region={region}": 1 for region in REGIONS}
    for number, region in enumerate(REGIONS):
        first, second = workspace.journal.read(region=region)
        assert first["units"] == second["units"] == [number, 10]
        assert first["node"] == second["node"]
        assert workspace.saved(region) == region
    store = workspace.store
    assert not any(PASSWORD.encode() in store.read_bytes(file.path) for file in store.walk(""))


def test_small_subsets_are_pulled_together_on_the_node_for_pulls(warehouse, make_workspace):
    workspace = make_workspace(limits={"sweeps": 1})
    subsets = [{"region": region} for region in ("O'Hare", *map(str, range(10)))]
    code = "def train(config, data):\n    report(0, saved=sorted(data.table()['units'].to_pylist()))"
    workspace.write_fleet(code, subsets=subsets, trials=1)

    assert workspace.run().counts() == {"done": 1, "empty": 10}
    assert (pulls(warehouse), workspace.saved("O'Hare")) == ({}, "[3, 10]")
    assert len(warehouse.queries()) == 5

    assert workspace.run(subsets=subsets[:1], refresh=True).counts() == {"unchanged": 1}
    assert pulls(warehouse) == {"region=O'Hare": 1}


@pytest.mark.slow
def test_two_clusters_on_one_store_send_one_query_per_subset(warehouse, make_workspace):
    workspaces = [make_workspace("joined"), make_workspace("embedded", joined=False)]
    for name, workspace in zip(("demand", "supply"), workspaces, strict=True):
        workspace.configure(limits={"sweeps": 1})
        workspace.write_fleet(name=name, subsets=[{"region": region} for region in REGIONS])
    warehouse.slow(300, matching="units")

    batches = [workspace.start_without_prefect() for workspace in workspaces]
    wait_until(lambda: all(workspace.store.names(f"fleets/{name}/batches") for name in ("demand", "supply")))
    warehouse.slow(0)
    states = [BatchState.model_validate_json(finish_command(batch).out) for batch in batches]

    assert [state.counts() for state in states] == [{"done": 4}] * 2
    assert pulls(warehouse) == {f"region={region}": 1 for region in REGIONS}


def test_a_refused_login_stops_the_batch_at_once(warehouse, make_workspace):
    workspace = make_workspace(limits={"pulls": 1})
    workspace.write_fleet(subsets=[{"region": str(n)} for n in range(20)])
    warehouse.refuse_logins()

    with pytest.raises(SweepfleetError, match="Signing in to Snowflake") as refusal:
        workspace.run()

    assert len(warehouse.logins()) <= 2
    assert PASSWORD not in str(refusal.value)


@pytest.mark.parametrize("count", [1, 20])
def test_an_unknown_table_is_bad_input_and_is_not_tried_for_every_subset(warehouse, make_workspace, count):
    workspace = make_workspace(limits={"pulls": 1})
    subsets = [{"region": str(n)} for n in range(count)]
    workspace.write_fleet(query='"select * from sails where region = :region"', subsets=subsets)

    with pytest.raises(SweepfleetError, match=r"(?i)sails"):
        workspace.run()

    assert len(warehouse.queries()) <= 10


def test_cancelling_aborts_a_query_on_the_node_for_pulls(warehouse, make_workspace):
    workspace = make_workspace()
    workspace.write_fleet(subsets=[{"region": "emea"}])
    warehouse.slow(300, matching="units")

    with workspace.running():
        wait_until(lambda: pulls(warehouse, "running"))

    assert pulls(warehouse, "aborted") == {"region=emea": 1}

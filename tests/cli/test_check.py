"""The lines of `check` that need no cluster. Here it is down, which also shows that the others go on."""

import os
import threading
from pathlib import Path
from unittest import mock

import pytest

from sweepfleet.cache.store.backends import Folder
from sweepfleet.orchestrator.checks.checklist import Checklist, Line
from tests.support.findings import Findings
from tests.support.waiting import free_port

CLUSTER_YAML = """
    max_workers: 3
    available_node_types: {small: {resources: {CPU: 4}}}
"""


@pytest.fixture
def check(workspace, command):
    workspace.configure(cluster={"address": f"127.0.0.1:{free_port()}"})
    workspace.write_fleet()
    return lambda *flags: Findings(command("check", "fleet.py", "--json", *flags, status=2))


def test_a_cluster_that_is_down_costs_only_the_lines_that_need_it(check, workspace):
    found = check("--nodes")

    assert list(found.having("fault")) == ["cluster: address"]
    assert "Start the cluster" in found.fault("cluster: address")
    needing = {name for name, why in found.having("skipped").items() if why == 'Needs "cluster: address".'}
    assert needing == {
        "store: seen from nodes",
        "cluster: token",
        "cluster: versions",
        "cluster: Tune",
        "cluster: lane fits",
        "nodes: start",
    }
    assert found.having("ok")["source: queries"] == "2 subsets, with the columns region (string), units (int64)."
    assert "PREFECT_API_URL is not set" in found.having("skipped")["prefect: server"]
    assert [file.path for file in workspace.store.walk("")] == ["format.json"]
    assert (found.document["fleet"], found.document["ok"]) == ("demand", False)
    assert list(found.document) == ["fleet", "ok", "checks"]
    assert list(found.document["checks"][0]) == ["part", "check", "status", "message"]


def test_the_terminal_gets_a_line_for_each_and_a_sum(check, command):
    lines = [" ".join(line.split()) for line in command("check", "fleet.py", status=2).out.splitlines()]

    assert "exclusive create ok Of two writers of one file, the second is refused." in lines
    assert [line for line in lines if line.startswith("cluster address fault Nothing answers at")]
    assert lines[-1] == "Found 1 fault and 0 warnings. Mend each fault, and check again."


def test_ctrl_c_shows_what_was_found_so_far(check, workspace, command):
    workspace.write_fleet("raise KeyboardInterrupt")

    printed = command("check", "fleet.py", status=130)

    assert printed.out.split()[:3] == ["fleet", "settings", "ok"]
    assert "the other lines were not tried" in printed.err


def test_a_mistyped_file_is_refused_before_anything_is_tried(check, command):
    assert 'Did you mean "fleet.py"' in command("check", "flete.py", status=2).err


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"limits": {"sweps": 1}}, 'Did you mean "limits.sweeps"'),
        ({"cluster": {"config": "lost.yaml"}}, "lost.yaml cannot be read"),
        ({"store": "s3://me:swordfish@bucket/store"}, "holds a password"),
        ({"cluster": {"address": "http://me:swordfish@127.0.0.1:1"}}, "has a login in it"),
    ],
)
def test_bad_settings_are_named_without_their_secrets(check, workspace, settings, expected):
    workspace.configure(**settings)

    found = check()

    assert expected in found.fault("fleet: settings")
    assert "swordfish" not in found.printed


def test_a_fleet_that_does_not_load_shows_no_secret_and_the_store_is_still_tried(check, workspace, monkeypatch):
    monkeypatch.setenv("TRACKER_TOKEN", "swordfish")
    workspace.configure(cluster={"runtime_env": {"env_vars": {"DB_PASSWORD": "hunter2"}}})
    workspace.write_fleet('raise ValueError(os.environ["TRACKER_TOKEN"] + " and hunter" + "2 are wrong")')

    found = check()

    assert "ValueError: *** and *** are wrong" in found.fault("fleet: loads")
    assert "store: exclusive create" in found.having("ok")
    assert found.having("skipped")["source: queries"] == 'Needs "fleet: loads".'


def test_code_that_cannot_be_sent(check, workspace):
    workspace.write_fleet("import threading\nLOCK = threading.Lock()\ndef train(config, data):\n    LOCK.acquire()")

    assert "cannot be sent to the cluster" in check().fault("fleet: ships")


def test_a_store_that_cannot_be_written(check, workspace):
    workspace.configure(store=str(workspace.write("a-file", "") / "store"))

    found = check()

    assert "refused" in found.fault("store: write")
    assert found.having("skipped")["store: exclusive create"] == 'Needs "store: write".'
    assert "source: decimals" in found.having("ok")


def test_a_store_whose_listings_lag(check):
    with mock.patch.object(Folder, "names", return_value=[]):
        assert "does not show at once" in check().fault("store: write")


def test_a_bucket_that_is_missing(check, workspace, s3_server):
    workspace.configure(store="s3://no-such-bucket/store")

    assert "Create its bucket" in check().fault("store: write")


def test_a_store_that_lets_two_writers_win(check):
    with mock.patch.object(os, "link", lambda source, target: Path(source).replace(target)):
        found = check()

    assert "store: write" in found.having("ok")
    assert "two writers could both win" in found.fault("store: exclusive create")


def test_a_source_that_is_not_there(check, workspace):
    workspace.configure(source={"files": "nowhere"})

    found = check()

    assert "There is no folder" in found.fault("source: sign-in")
    assert found.having("skipped")["source: decimals"] == 'Needs "source: sign-in".'


UNDERIVED = repr("select units from sales where region = :region || ''")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"subsets": '"select distinct regoin from sales"'}, "regoin"),
        ({"query": '"select unitz from sales where region = :region"'}, "unitz"),
        ({"watermark": '"select max(dayy) from sales"'}, "dayy"),
        ({"tables": '{"all": "select unitz from sales"}'}, 'The table "all" fails'),
        ({"scan": '"select region, unitz from sales"'}, "scan fails"),
        ({"query": UNDERIVED, "scan": '"select units from sales"'}, 'no column "region", which is a key'),
        ({"query": UNDERIVED, "scan": '"select region from sales"'}, 'no column "units"'),
        ({"predict": "train", "predict_query": '"select unitz from sales"'}, "predict_query fails"),
        ({"predict": "train", "predict_query": '"select :day"'}, "predict_query uses :day"),
        (
            {"predict": "train", "predict_query": '"select 1 as n"', "predict_scan": '"select 1.5::double as n"'},
            "`predict_scan` does not give the rows that `predict_query` gives",
        ),
    ],
)
def test_a_query_with_a_wrong_column(check, workspace, arguments, expected):
    workspace.write_fleet(**arguments)

    assert expected in check().fault("source: queries")


def test_a_query_gets_its_params_and_its_decimals_are_named(check, workspace):
    query = "select units::decimal(10, 2) as price from sales where region = :region and units > :least; -- why"
    workspace.write_fleet(query=repr(query))

    assert "--param least=VALUE" in check().fault("source: queries")
    assert "price::double" in check("--param", "least=1").having("warning")["source: decimals"]


@pytest.mark.parametrize("address", ["127.0.0.1:{}", "http://127.0.0.1:{}"])
def test_a_lane_is_held_against_the_config_of_a_cluster_that_is_down(check, workspace, address):
    workspace.write("cluster.yaml", CLUSTER_YAML)
    workspace.configure(cluster={"address": address.format(free_port()), "config": "cluster.yaml"})
    assert "At most 12 sweeps" in check().having("ok")["cluster: lane fits"]

    workspace.write_fleet(resources="sf.Resources(cpu=5)")
    assert "Set cpu=4" in check().fault("cluster: lane fits")


def test_a_part_that_never_answers_is_a_fault_and_is_told_to_stop():
    checklist, line, stopped = Checklist(), Line("store", "write"), threading.Event()

    assert not checklist.attempt(line, lambda cancel: cancel.wait() and stopped.set(), seconds=0.01)

    assert "There was no answer" in checklist.findings[line].message
    assert stopped.wait(60)

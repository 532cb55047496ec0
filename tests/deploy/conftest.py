import logging
import signal
from contextlib import chdir

import pytest

from tests.support.prefect_server import prefect_server
from tests.support.ray_head import ray_head
from tests.support.warehouse import warehouse as start_warehouse
from tests.support.workspace import Printed

POOL = "fleets"
LIMIT = {"concurrency_limit": 3, "concurrency_options": {"collision_strategy": "CANCEL_NEW"}}
SECRET = "hunter2-in-the-worker"


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with prefect_server(tmp_path_factory.mktemp("prefect")) as started:
        yield started


@pytest.fixture(scope="package")
def worker(server):
    with server.worker(POOL, {"TRACKER_API_KEY": SECRET}):
        yield


@pytest.fixture(scope="package")
def warehouse(tmp_path_factory):
    with start_warehouse(tmp_path_factory.mktemp("warehouse")) as started:
        started.execute("create table db.public.sales (region text, units int)")
        started.execute("insert into db.public.sales values ('amer', 1), ('emea', 2), ('apac', 3)")
        yield started


@pytest.fixture(scope="package")
def head(warehouse):
    """Only the head can sign in to the warehouse."""
    with ray_head(warehouse.env) as started:
        yield started


@pytest.fixture
def command(server, capfd, monkeypatch):
    """The command line in this process, in a workspace's folder and with the Prefect server."""
    from prefect.settings import PREFECT_API_URL, temporary_settings

    from sweepfleet.cli import main

    def run(workspace, *arguments, status=0, api=server.url):
        capfd.readouterr()
        with chdir(workspace.folder), temporary_settings({PREFECT_API_URL: api}):
            found = main(list(map(str, arguments)))
        printed = Printed(*capfd.readouterr())
        assert found == status, f"{printed.out}\n{printed.err}"
        return printed

    monkeypatch.setattr(logging.getLogger("sweepfleet"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("sweepfleet"), "propagate", True)
    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)

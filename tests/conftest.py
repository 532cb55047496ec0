import gc
import os
import shutil
import signal
from pathlib import Path

import pytest
from hypothesis import settings

import tests.support.isolation  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# A script's background job ignores Ctrl-C, and would hand that on to the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Only a loss of power would show that this process has not waited for the disk.
os.fsync = lambda descriptor: None


def pytest_collection_finish():
    """The garbage collector would walk the libraries' objects again and again."""
    gc.freeze()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """The modules of tests/deploy share four servers, which each process that got one of them would start again."""
    from xdist.scheduler import LoadScopeScheduling

    class Scheduling(LoadScopeScheduling):
        def _split_scope(self, nodeid):
            return "tests/deploy" if nodeid.startswith("tests/deploy/") else super()._split_scope(nodeid)

    return Scheduling(config, log)


@pytest.fixture(scope="session")
def s3_server():
    from tests.support.s3 import s3_server

    with s3_server() as server:
        yield server


@pytest.fixture(scope="session")
def snowflake_server(tmp_path_factory):
    from tests.support.warehouse import warehouse

    with warehouse(tmp_path_factory.mktemp("warehouse")) as server:
        yield server


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    """An empty store of each kind. The folder stands for EFS."""
    from sweepfleet.cache.store import Store

    is_folder = request.param == "folder"
    made = Store(str(tmp_path / "store") if is_folder else request.getfixturevalue("s3_server").new_store_url())
    made.initialise()
    return made


@pytest.fixture
def trials():
    from tests.support.no_cluster import no_cluster

    with no_cluster() as trials:
        yield trials


@pytest.fixture
def command(capfd):
    """The command line in this process, for commands that start no cluster."""
    from sweepfleet.cli import main
    from tests.support.workspace import Printed

    def run(*arguments, status=0):
        ended = main([str(each) for each in arguments])
        printed = Printed(*capfd.readouterr())
        assert status in (ended, None), f"{printed.out}\n{printed.err}"
        return printed

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def format_1(tmp_path, monkeypatch):
    """A copy of a project and its store of format 1, as the current folder."""
    folder = shutil.copytree(Path(__file__).with_name("fixtures") / "format-1", tmp_path / "project")
    monkeypatch.chdir(folder)
    return folder

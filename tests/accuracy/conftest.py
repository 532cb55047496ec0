import uuid

import pytest

from tests.accuracy.planner import Planner


@pytest.fixture
def planner(trials, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Planner(command)


@pytest.fixture(params=["files-folder", "files-table", "snowflake-folder", "snowflake-table"])
def anywhere(request, planner, monkeypatch):
    """A planner with each kind of source and of target."""
    if request.param != "files-folder":
        server = request.getfixturevalue("snowflake_server")
        server.reset()
        for name, value in (server.env | {"SNOWFLAKE_DEFAULT_CONNECTION_NAME": "test"}).items():
            monkeypatch.setenv(name, value)
    if request.param.startswith("snowflake"):
        planner.move_to(server)
    if request.param.endswith("table"):
        planner.target = f"snowflake:db.public.t{uuid.uuid4().hex}"
    return planner

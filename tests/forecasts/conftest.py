import uuid

import pytest
import tenacity

from sweepfleet.orchestrator.forecasts.snowflake import session as snowflake_session
from tests.forecasts.places import Place


@pytest.fixture
def table(snowflake_server, monkeypatch, tmp_path):
    snowflake_server.reset()
    monkeypatch.setattr(snowflake_session, "BACK_OFF", tenacity.wait_none())
    for name, value in snowflake_server.env.items():
        monkeypatch.setenv(name, value)
    return Place(f"snowflake:db.public.t{uuid.uuid4().hex}", tmp_path / "store", snowflake_server)


@pytest.fixture
def own_table(table):
    """A table that the user made."""
    table.warehouse.execute(f"create table {table.name[10:]} (region text, run_date date, units float, model_id text)")
    return table


@pytest.fixture
def folder(tmp_path):
    return Place(str(tmp_path / "forecasts"), tmp_path / "store")


@pytest.fixture
def bucket(s3_server):
    return Place(s3_server.new_store_url())


@pytest.fixture(params=["folder", "bucket", "table"])
def place(request):
    return request.getfixturevalue(request.param)

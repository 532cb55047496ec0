import os

import pytest
import tenacity

from sweepfleet.cache.sources import transfer
from tests.support.warehouse import warehouse as start_warehouse


@pytest.fixture(autouse=True)
def no_back_off(monkeypatch):
    monkeypatch.setattr(transfer, "BACK_OFF", tenacity.wait_none())


@pytest.fixture
def no_snowflake_settings(monkeypatch, tmp_path):
    """Hide the developer's own connections."""
    for name in list(os.environ):
        if name.startswith("SNOWFLAKE_") and name != "SNOWFLAKE_DISABLE_PLATFORM_DETECTION":
            monkeypatch.delenv(name)
    monkeypatch.setenv("SNOWFLAKE_HOME", str(tmp_path))


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with start_warehouse(tmp_path_factory.mktemp("warehouse")) as started:
        yield started


@pytest.fixture
def warehouse(server, monkeypatch, no_snowflake_settings):
    server.reset()
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    return server

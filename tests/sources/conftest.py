import os

import pytest
import tenacity

from sweepfleet.cache.sources import transfer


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


@pytest.fixture
def warehouse(snowflake_server, monkeypatch, no_snowflake_settings):
    snowflake_server.reset()
    for name, value in snowflake_server.env.items():
        monkeypatch.setenv(name, value)
    return snowflake_server

"""Targets through the public commands, with no cluster."""

from pathlib import Path

import pytest

from sweepfleet.orchestrator.batch.spec import Request
from sweepfleet.orchestrator.fleet.project import load_project
from sweepfleet.orchestrator.forecasts.snowflake import session
from sweepfleet.orchestrator.launch import launched
from tests.forecasts.places import as_each_reader_sees
from tests.nights.shop import Shop
from tests.support.no_cluster import no_cluster
from tests.support.waiting import wait_until

PREDICT = """
import dataclasses
import pandas as pd

def predict(model, data):
    is_first = data.subset["region"] == "amer"
    frame = pd.DataFrame(
        dict(units=[0 if is_first else 1.5], note=[math.nan if is_first else "holiday"]),
        pd.period_range("2026-04", periods=1, freq="M", name="month"),
    )
    return frame.assign(low=1) if data.params["run_date"].day == 3 else frame

fleet = dataclasses.replace(fleet, predict=predict, checks=sf.Checks(forecast=None))
"""


@pytest.fixture
def shop(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with no_cluster():
        (shop := Shop(command, ("amer", "emea"))).sell(10, 1)
        yield shop


def test_the_columns_follow_the_forecasts_from_subset_to_subset_and_night_to_night(shop):
    Path("fleet.py").write_text(Path("fleet.py").read_text() + PREDICT)

    shop.run(2, "--subset", "region=amer")
    shop.run(2, "--subset", "region=emea")
    shop.run(3)

    assert {
        slot: (str(row["month"]), row["units"], row["note"], row["low"]) for slot, row in shop.forecasts().items()
    } == {
        ("amer", 2): ("2026-04-01", 0, None, None),
        ("emea", 2): ("2026-04-01", 1.5, "holiday", None),
        ("amer", 3): ("2026-04-01", 0, None, 1),
        ("emea", 3): ("2026-04-01", 1.5, "holiday", 1),
    }
    assert {rows.shape for rows in as_each_reader_sees("forecasts")} == {(4, 7)}


def test_status_says_that_a_batch_waits_for_a_table_s_lock_and_a_cancel_ends_the_wait(shop, table, monkeypatch):
    monkeypatch.setenv("SNOWFLAKE_DEFAULT_CONNECTION_NAME", "test")
    monkeypatch.setattr(session, "QUICK", 0.2)
    table.warehouse.slow(600, matching="as target using")

    with launched(load_project("fleet.py"), Request(params={"run_date": "2026-01-02"}, predict_to=table.name)) as batch:
        wait_until(lambda: batch.state().subsets and "another session may hold" in shop.command("status", "demand").out)
        batch.cancel()
        assert batch.wait(60)

    assert (batch.state().cancelled, batch.state().error, table.rows()) == (True, None, [])
    assert "aborted" in [each.status for each in table.warehouse.queries()]

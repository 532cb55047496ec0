"""The batch's writer, without a cluster."""

import queue
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pyarrow as pa
import pytest

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.batch.executors.forecast_writer import open_writer
from sweepfleet.orchestrator.batch.loop import messages as m
from sweepfleet.orchestrator.batch.spec import Request
from sweepfleet.orchestrator.fleet.subsets import Subset
from tests.forecasts.places import DAY
from tests.support.history import History

SUBSETS = [Subset({"region": region}) for region in ("amer", "emea")]


@contextmanager
def writer(place, fleet="demand", **request):
    spec = SimpleNamespace(
        target=place.name,
        source=None,
        store=Store(place.store),
        fleet=SimpleNamespace(name=fleet),
        request=Request(**request),
        params_of=lambda _: {"run_date": DAY},
    )
    events = queue.SimpleQueue()
    with open_writer(spec, SUBSETS, events.put, threading.Event()) as opened:

        def write(position, units, as_of):
            rows, stream = pa.table({"units": [units]}), pa.BufferOutputStream()
            with pa.ipc.new_stream(stream, rows.schema) as sink:
                sink.write_table(rows)
            work = SimpleNamespace(position=position, subset=SUBSETS[position], rows=SimpleNamespace(as_of=as_of))
            opened.execute(m.WriteForecast(work, SimpleNamespace(model="m1", content=stream.getvalue().to_pybytes())))
            return events.get(timeout=60)

        yield write


def test_a_forecast_waits_for_no_other_and_its_event_says_what_became_of_it(folder):
    with writer(folder) as slow, writer(folder) as quick:
        assert quick(0, 2.0, as_of=2) == m.ForecastWritten(0)
        assert "newer rows" in slow(0, 1.0, as_of=1).kept
        assert "has text there" in slow(1, "many", as_of=1).error
    assert folder.rows("region", "units") == [("amer", 2.0)]


def test_the_store_names_the_fleet_behind_rows_that_have_no_stamp(own_table, monkeypatch):
    monkeypatch.setenv("SNOWFLAKE_DEFAULT_CONNECTION_NAME", "test")
    own_table.warehouse.execute(f"insert into {own_table.name[10:]} values ('amer', '2026-01-30', 1, 'm')")
    history = History(own_table.store)
    history.batch(to=own_table.name, params={"run_date": "2026-01-30"}).done("amer").forecast("amer").end()

    with pytest.raises(SweepfleetError, match='the fleet "demand"'), writer(own_table, fleet="other"):
        pass
    with writer(own_table) as write:
        assert write(0, 2.0, as_of=1) == m.ForecastWritten(0)

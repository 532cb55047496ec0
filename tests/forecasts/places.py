"""Targets for tests, and forecasts to put in them."""

import threading
from contextlib import closing
from datetime import date

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.cache.sources import SnowflakeSource
from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.forecasts import Author, Forecast, Outcome, open_target
from tests.support.forecasts import read_forecasts

DAY = date(2026, 1, 31)
WRITTEN = Outcome()


def forecast(region, units=(1.5,), day=DAY, model="m1", as_of=0, **more):
    return Forecast({"region": region}, {"run_date": day}, model, pa.table({"units": units, **more}), as_of)


class Place:
    """A target, which each `open` and `write` reaches as a new batch would."""

    def __init__(self, name, store="unused", warehouse=None):
        self.name, self.store, self.warehouse = name, str(store), warehouse
        self.cancel = threading.Event()

    def open(self, *forecasts, fleet="demand", witness=list, **flags):
        author = Author(fleet, **flags)
        target = open_target(self.name, author, SnowflakeSource("test"), Store(self.store), self.cancel)
        try:
            target.check([each.labels for each in forecasts], witness)
        except SweepfleetError:
            target.close()
            raise
        return target

    def write(self, *forecasts, **how):
        with closing(self.open(*forecasts, **how)) as target:
            return target.replace(forecasts)

    def rows(self, *names):
        rows = read_forecasts(self.name, self.warehouse)
        return [tuple(row[name] for name in names) for row in rows] if names else rows


def as_each_reader_sees(folder, *, but_polars=False):
    return [
        ds.dataset(folder).to_table(),
        pa.table(pd.read_parquet(folder)),
        duckdb.read_parquet(folder).to_arrow_table(),
        duckdb.read_parquet(f"{folder}/*.parquet").to_arrow_table(),
        *([] if but_polars else [pl.read_parquet(folder).to_arrow()]),
    ]

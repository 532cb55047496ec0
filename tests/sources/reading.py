"""Short ways to query a source."""

import io
import threading
from contextlib import nullcontext

import pyarrow.parquet as pq

from sweepfleet.cache.rows.parquet import pull
from sweepfleet.cache.sources import fetch
from sweepfleet.cache.sql import Query


def rows(source, sql, **values):
    return fetch(source, Query(sql, values), threading.Event(), max_rows=10_000).to_pylist()


def pulled(source, sql, **values):
    """Give what a pull reports, and the table that it wrote on its last try."""
    files = []

    def open_file():
        files.append(io.BytesIO())
        return nullcontext(files[-1])

    written = pull(source, Query(sql, values), open_file, threading.Event())
    return written, pq.read_table(files[-1])

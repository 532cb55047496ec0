"""One batch's pulls of one query, with no fleet and no cluster."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import date

import pyarrow.parquet as pq

from sweepfleet.cache.rows.request import RowsRequest
from sweepfleet.cache.rows.snapshots import Snapshots
from sweepfleet.cache.sources import FilesSource
from sweepfleet.cache.sql import Query
from sweepfleet.orchestrator.fleet.subsets import Subset


class Watched:
    """A folder of files that lists its queries. If `is_silent`, it cannot say whether a table has changed."""

    dialect = "duckdb"

    def __init__(self, folder, *, is_silent=False):
        self._files, self.queries, self.before_reading = FilesSource(folder), [], lambda query: None
        if is_silent:
            self.stamps = lambda query, keys: [None] * len(keys)
            self.last_changes = lambda statements, tag, cancel: [None] * len(statements)

    def __getattr__(self, name):
        return getattr(self._files, name)

    @contextmanager
    def read(self, query, cancel):
        self.queries.append(query.sql)
        self.before_reading(query)
        with self._files.read(query, cancel) as rows:
            yield rows


class Pulls:
    def __init__(self, store, source, sql, subsets=({},), *, params=None, place=None, run_date=date(2026, 1, 5), **how):
        self.store, self.cancel, self.subsets = store, threading.Event(), list(map(Subset, subsets))
        place = place or (lambda work: work(self.cancel))
        snapshots = Snapshots(store, source, pulls=2, place=place, cancel=self.cancel)
        self.rows = snapshots.of(RowsRequest(Query(sql, params or {}), run_date, **how), self.subsets)

    def get(self, subset):
        return (pull, False) if (pull := self.rows.at_hand(subset)) else self.rows.obtain(subset)

    def run(self):
        """Ask for every subset, as a batch does."""
        try:
            with ThreadPoolExecutor(2) as threads:
                answers = list(threads.map(self.get, self.subsets))
        finally:
            self.cancel.set()
            self.rows.close()
        self.pulls, self.pulled = [pull for pull, _ in answers], [pulled for _, pulled in answers]
        self.snapshots = [pull.snapshot for pull in self.pulls]
        return self

    def tables(self):
        return [pq.read_table(io.BytesIO(self.store.read_blob(each.file))) for each in self.snapshots]

    def column(self, name):
        return [table[name].to_pylist() for table in self.tables()]

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sweepfleet.cache.snapshots import RowsRequest, Snapshots, pull_lease
from sweepfleet.cache.sources import FilesSource, SourceError
from sweepfleet.cache.sql import Query
from tests.support.waiting import wait_until

NEED = RowsRequest(Query("select units from sales where region = :region", {"region": "emea"}), max_age=3600)
WATERMARK = Query("select max(loaded) from sales", {})


class Watched:
    """A files source that counts its queries and, like a warehouse, cannot tell that a table has changed."""

    def __init__(self, folder):
        self._files, self.queries, self.before_reading = FilesSource(folder), [], lambda: None
        self.identity, self.check = self._files.identity, self._files.check
        self.dialect, self.declared_zone, self.time_zone = "duckdb", self._files.declared_zone, self._files.time_zone

    def stamp(self, query):
        return None

    @contextmanager
    def read(self, query, cancel):
        self.queries.append(query.sql)
        self.before_reading()
        with self._files.read(query, cancel) as rows:
            yield rows


def load(folder, units, loaded=1):
    rows = [{"region": "emea", "units": each, "loaded": loaded} for each in units]
    pq.write_table(pa.Table.from_pylist(rows), folder / "sales.parquet")


@pytest.fixture
def source(tmp_path):
    load(tmp_path, [1, 2, 3])
    return Watched(tmp_path)


def snapshots(store, source):
    never = threading.Event()
    return Snapshots(store, source, pulls=4, place=lambda work: work(never), cancel=never)


def units(store, snapshot, folder):
    store.download(snapshot.file, folder / "copy")
    return sorted(pq.read_table(folder / "copy")["units"].to_pylist())


def test_many_who_ask_together_cause_one_pull(store, source, tmp_path):
    with ThreadPoolExecutor(6) as threads:
        answers = list(threads.map(lambda _: snapshots(store, source).obtain(NEED), range(6)))

    assert len(source.queries) == 1
    assert sorted(pulled for _, pulled in answers) == [False] * 5 + [True]
    assert [units(store, snapshot, tmp_path) for snapshot, _ in answers] == [[1, 2, 3]] * 6


def test_a_snapshot_is_used_within_max_age_and_pulled_again_after_it_or_on_refresh(store, source, tmp_path):
    view = snapshots(store, source)
    first, _ = view.obtain(NEED)
    load(tmp_path, [4])

    assert view.obtain(NEED) == (first, False)
    for need in (replace(NEED, max_age=0), replace(NEED, refresh=True)):
        snapshot, pulled = view.obtain(need)
        assert (pulled, units(store, snapshot, tmp_path)) == (True, [4])


def test_a_local_file_that_changed_is_pulled_within_max_age(store, source, tmp_path):
    view = snapshots(store, FilesSource(tmp_path))
    view.obtain(NEED)

    load(tmp_path, [4])

    assert units(store, view.obtain(NEED)[0], tmp_path) == [4]


def test_an_unchanged_watermark_saves_the_pull(store, source, tmp_path):
    view, need = snapshots(store, source), replace(NEED, max_age=0, watermark=WATERMARK)
    first, _ = view.obtain(need)

    assert view.obtain(need) == (first, False)
    assert source.queries.count(NEED.query.sql) == 1

    load(tmp_path, [4], loaded=2)
    assert units(store, view.obtain(need)[0], tmp_path) == [4]


def test_a_failed_pull_commits_nothing_and_frees_its_lease(store, source):
    view, need = snapshots(store, source), replace(NEED, query=Query("select nothing from sales", {}))

    with pytest.raises(SourceError, match="nothing"):
        view.obtain(need)

    assert store.walk("pulls") == []
    assert pull_lease(store, view.key(need.query)).is_free()


def test_a_holder_that_wakes_after_being_taken_over_gets_the_committed_snapshot(store, source, tmp_path):
    paused, wake = Watched(tmp_path), threading.Event()
    paused.before_reading = wake.wait
    with ThreadPoolExecutor(1) as thread:
        late = thread.submit(snapshots(store, paused).obtain, NEED)
        wait_until(lambda: paused.queries)
        store.delete_tree("leases/pulls")
        committed, _ = snapshots(store, source).obtain(NEED)
        load(tmp_path, [4])
        wake.set()

        assert late.result()[0] == committed == snapshots(store, source).fresh(NEED)


def test_a_snapshot_whose_file_is_gone_is_pulled_again(store, source):
    view = snapshots(store, source)
    store.delete(view.obtain(NEED)[0].file.path)

    assert view.obtain(NEED)[1]


def test_awkward_keys_are_distinct_subsets_whose_rows_add_up(store, tmp_path):
    keys = ["a/b", "01", "1", "", None, "O'Hare", "' or 1=1 --"]
    rows = [{"region": key, "units": n} for n, key in enumerate(keys) for _ in range(n + 1)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "sales.parquet")
    view = snapshots(store, FilesSource(tmp_path))

    found = [view.obtain(replace(NEED, query=Query(NEED.query.sql, {"region": key})))[0] for key in keys]

    assert [snapshot.rows for snapshot in found] == [1, 2, 3, 4, 5, 6, 7]

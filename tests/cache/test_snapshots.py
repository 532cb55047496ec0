"""When a snapshot is used again, on a folder and on S3."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sweepfleet.cache.rows.index import unused_snapshots
from sweepfleet.cache.sources import SourceError
from tests.support.rows import Pulls, Watched
from tests.support.waiting import wait_until

QUERY, WATERMARK = "select units from sales where region = :region", "select max(loaded) from sales"
EMEA = [{"region": "emea"}]


def load(folder, units, loaded=1):
    rows = [{"region": "emea", "units": each, "loaded": loaded} for each in units]
    pq.write_table(pa.Table.from_pylist(rows), folder / "sales.parquet")


@pytest.fixture
def files(tmp_path):
    load(tmp_path, [1, 2, 3])
    return Watched(tmp_path)


@pytest.fixture
def silent(files, tmp_path):
    return Watched(tmp_path, is_silent=True)


def night(store, source, sql=QUERY, **how):
    """Give whether emea was pulled, and its units."""
    done = Pulls(store, source, sql, EMEA, **how).run()
    return done.pulled[0], done.column("units")[0]


@pytest.mark.parametrize("count", [1, 30])
def test_batches_that_ask_together_cause_one_pull(store, silent, count):
    subsets, sql = [{"region": str(n)} for n in range(count)], f"{QUERY} limit 5"
    batches = [Pulls(store, silent, sql, subsets) for _ in range(3)]

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(Pulls.run, batches))

    assert len(silent.queries) == sum(sum(each.pulled) for each in batches) == count
    assert batches[0].snapshots == batches[1].snapshots == batches[2].snapshots


def test_a_source_that_cannot_say_is_pulled_by_every_batch(store, silent, tmp_path):
    night(store, silent)
    load(tmp_path, [4])

    assert night(store, silent) == (True, [4])


def test_max_age_uses_a_snapshot_unasked_until_it_is_older_or_refreshed(store, silent, tmp_path):
    first = Pulls(store, silent, QUERY, EMEA).run()
    load(tmp_path, [4])

    assert Pulls(store, silent, QUERY, EMEA, max_age=3600).run().pulls == first.pulls
    assert night(store, silent, max_age=0) == night(store, silent, max_age=3600, refresh=True) == (True, [4])


@pytest.mark.parametrize("max_age", [None, 3600])
def test_a_file_is_pulled_again_only_if_it_has_changed_even_at_its_old_size_and_time(store, files, tmp_path, max_age):
    night(store, files)
    assert night(store, files, max_age=max_age) == (False, [1, 2, 3])

    before = (tmp_path / "sales.parquet").stat()
    load(tmp_path, [3, 2, 1])
    os.utime(tmp_path / "sales.parquet", ns=(before.st_atime_ns, before.st_mtime_ns))

    assert (tmp_path / "sales.parquet").stat().st_size == before.st_size
    assert night(store, files, max_age=max_age) == (True, [3, 2, 1])


@pytest.mark.parametrize(
    ("test", "reads_it"),
    [
        ("current_date > '2000-01-01'", True),
        ("year(NOW()) > 2000", True),
        ("today () > '2000-01-01'", True),
        ("region <> 'current_date' -- now()", False),
    ],
)
def test_a_query_that_reads_the_clock_is_pulled_on_a_new_run_date(store, files, test, reads_it):
    days = [date(2026, 1, day) for day in (5, 5, 6)]

    assert [night(store, files, f"{QUERY} and {test}", run_date=day)[0] for day in days] == [True, False, reads_it]


def test_an_unchanged_watermark_saves_the_pull(store, silent, tmp_path):
    night(store, silent, watermark=WATERMARK)
    assert night(store, silent, watermark=WATERMARK) == (False, [1, 2, 3])

    load(tmp_path, [4], loaded=2)
    assert night(store, silent, watermark=WATERMARK) == (True, [4])


def test_rows_are_dated_just_before_the_source_gave_or_confirmed_them(store, silent, tmp_path):
    read_at = []
    silent.before_reading = lambda query: read_at.append(time.time())

    pulled = Pulls(store, silent, QUERY, EMEA, watermark=WATERMARK).run()
    confirmed = Pulls(store, silent, QUERY, EMEA, watermark=WATERMARK).run()

    assert silent.queries == [WATERMARK, QUERY, WATERMARK]
    assert read_at[0] < pulled.pulls[0].checked <= read_at[1] < confirmed.pulls[0].checked <= read_at[2]


def test_a_change_during_a_pull_is_seen_by_the_next_batch(store, silent, tmp_path):
    silent.before_reading = lambda query: query.sql == QUERY and load(tmp_path, [4], loaded=2)
    night(store, silent, watermark=WATERMARK)
    silent.before_reading = lambda query: None
    load(tmp_path, [5], loaded=2)

    assert night(store, silent, watermark=WATERMARK) == (True, [5])


def test_a_pull_that_began_before_a_correction_does_not_serve_a_batch_that_began_after_it(store, silent, tmp_path):
    (tmp_path / "old").mkdir()
    load(tmp_path / "old", [9999])
    slow, go_on = Watched(tmp_path / "old", is_silent=True), threading.Event()
    slow.identity, slow.before_reading = silent.identity, lambda query: go_on.wait()
    with ThreadPoolExecutor(1) as thread:
        earlier = thread.submit(night, store, slow)
        wait_until(lambda: slow.queries)
        later = Pulls(store, silent, QUERY, EMEA)
        go_on.set()

        assert (later.run().column("units"), earlier.result()) == ([[1, 2, 3]], (True, [9999]))


def test_a_failed_pull_stores_nothing(store, files):
    with pytest.raises(SourceError, match="nothing"):
        night(store, files, "select nothing from sales")

    assert store.walk("snapshots") == []


@pytest.mark.parametrize("ending", [".parquet", ".json"])
def test_a_snapshot_whose_file_or_record_is_lost_is_pulled_again(store, files, ending):
    night(store, files)
    [path] = [file.path for file in store.walk("snapshots") if file.path.endswith(ending)]
    store.delete(path) if ending == ".parquet" else store.replace(path, b"{")

    assert [night(store, files) for _ in range(2)] == [(True, [1, 2, 3]), (False, [1, 2, 3])]
    assert len(store.walk("snapshots")) == 2 + (ending == ".json")


def test_gc_frees_what_was_replaced_or_has_expired_unless_a_batch_may_be_using_it(store, files, tmp_path):
    old = Pulls(store, files, QUERY, EMEA).run().snapshots[0]
    load(tmp_path, [4])
    new = Pulls(store, files, QUERY, EMEA).run().snapshots[0]

    def unused(expired_before, in_use_since):
        found, digests = unused_snapshots(store, expired_before=expired_before, in_use_since=in_use_since)
        return {file.path for file in found}, digests

    later = time.time() + 5
    assert unused(0, later) == ({old.file.path}, {new.digest})
    assert unused(later, 0) == (set(), {new.digest})
    assert unused(later, later) == ({file.path for file in store.walk("snapshots")}, set())


@pytest.mark.parametrize("more", [0, 10])
def test_awkward_keys_are_distinct_subsets_whose_rows_add_up(store, tmp_path, more):
    keys = ["a/b", "01", "1", "", None, "O'Hare", "' or 1=1 --", *(f":k{n}" for n in range(more))]
    rows = [{"region": key, "units": n} for n, key in enumerate(keys) for _ in range(n + 1)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "sales.parquet")

    found = Pulls(store, Watched(tmp_path), QUERY, [{"region": key} for key in keys]).run()

    assert found.column("units") == [[n] * (n + 1) for n in range(len(keys))]

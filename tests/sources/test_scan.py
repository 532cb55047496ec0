"""A scan gives the snapshots that each subset's query would give."""

import io
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sweepfleet.base.errors import CancelledError
from sweepfleet.cache import scan, scan_spill
from sweepfleet.cache.leases import Lease
from sweepfleet.cache.scan import Scan, ScanMismatchError
from sweepfleet.cache.snapshots import RowsRequest, Snapshots
from sweepfleet.cache.sources import FilesSource, SourceError
from sweepfleet.cache.sql import Query
from sweepfleet.cache.store import Store
from tests.cache.test_snapshots import Watched
from tests.sources.test_keys import KEYS, SNOWFLAKE, draw_keys, files

QUERY, SCAN = "select n, x from t where k = :k", "select * from t"
SUBSETS = [{"k": k} for k in range(4)]
few_examples = settings(max_examples=2, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    monkeypatch.setattr(scan, "MANY", 2)
    for name, size in (("RUN_BYTES", 1), ("PIECE_BYTES", 200), ("WINDOW_BYTES", 1_000)):
        monkeypatch.setattr(scan_spill, name, size)


@pytest.fixture
def store(tmp_path):
    return Store(str(tmp_path / "store"))


def load(folder, count=60, **more):
    """Subset 3 has no rows, and the key 9 has no subset."""
    random = np.random.default_rng(0)
    columns = {"k": random.choice([0, 0, 0, 1, 2, 9], count), "n": range(count), "x": random.permutation(count)}
    pq.write_table(pa.table(columns | more), folder / "t.parquet")


@pytest.fixture
def source(tmp_path):
    load(tmp_path)
    return Watched(tmp_path)


class Batch:
    def __init__(self, store, source, query=QUERY, text=SCAN, subsets=SUBSETS, place=None, watermark=None, **how):
        self.cancel = threading.Event()
        place = place or (lambda work: work(self.cancel))
        self.snapshots = Snapshots(store, source, pulls=1, place=place, cancel=self.cancel)
        self.needs = [
            RowsRequest(Query(query, keys), **{"max_age": 3600} | how, watermark=watermark and Query(watermark, keys))
            for keys in subsets
        ]
        self.scan = Scan(self.snapshots, Query(text, {}), list(zip(subsets, self.needs, strict=True)))

    def run(self):
        try:
            with ThreadPoolExecutor(3) as threads:
                return list(threads.map(self.scan.obtain, self.needs))
        finally:
            self.scan.join()


def assert_same_as_query(store, source, query=QUERY, text=SCAN, subsets=SUBSETS):
    batch = Batch(store, source, query, text, subsets, refresh=True)
    answers = batch.run()
    assert len({batch.snapshots.latest(need.query).writer for need in batch.needs}) == 1
    for need, (scanned, _) in zip(batch.needs, answers, strict=True):
        assert batch.snapshots.fresh(replace(need, refresh=False)) == scanned
    for need, (scanned, _) in zip(batch.needs, answers, strict=True):
        asked, _ = batch.snapshots.obtain(need)
        assert (scanned.digest, scanned.rows) == (asked.digest, asked.rows), need.query.values
        ours, theirs = (pq.read_table(io.BytesIO(store.read_bytes(each.file.path))) for each in (scanned, asked))
        assert ours == theirs
    return [snapshot.rows for snapshot, _ in answers]


@pytest.mark.parametrize("arrow_type", KEYS, ids=str)
@few_examples
@given(data=st.data())
def test_a_scan_of_files_equals_the_query_for_each_type_of_key(store, tmp_path, arrow_type, data):
    keys = draw_keys(data, arrow_type)
    source = files(tmp_path, pa.array(keys, arrow_type))
    subsets = [{"k": key} for key in dict.fromkeys(keys)]

    assert all(assert_same_as_query(store, source, "select n from t where k = :k", subsets=subsets))


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("varchar", ["", "01", "1"]),
        ("int", [2**63 - 1, 2**63 - 2]),
        ("double", [0.5, -2.25]),
        ("number(10, 2)", [Decimal("1.50"), Decimal(0)]),
        ("boolean", [True, False]),
        ("date", [date(2026, 1, 31)]),
        ("timestamp_ntz", [datetime(2026, 1, 31, 8)]),
    ],
)
def test_a_scan_of_snowflake_equals_the_query(store, warehouse, kind, keys):
    cells = ["null", *(f"'{key}'" for key in keys)] * 2
    warehouse.execute(f"create or replace table db.public.scanned (k {kind}, n int)")
    warehouse.execute(f"insert into db.public.scanned values {', '.join(f'({k}, {n})' for n, k in enumerate(cells))}")
    query, subsets = "select n from scanned where k = :K order by 1 desc", [{"K": key} for key in (None, *keys)]

    assert set(assert_same_as_query(store, SNOWFLAKE, query, "select * from scanned", subsets)) == {2}


@pytest.mark.parametrize(
    "query",
    [
        "select x, k, n from t where k = :k",
        "select n, x from t where k = :k order by x desc",
        "select n from t as s where k = :k order by s.x",
        "select n, x from t where k = :k order by x % 3, 1 desc",
        "select x, n from t where k = :k order by all",
        "select distinct n from t where k = :k order by -n",
    ],
)
def test_columns_and_order_are_those_of_the_query(store, source, query):
    assert assert_same_as_query(store, source, query)[3] == 0


def test_rows_in_many_runs_keep_their_order(store, source, tmp_path, monkeypatch):
    monkeypatch.setattr(scan_spill, "PIECE_BYTES", 20_000)
    monkeypatch.setattr(scan_spill, "WINDOW_BYTES", 600_000)
    load(tmp_path, 50_000)

    assert_same_as_query(store, source, f"{QUERY} order by x")


def test_several_keys_and_one_that_the_query_does_not_bind(store, source, tmp_path):
    load(tmp_path, j=["a", None, "b"] * 20)
    subsets = [{"k": k, "j": j, "horizon": h} for k in (0, 1) for j in ("a", None, "c") for h in (1, 7)]

    assert_same_as_query(store, source, f"{QUERY} and j = :j", subsets=subsets)


@pytest.mark.parametrize(
    ("column", "keys", "rows"),
    [
        ([7, 8, 8], ["7", "007", 8.0, 8.5, 2**63], [1, 1, 2, 0, 0]),
        (["7", "007", "8"], [7, 8], [2, 1]),
        ([0.0, -0.0, 1.0], [0, "1"], [2, 1]),
        (
            [date(2026, 1, 1), date(2026, 1, 2)],
            ["2026-01-01", datetime(2026, 1, 2), datetime(2026, 1, 2, 5)],
            [1, 1, 0],
        ),
    ],
)
def test_keys_of_another_type_match_as_they_would_when_bound(store, tmp_path, column, keys, rows):
    query, subsets = "select n from t where k = :k", [{"k": key} for key in keys]

    assert assert_same_as_query(store, files(tmp_path, column), query, subsets=subsets) == rows


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"text": "select n, x from t"}, 'no column "k"'),
        ({"text": "select k, n from t"}, 'lacks the column "x"'),
        ({"text": "select k, n, x::double as x from t"}, '"x" is of type double'),
        ({"text": "select k, n, x + 1 as x from t"}, "k=0 both give .* values differ"),
        ({"text": "select * from t where n < 30"}, r"k=0 it gives \d+ rows, and the query \d+"),
        ({"text": "select k + 100 as k, n, x from t"}, "it gives 0 rows"),
        (
            {"text": "select k, n from t", "query": "select n from t where k = :k order by x"},
            '"x", which the query sorts',
        ),
        ({"query": f"{QUERY} order by abs(x - :k)"}, "cannot be sorted"),
        ({"subsets": [{"k": "1"}, {"k": "1.5"}]}, 'the text "1.5"'),
    ],
)
def test_a_scan_that_cannot_stand_in_is_refused_before_anything_is_published(store, source, how, message):
    with pytest.raises(ScanMismatchError, match=message):
        Batch(store, source, **how).run()

    assert store.walk("pulls") == store.walk("scans") == []


def test_one_subset_that_differs_alone_is_no_mismatch(store, source):
    assert Batch(store, source, text="select * from t where k != 0 or n < 50").run()[0][1]


def test_the_check_is_repeated_only_for_a_new_text_or_new_columns(store, source, tmp_path):
    def queries(text):
        source.queries.clear()
        assert all(pulled for _, pulled in Batch(store, source, "from t where k = :k", text, max_age=0).run())
        return len(source.queries)

    assert [queries(text) for text in (SCAN, SCAN, "from t")] == [3, 1, 3]
    load(tmp_path, y=range(60))
    assert queries(SCAN) == 3


def test_a_few_of_many_subsets_and_a_lost_snapshot_are_pulled_by_the_query(store, source):
    subsets = [{"k": k} for k in range(80)]
    batch = Batch(store, source, subsets=subsets)
    for snapshot, _ in batch.run()[:4]:
        store.delete(snapshot.file.path)
    source.queries.clear()

    assert batch.scan.obtain(batch.needs[0])[1]
    assert sum(pulled for _, pulled in Batch(store, source, subsets=subsets).run()) == 3
    assert source.queries == [QUERY] * 4


def test_one_unchanged_watermark_saves_the_scan_and_one_for_each_subset_is_not_asked(store, source):
    watermark = "select max(n) from t"
    first = Batch(store, source, max_age=0, watermark=watermark).run()
    source.queries.clear()

    assert Batch(store, source, max_age=0, watermark=watermark).run() == [(each, False) for each, _ in first]
    Batch(store, source, max_age=0, watermark=f"{watermark} where k = :k").run()
    assert source.queries == [watermark, SCAN]


def is_scanning(store):
    return not all(Lease(store, f"scans/{name}").is_free() for name in store.names("leases/scans"))


def test_two_batches_scan_once_and_hold_a_lease_meanwhile(store, source):
    seen = []
    source.before_reading = lambda: seen.append(is_scanning(store))
    with ThreadPoolExecutor(2) as threads:
        one, other = threads.map(Batch.run, [Batch(store, source), Batch(store, source)])

    assert [each for each, _ in one] == [each for each, _ in other]
    assert (source.queries.count(SCAN), seen, is_scanning(store)) == (1, [True] * 3, False)


def test_a_scan_that_fails_halfway_publishes_nothing_and_is_not_run_again(store, source):
    read = source.read

    @contextmanager
    def breaking(query, cancel):
        def batches():
            yield rows.read_next_batch()
            raise SourceError("The connection broke.")

        with read(query, cancel) as rows:
            yield pa.RecordBatchReader.from_batches(rows.schema, batches())

    source.read = breaking
    batch = Batch(store, source)
    for need in batch.needs * 2:
        with pytest.raises(SourceError, match="broke"):
            batch.scan.obtain(need)

    assert (source.queries, store.walk("pulls")) == ([SCAN], [])


KILLED_IN_THE_SECOND_FILE = """
import os, signal, sys
from pathlib import Path
from sweepfleet.cache import scan, store
from tests.sources.test_scan import Batch, Watched

write, sinks = store._ChecksumSink.write, set()

def write_or_die(sink, content):
    sinks.add(sink)
    if len(sinks) == 2:
        write(sink, content[: len(content) // 2])
        sink._file.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    return write(sink, content)

scan.MANY, store._ChecksumSink.write = 2, write_or_die
Batch(store.Store(sys.argv[1]), Watched(Path(sys.argv[2]))).run()
"""


def test_a_scan_that_is_killed_leaves_whole_subsets_and_the_next_pulls_the_rest(store, source, tmp_path):
    command = [sys.executable, "-c", KILLED_IN_THE_SECOND_FILE, store.url, tmp_path]
    assert subprocess.run(command, cwd=Path(__file__).parents[2], check=False).returncode == -signal.SIGKILL

    answers = Batch(store, source).run()

    assert [pulled for _, pulled in answers] == [False, True, True, True]
    stored = [pq.read_table(store.locate(snapshot.file.path)).num_rows for snapshot, _ in answers]
    assert stored == assert_same_as_query(store, source)


def test_a_cancelled_scan_publishes_nothing(store, source):
    batch = Batch(store, source)
    source.before_reading = batch.cancel.set

    with pytest.raises(CancelledError):
        batch.run()
    assert (store.walk("pulls"), is_scanning(store)) == ([], False)


def test_the_work_can_be_sent_to_another_process(store, source, tmp_path):
    from ray import cloudpickle

    def place(work):
        return pickle.loads(cloudpickle.dumps(work))(threading.Event())

    assert all(pulled for _, pulled in Batch(store, FilesSource(tmp_path), place=place).run())

"""Many subsets are pulled by a few queries into a few files, and each gets the snapshot that its own query gives."""

import pickle
import signal
import subprocess
import sys
import threading
from datetime import date, datetime
from decimal import Decimal
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sweepfleet.base.errors import CancelledError
from sweepfleet.cache.rows import puller, query_rows, spill
from sweepfleet.cache.rows.scan import SAMPLE
from sweepfleet.cache.rows.scan_query import ScanMismatchError
from sweepfleet.cache.sources import FilesSource, SourceError
from sweepfleet.cache.store import Store
from tests.sources.reading import pulled
from tests.sources.test_keys import KEYS, SNOWFLAKE, draw_keys, files
from tests.support.rows import Pulls, Watched

QUERY, SCAN = "select n, x from t where k = :k", "select * from t"
# Arithmetic on a key keeps a query from being derived.
UNDERIVED = "select n, x from t where k = :k + 0"
SUBSETS = [{"k": k} for k in range(12)]
few_examples = settings(max_examples=2, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def store(tmp_path):
    return Store(str(tmp_path / "store"))


@pytest.fixture
def two_are_many(monkeypatch):
    monkeypatch.setattr(query_rows, "MANY", 2)


def load(folder, count=120, **more):
    """Subset 3 has no rows, and the key 99 has no subset."""
    random = np.random.default_rng(0)
    keys = np.resize([0, 0, 0, 1, 2, *range(4, 12), 99], count)
    columns = {"k": random.permutation(keys), "n": range(count), "x": random.permutation(count)}
    pq.write_table(pa.table(columns | more), folder / "t.parquet")


@pytest.fixture
def source(tmp_path):
    load(tmp_path)
    return Watched(tmp_path)


def assert_as_by_own_query(done, source):
    for subset, snapshot, table in zip(done.subsets, done.snapshots, done.tables(), strict=True):
        written, own = pulled(source, done.rows.request.query.sql, **subset.values)
        assert (snapshot.digest, table) == (written.digest, own), subset
    return [snapshot.rows for snapshot in done.snapshots]


def joined(store, source, sql, subsets, caplog):
    done = Pulls(store, source, sql, subsets, refresh=True).run()
    assert done.rows.is_derived
    assert "its own query" not in caplog.text
    return assert_as_by_own_query(done, source)


@pytest.mark.usefixtures("two_are_many")
@pytest.mark.parametrize("arrow_type", KEYS, ids=str)
@few_examples
@given(data=st.data())
def test_each_type_of_key_finds_its_rows_in_files(store, tmp_path, caplog, arrow_type, data):
    keys = draw_keys(data, arrow_type)
    source, subsets = files(tmp_path, pa.array(keys, arrow_type)), [{"k": key} for key in dict.fromkeys(keys)]

    assert all(joined(store, source, "select n from t where k = :k", subsets, caplog))


@pytest.mark.usefixtures("two_are_many")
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
def test_each_type_of_key_finds_its_rows_in_snowflake(store, warehouse, caplog, kind, keys):
    cells = ["null", *(f"'{key}'" for key in keys)] * 2
    warehouse.execute(f"create or replace table db.public.keyed (k {kind}, n int)")
    warehouse.execute(f"insert into db.public.keyed values {', '.join(f'({k}, {n})' for n, k in enumerate(cells))}")
    query, subsets = "select n from keyed where k = :K order by 1 desc", [{"K": key} for key in (None, *keys)]

    assert set(joined(store, SNOWFLAKE, query, subsets, caplog)) == {2}


@pytest.mark.usefixtures("two_are_many")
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
def test_keys_of_another_type_match_as_they_would_when_bound(store, tmp_path, caplog, column, keys, rows):
    subsets = [{"k": key} for key in keys]

    assert joined(store, files(tmp_path, column), "select n from t where k = :k", subsets, caplog) == rows


@pytest.mark.usefixtures("two_are_many")
@pytest.mark.parametrize("scan", [None, SCAN])
def test_the_source_s_collation_decides_which_rows_a_key_has(store, tmp_path, scan):
    source, table = files(tmp_path, ["emea", "EMEA", "amer"]), "(select k collate nocase as k, n from t)"
    sql = f"select n from {table} where k = :k" + " || ''" * bool(scan)

    done = Pulls(store, source, sql, [{"k": "Emea"}, {"k": "AMER"}], scan=scan and f"from {table}").run()

    assert done.column("n") == [[0, 1], [2]]


def test_a_thousand_small_subsets_take_four_queries_and_four_files_and_then_none(store, tmp_path):
    load(tmp_path, 5_000, k=np.arange(5_000) % 1_000)
    source, subsets, tags = Watched(tmp_path), [{"k": k} for k in range(1_000)], []

    source.before_reading = lambda query: tags.append(query.tag)
    first = Pulls(store, source, QUERY, subsets, scan="select error('it is not used')").run()
    assert (len(source.queries), len(store.walk("snapshots")), all(first.pulled)) == (4, 4, True)
    assert (first.column("n")[7], tags) == ([7, 1007, 2007, 3007, 4007], [{}] * 4)

    again = Pulls(store, source, QUERY, subsets).run()
    assert (len(source.queries), len(store.walk("snapshots")), again.snapshots) == (4, 3, first.snapshots)


@pytest.mark.parametrize("sql", [QUERY, UNDERIVED])
def test_a_large_subset_gets_its_own_query_and_file(store, source, tmp_path, monkeypatch, sql):
    monkeypatch.setattr(puller, "LARGE_BYTES", 1 << 20)
    load(tmp_path, 100_120, k=[*[5] * 100_000, *np.arange(120) % 12])

    done = Pulls(store, source, sql, SUBSETS).run()

    assert source.queries.count(sql) == (1 if sql == QUERY else 12)
    assert [each.file.offset is None for each in done.snapshots] == [k == 5 for k in range(12)]
    assert_as_by_own_query(done, source)


@pytest.mark.parametrize("order", ["order by x", "order by (select x)"])
def test_rows_in_many_runs_and_windows_keep_their_order_and_digest(store, source, tmp_path, monkeypatch, order):
    for name, size in (("RUN_BYTES", 1), ("PIECE_BYTES", 20_000), ("WINDOW_BYTES", 1_200_000)):
        monkeypatch.setattr(spill, name, size)
    load(tmp_path, 300_000)

    done = Pulls(store, source, f"{QUERY} {order}", SUBSETS).run()

    assert (len(source.queries), done.snapshots[0].file.offset) == (3, None)
    assert_as_by_own_query(done, source)


def test_subsets_that_differ_in_a_key_that_the_query_does_not_bind_share_a_snapshot(store, source):
    done = Pulls(store, source, QUERY, [each | {"horizon": days} for each in SUBSETS for days in (1, 7)]).run()

    assert (done.snapshots[::2], sum(done.pulled)) == (done.snapshots[1::2], 12)


def test_an_aggregate_of_no_rows_still_gives_its_row(store, source):
    done = Pulls(store, source, sql := "select count(*) as n from t where k = :k", SUBSETS).run()

    assert (done.column("n")[3], source.queries.count(sql)) == ([0], 1)


def test_a_subset_whose_rows_break_the_query_fails_alone(store, source):
    batch = Pulls(store, source, "select if(k = 5, error('bad row'), n) as n from t where k = :k", SUBSETS)

    with pytest.raises(SourceError, match="bad row"):
        batch.get(batch.subsets.pop(5))
    assert sum(map(bool, batch.run().column("n"))) == 10


def test_one_query_asks_every_subset_s_watermark_and_only_those_that_changed_are_pulled(store, tmp_path):
    load(tmp_path, 12, k=[*range(11), 99])
    source, watermark = Watched(tmp_path, is_silent=True), "select sum(n), count(*) from t where k = :k"
    Pulls(store, source, QUERY, SUBSETS, watermark=watermark).run()
    load(tmp_path, 12, k=[*range(10), 99, 11])
    source.queries.clear()

    assert Pulls(store, source, QUERY, SUBSETS, watermark=watermark).run().pulled == [False] * 10 + [True] * 2
    assert source.queries[1:] == [QUERY] * 2


def scanned(store, source, sql=UNDERIVED, scan=SCAN, subsets=SUBSETS, **how):
    """Give the batch, and the keys that were pulled by the query."""
    asked, watch = [], source.before_reading
    source.before_reading = lambda query: (watch(query), "subset" in query.tag and asked.append(query))
    try:
        done = Pulls(store, source, sql, subsets, scan=scan, **how).run()
    finally:
        source.before_reading = watch
    return done, [query.values["k"] for query in asked]


def test_a_scan_serves_after_it_has_agreed_on_each_subset_and_on_a_new_sample(store, source):
    assert len(scanned(store, source)[1]) == 12

    nights = [scanned(store, source, subsets=[*SUBSETS, {"k": 99}], refresh=True) for _ in range(4)]

    assert [len(asked) for _, asked in nights] == [SAMPLE + 1, SAMPLE, SAMPLE, SAMPLE]
    assert 99 in nights[0][1]
    assert len({frozenset(asked) for _, asked in nights[1:]}) > 1
    assert_as_by_own_query(nights[-1][0], source)


def test_a_param_that_only_the_query_binds_has_the_scan_compared_again(store, source):
    sql = f"{UNDERIVED} and x >= :least"
    scanned(store, source, sql, params={"least": 0})

    with pytest.raises(ScanMismatchError):
        scanned(store, source, sql, params={"least": 1})


@pytest.mark.parametrize(
    "sql",
    [
        "select x, k, n from t where k = :k + 0",
        "select n from t as s where k = :k + 0 order by s.x desc nulls last",
        "select n, x from t where k = :k + 0 order by x % 3, 1 desc",
        'select x as "X", n from t where k = :k + 0 order by all',
        "select distinct n from t where k = :k + 0 order by -t.n",
        "select n, x + 0 as x from t where k = :k + 0 order by x + 0 desc",
    ],
)
def test_a_scan_s_rows_have_the_columns_and_order_of_the_query(store, source, sql):
    scanned(store, source, sql)

    done, asked = scanned(store, source, sql, refresh=True)

    assert len(asked) == SAMPLE
    assert_as_by_own_query(done, source)


@pytest.mark.parametrize("order", ["1 desc", '"day" desc nulls last', "v:from::int"])
def test_snowflake_sorts_a_scan_by_the_query_s_own_words(store, warehouse, order):
    rows = ", ".join(f"({n % 12}, {n}, '{{\"from\": {-n}}}')" for n in range(36))
    warehouse.execute(
        f'create or replace table odd as select k, d "day", parse_json(v) v from (values {rows}) t(k, d, v)'
    )
    sql = f'select "day", v:from::string as origin from odd where k = :k + 0 order by {order}'
    for _ in range(2):
        done = Pulls(
            store, SNOWFLAKE, sql, SUBSETS, scan="select *, v:from::string as origin from odd", refresh=True
        ).run()

    assert sum(pull.scan is not None for pull in done.pulls) == 12 - SAMPLE
    assert done.column("day") == [[k + 24, k + 12, k] for k in range(12)]


@pytest.mark.parametrize(
    "sql",
    [
        f"{UNDERIVED} order by abs(x - :k)",
        "with s as (select * from t order by x) select n from s where k = :k",
        "select -x as x from t where k = :k + 0 order by x + 1",
    ],
)
def test_a_scan_that_cannot_be_given_the_query_s_order_is_not_used(store, source, sql):
    done, asked = scanned(store, source, sql)

    assert (len(asked), len(source.queries)) == (12, 12)
    assert "`scan` is not used" in done.rows.warnings[0]


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"scan": "select n, x from t"}, 'no column "k"'),
        ({"scan": "select k, n from t"}, 'no column "x"'),
        ({"scan": "select k, n, x::double as x from t"}, '"x" is of type double'),
        ({"scan": "select k, n, x + 1 as x from t"}, "k=0 both give .* values or order differ"),
        ({"scan": "select * from t where k != 7 or n < 60"}, r"k=7 it gives \d+ rows, and the query \d+\. "),
        ({"scan": "select k, n from t", "sql": "select n from t where k = :k + 0 order by x"}, "the query sorts by"),
    ],
)
def test_a_scan_that_differs_stops_the_batch_before_any_subset_has_rows(store, source, how, message):
    with pytest.raises(ScanMismatchError, match=message):
        scanned(store, source, **how)

    assert not Pulls(store, source, how.get("sql", UNDERIVED), SUBSETS).rows.index.pulls


def test_nothing_that_a_scan_gave_is_used_once_it_is_removed_or_has_differed(store, tmp_path):
    load(tmp_path)
    source, sql, how = Watched(tmp_path, is_silent=True), f"{UNDERIVED} and x >= 0", {"max_age": 3600}
    scanned(store, source, sql)
    given = [bool(pull.scan) for pull in scanned(store, source, sql)[0].pulls]

    def unusable(**more):
        batch = Pulls(store, source, sql, SUBSETS, **how, **more)
        return [batch.rows.at_hand(subset) is None for subset in batch.subsets]

    assert (any(unusable(scan=SCAN)), unusable(), sum(given)) == (False, given, 12 - SAMPLE)
    load(tmp_path, x=[-1] * 120)
    with pytest.raises(ScanMismatchError):
        scanned(store, source, sql)
    assert unusable(scan=SCAN) == given

    done, asked = scanned(store, source, sql)
    assert (len(asked), any(done.column("x"))) == (12, False)
    assert "it has differed from `query`: for k=" in done.rows.warnings[0]


def test_a_load_between_the_scan_and_the_query_is_no_difference(store, source, tmp_path):
    once = threading.Lock()

    def load_once(query):
        with once:
            if query.sql == UNDERIVED and pq.read_metadata(tmp_path / "t.parquet").num_rows == 120:
                load(tmp_path, 150)

    source.before_reading = load_once
    done, asked = scanned(store, source)

    assert len(asked) > 12
    assert_as_by_own_query(done, source)
    assert len(scanned(store, source)[1]) == SAMPLE


def test_a_scan_that_fails_is_named_and_is_not_run_again(store, source):
    batch = Pulls(store, source, UNDERIVED, SUBSETS, scan=f"{SCAN} where if(n > 5, error('the disk broke'), true)")

    for subset in batch.subsets:
        with pytest.raises(SourceError, match=r"`scan` fails.*the disk broke"):
            batch.get(subset)

    assert (len(source.queries), store.walk("snapshots")) == (3, [])


def test_the_first_query_takes_few_subsets_so_that_training_starts_soon(store, source, monkeypatch):
    monkeypatch.setattr(puller, "_MIN_KEYS", 16)

    done = Pulls(store, source, QUERY, SUBSETS).run()

    assert [len(list(group)) for _, group in groupby(each.file.path for each in done.snapshots)] == [2, 10]
    assert_as_by_own_query(done, source)


KILLED_AFTER_THE_SECOND_PACK = """
import os, signal, sys
from pathlib import Path
from sweepfleet.cache.rows import index, puller
from tests.sources.test_many_subsets import QUERY, SUBSETS, Pulls, Store, Watched

add, calls = index.Index.add, []

def add_or_die(self, pulls):
    calls.append(pulls)
    if len(calls) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    add(self, pulls)

puller._MIN_KEYS, puller._FIRST_SHARE, index.Index.add = 4, 1, add_or_die
Pulls(Store(sys.argv[1]), Watched(Path(sys.argv[2])), QUERY, SUBSETS).run()
"""


def test_a_kill_leaves_whole_subsets_and_the_next_batch_pulls_the_rest(store, source, tmp_path):
    command = [sys.executable, "-c", KILLED_AFTER_THE_SECOND_PACK, store.url, tmp_path]
    assert subprocess.run(command, cwd=Path(__file__).parents[2], check=False).returncode == -signal.SIGKILL

    done = Pulls(store, source, QUERY, SUBSETS).run()

    assert done.pulled == [False] * 4 + [True] * 8
    assert_as_by_own_query(done, source)


@pytest.mark.parametrize("sql", [QUERY, UNDERIVED])
def test_a_cancelled_batch_stores_nothing(store, source, sql):
    batch = Pulls(store, source, sql, SUBSETS)
    source.before_reading = lambda query: batch.cancel.set()

    with pytest.raises(CancelledError):
        batch.run()
    assert store.walk("snapshots") == []


@pytest.mark.parametrize("sql", [QUERY, UNDERIVED])
def test_the_work_can_be_sent_to_another_process(store, source, tmp_path, sql):
    from ray import cloudpickle

    def place(work):
        return pickle.loads(pickle.dumps(pickle.loads(cloudpickle.dumps(work))(threading.Event())))

    assert all(Pulls(store, FilesSource(tmp_path), sql, SUBSETS, place=place, scan=SCAN).run().pulled)

import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from sweepfleet.base.errors import CancelledError
from sweepfleet.cache.sources import FilesSource, SourceError, fetch
from sweepfleet.cache.sources.files import csv_table
from sweepfleet.cache.sql import Query
from tests.sources.reading import pulled, rows


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "O'Hare [2024]"
    folder.mkdir()
    pq.write_table(pa.table({"region": ["emea", "apac"], "units": [1, 2]}), folder / "sales.parquet")
    return FilesSource(folder)


@pytest.mark.parametrize(("suffix", "write"), [("parquet", pq.write_table), ("csv", pyarrow.csv.write_csv)])
def test_awkward_keys_are_distinct_subsets_that_add_up_to_the_table(source, suffix, write):
    keys = ["a/b", "01", "1", "", None, "O'Hare", "NA"]
    write(pa.table({"k": keys, "n": range(len(keys))}), source.folder / f"t.{suffix}")
    assert {row["k"] for row in rows(source, "select distinct k from t")} == set(keys)
    for number, key in enumerate(keys):
        assert rows(source, "select n from t where k = :k", k=key) == [{"n": number}]


@pytest.mark.parametrize(
    "key",
    [7, 0.1, Decimal("1.10"), True, date(2024, 1, 31), datetime(2024, 1, 31, 9), datetime(2024, 1, 31, tzinfo=UTC)],
)
def test_a_key_of_any_kind_finds_its_rows(source, key):
    pq.write_table(pa.table({"k": [key, None], "n": [1, 2]}), source.folder / "t.parquet")
    found = [rows(source, "select n from t where k = :k", **row) for row in rows(source, "select k from t order by n")]
    assert found == [[{"n": 1}], [{"n": 2}]]


def test_tables_of_both_kinds_can_be_joined(source):
    (source.folder / "Region names.CSV").write_text("region,name\nemea,Europe\n")
    sql = 'with s as (from SALES) select name, sum(units) as units from s join "region names" using (region) group by 1'
    _, table = pulled(source, sql)
    assert table == pa.table({"name": ["Europe"], "units": [1]})


@pytest.mark.parametrize("table", ["t", "parts", "'t.parquet'", "read_parquet('parts/*.parquet')"])
def test_nan_is_filtered_as_a_value_though_the_statistics_leave_it_out(source, table):
    (source.folder / "parts").mkdir()
    for name in ("t.parquet", "parts/0.parquet"):
        pq.write_table(pa.table({"x": [2.0, float("nan")], "n": [1, 2]}), source.folder / name)
    for condition, n in (("x = 2.0", 1), ("x < 100", 1), ("x > 100", 2), ("x != 2.0", 2)):
        assert rows(source, f"select n from {table} where {condition}") == [{"n": n}]


def test_a_pivot_counts_as_a_select(source):
    assert rows(source, "select * from (pivot sales on region using sum(units))") == [{"apac": 2, "emea": 1}]


def test_a_folder_of_parquet_files_is_one_table_with_its_partitions(source):
    for part, number in (("store=001/day=2024-01-31", 1), ("store=002/day=2024-02-01", 2), ("_temporary", 3)):
        (source.folder / "visits" / part).mkdir(parents=True)
        pq.write_table(pa.table({"n": [number]}), source.folder / "visits" / part / "part-0.parquet")
    assert rows(source, "select n, store, day from visits order by n") == [
        {"n": 1, "store": "001", "day": date(2024, 1, 31)},
        {"n": 2, "store": "002", "day": date(2024, 2, 1)},
    ]


@pytest.mark.parametrize("zone", [None, UTC])
def test_nanoseconds_in_one_file_give_way_only_to_a_year_that_they_cannot_reach(source, zone):
    def write(name, moment, unit):
        column = pa.array([moment.replace(tzinfo=zone)], pa.timestamp(unit, zone))
        pq.write_table(pa.table({"ends": column, "name": [name]}), source.folder / "stays" / f"{name}.parquet")

    (source.folder / "stays").mkdir()
    write("a", datetime(2024, 1, 31), "ns")
    write("b", datetime(2024, 2, 1), "us")
    assert pulled(source, "from stays")[1]["ends"].type.unit == "ns"
    write("c", datetime(9999, 12, 31), "us")
    ends = pulled(source, "from stays order by name")[1]["ends"]
    assert ends.type.unit == "us"
    assert [end.date() for end in ends.to_pylist()] == [date(2024, 1, 31), date(2024, 2, 1), date(9999, 12, 31)]


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("select * from sale", r'no table "sale".*Did you mean "sales"\? Its tables are: sales'),
        ("select unit from sales", r'(?s)"unit" not found.*"units"'),
        ("selct * from sales", "syntax error"),
        ("select units, units from sales", '2 columns named "units"'),
        ("create table t as select 1", "must be a SELECT"),
    ],
)
def test_check_finds_a_bad_query_as_reading_does(source, sql, message):
    with pytest.raises(SourceError, match=message):
        source.check(Query(sql, {}))
    with pytest.raises(SourceError, match=message):
        rows(source, sql)


def test_check_does_not_run_the_query_and_a_late_failure_is_explained(source):
    sql = "select (case when n < 900000 then '1' else 'x' end)::int as v from range(1000000) t(n)"
    source.check(Query(sql, {}))
    with pytest.raises(SourceError, match="Could not convert string 'x'"):
        pulled(source, sql)


def test_a_missing_folder_is_named_but_not_when_the_source_is_made(tmp_path):
    source = pickle.loads(pickle.dumps(FilesSource(tmp_path / "absent")))
    with pytest.raises(SourceError, match=r"no folder .*absent"):
        source.identity()


def test_identity_is_the_resolved_folder(source, tmp_path):
    (tmp_path / "link").symlink_to(source.folder)
    assert FilesSource(tmp_path / "link").identity() == source.identity() != FilesSource(tmp_path).identity()


def test_two_files_for_one_table_are_refused(source):
    (source.folder / "sales.csv").write_text("a\n1\n")
    with pytest.raises(SourceError, match=r"Both sales.csv and sales.parquet"):
        rows(source, "from sales")


def test_a_damaged_file_fails_only_the_queries_that_read_it(source):
    (source.folder / "units.parquet").write_bytes(b"not Parquet at all")
    assert len(rows(source, "select units from sales")) == 2
    with pytest.raises(SourceError, match=r"units\.parquet"):
        rows(source, "from units")


@pytest.mark.parametrize(
    "sql",
    [
        "from notes",
        "from 'notes.csv'",
        "from read_csv('note*.csv')",
        "from read_csv(:file)",
        "from read_csv_auto([:file]) where :name != ''",
        "from read_csv(:name || '.csv', header = true)",
    ],
)
def test_stamp_and_rows_follow_the_files_that_the_query_reads(source, sql):
    values = {"file": "notes.csv", "name": "notes"}
    query, other = Query(sql, values), Query("from sales", {})
    (source.folder / "notes.csv").write_text("n\n1\n")
    assert rows(source, sql, **values) == [{"n": 1}]
    before, unrelated = source.stamp(query), source.stamp(other)
    assert source.stamp(query) == before
    (source.folder / "notes.csv").write_text("n\n22\n")
    assert source.stamp(query) != before
    assert source.stamp(other) == unrelated
    assert rows(source, sql, **values) == [{"n": 22}]


def test_a_file_that_is_replaced_with_its_size_and_time_kept_is_read_again(source):
    file, query = source.folder / "notes.csv", Query("from notes", {})
    file.write_text("n\n1\n")
    assert rows(source, "from notes") == [{"n": 1}]
    before, times = source.stamp(query), file.stat()
    file.write_text("n\n2\n")
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert source.stamp(query) != before
    assert rows(source, "from notes") == [{"n": 2}]


def test_a_bound_value_is_a_file_only_where_a_reader_is_given_it(source):
    read, compared = (Query(sql, {"file": "sales.parquet"}) for sql in ("from read_parquet(:file)", "select :file"))
    before = source.stamp(read), source.stamp(compared)
    pq.write_table(pa.table({"n": [1]}), source.folder / "sales.parquet")
    assert source.stamp(read) != before[0]
    assert source.stamp(compared) == before[1]


def test_threads_get_their_own_rows_from_a_csv_file_that_is_decoded_once(tmp_path, monkeypatch):
    decoded, read = [], csv_table.DelimitedFile
    monkeypatch.setattr(csv_table, "DelimitedFile", lambda path: decoded.append(path) or read(path))
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "t.csv").write_text("k,v\n" + "".join(f"{k},{folder}{k}\n" for k in range(20)))
    asked = [(folder, k) for k in range(20) for folder in "ab"]
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda it: rows(FilesSource(tmp_path / it[0]), "select v from t where k = :k", k=it[1]), asked)
    assert list(found) == [[{"v": f"{folder}{k}"}] for folder, k in asked]
    assert len(decoded) == 2


def test_cancelling_stops_a_query_that_would_never_end(source):
    cancel = threading.Event()
    threading.Timer(0.3, cancel.set).start()
    with pytest.raises(CancelledError):
        fetch(source, Query("select max(hash(n)) from range(:n) t(n)", {"n": 10**15}), cancel, max_rows=1)
    assert len(rows(source, "from sales")) == 2


def test_extensions_are_never_fetched_or_loaded(source):
    sql = "select value from duckdb_settings() where name like 'auto%_known_extensions'"
    assert rows(source, sql) == [{"value": "false"}] * 2

"""The query for many subsets gives each subset what its own query gives."""

import io
import random
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sweepfleet.cache.rows.derive import derive
from sweepfleet.cache.rows.grouping import grouped
from sweepfleet.cache.rows.writing import SnapshotWriter
from sweepfleet.cache.sources import FilesSource, SnowflakeSource
from sweepfleet.cache.sql import Query
from sweepfleet.cache.sql.ordering import ordering_of
from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.fleet.subsets import Subset
from tests.sources.reading import pulled

PARAMS = {"least": 2}
# One has no rows, one differs from another only in its case, and each key is NULL somewhere.
SUBSETS = [{"k": k, "j": j} for k, j in [("a", 1), ("A", 1), ("b", 2), ("gone", 1), (None, 1), (None, 2), ("a", None)]]


def tables():
    """`n` is unique, so that an order that ends in it has no ties."""
    draw = random.Random(0).choice
    keys = [{"k": draw(["a", "a", "A", "b", None]), "j": draw([1, 1, 2, None])} for _ in range(90)]
    facts = [each | {"n": n, "d": draw(range(4)), "x": draw([None, *range(6)])} for n, each in enumerate(keys[:70])]
    return {
        "facts": facts,
        "prices": [{"pk": each["k"], "pd": draw(range(4)), "p": draw(range(9))} for each in keys[80:]],
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for name, rows in tables().items():
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{name}.parquet")
    return folder


@pytest.fixture
def snowflake(warehouse):
    for name, rows in tables().items():
        columns = ", ".join(f"{column} {'varchar' if column.endswith('k') else 'int'}" for column in rows[0])
        warehouse.execute(f"create or replace table {name} ({columns})")
        values = ", ".join(str(tuple(row.values())).replace("None", "null") for row in rows)
        warehouse.execute(f"insert into {name} values {values}")
    return SnowflakeSource("test")


def generated(draw):
    """Every step reads and gives the columns n, d and x, so that any step can follow any other."""
    test = draw(
        [
            "k = :k and j = :j",
            ":k = k",
            "lower(k) = lower(:k) and x >= :least",
            "(k = :k or x = 5) and j = :j",
            "k in (:k, 'b') and not j <> :j",
            "k = :k and d in (select pd from prices where pk = :k)",
            "j = :j and x < (select max(x) from facts f where f.k = :k)",
            "k = :k and not exists (select 1 from prices where pk = :k and pd = d)",
        ]
    )
    steps = [
        "select n, d, x from {rows} where {test}",
        "select distinct d as n, d, x from {rows} where {test}",
        "select min(n) as n, d, sum(x) as x from {rows} where {test} group by d",
        "select min(n) as n, d, count(*) as x from {rows} where {test} group by 2 having count(*) > 1",
        "select n, d, lag(x) over (order by n, x) as x from {rows} where {test}",
        "select n, d, sum(x) over (partition by d) + count(*) over () as x from {rows} where {test}",
        "select n, d, x from {rows} where {test} qualify row_number() over (partition by d order by n desc, x) < 3",
        "select n, d, x from {rows} where {test} order by x desc, n, d limit 3",
        "select n, d, p as x from {rows} join prices on pd = d where {test}",
        "select n, d, p as x from {rows} left join prices on pd = d and pk = :k where {test}",
        "select n, d, p as x from {rows} full join prices on pd = d and p = x where {test}",
        "select n, d, p as x from {rows} left join (select * from prices where pk = :k) q on pd = d where {test}",
        "select n, d, x from {rows} where {test} union all select p, pd, 0 from prices",
        "select d as n, d, d as x from {rows} where {test} except select pd, pd, pd from prices where pk = :k",
        "select max(n) as n, 1 as d, count(*) as x from {rows} where {test}",
    ]
    sql = draw(steps).format(rows="facts", test=test)
    if (shape := draw(["alone", "subquery", "with"])) != "alone":
        tests = ["true", "x > 0 or d = 1", *["n >= (select avg(n) from step)"] * (shape == "with")]
        rows = "step" if shape == "with" else f"({sql}) as step"
        sql = f"with step as ({sql}) " * (shape == "with") + draw(steps).format(rows=rows, test=draw(tests))
    return (
        sql if sql.endswith("limit 3") else sql + draw(["", " order by n, d, x", " order by 3 desc nulls last, 1, 2"])
    )


def compare(source, sql, folder, subsets=SUBSETS, *, in_order=False):
    """Say whether the query was derived."""
    store, ordering = Store(str(folder)), ordering_of(Query(sql, PARAMS), source.dialect)
    groups = grouped(ordering.query, source.dialect, {str(each): Subset(each) for each in subsets})
    for group in (group for group in groups if group.joined):
        many = group.joined.rows(group.query, group.keys)
        pull = SnapshotWriter(store, source, "snapshots").pull_joined
        found = pull(many, group.joined, len(group.keys), ordering, None, threading.Event())
        for keys, snapshot in zip(group.keys, found, strict=True):
            if snapshot.rows or not group.joined.misses_empty:
                written, own = pulled(source, sql, **keys, **PARAMS)
                rows = pq.read_table(io.BytesIO(store.read_blob(snapshot.file)))
                assert snapshot.digest == written.digest, (sql, many.sql, keys, rows.to_pylist(), own.to_pylist())
                assert rows == own or not (in_order or ordering.clause), (sql, keys)
    return bool(groups[0].joined)


def test_generated_queries_mean_the_same_on_duckdb(folder, tmp_path):
    queries = [generated(random.Random(seed).choice) for seed in range(120)]

    assert sum(compare(FilesSource(folder), sql, tmp_path) for sql in queries) > 90


def test_generated_queries_mean_the_same_on_snowflake(snowflake, tmp_path):
    queries = [generated(random.Random(seed).choice) for seed in range(1000, 1030)]

    assert sum(compare(snowflake, sql, tmp_path, SUBSETS[1:5]) for sql in queries) > 20


@pytest.mark.parametrize(
    "sql",
    [
        "select * from facts where k = :k order by 3 desc",
        "select * exclude (n) from facts f where f.k = :k order by n -- oldest first\n;",
        "select f.*, p from facts as f, prices where k = :k and pd = d and pk = 'a' order by all",
        "select x + 1, from facts where k = :k order by -n",
        "select d, list(x order by n) as xs from facts where k = :k group by all order by d",
        "select * from facts where k = :k union all select * from facts where j = :j order by n",
        "with facts as (select * from facts where k = :k) select a.n, b.x from facts a join facts b on a.n = b.n + 1",
        "select * from (select n, x from facts where k = :k order by n desc limit 4) order by n",
        "select n, nth_value(x, 2) over (order by n) as y, x is distinct from 1 as z from facts where k = :k",
    ],
)
def test_sql_as_people_write_it_is_derived(folder, tmp_path, sql):
    assert compare(FilesSource(folder), sql, tmp_path)


@pytest.mark.parametrize(
    "sql",
    [
        "select * from big where k = :k",
        "with s as (select * from big b where k = :k) select n from s where n > 5",
        "select * from big where k = :k or n % 7 = 0",
    ],
)
def test_a_large_file_s_rows_keep_their_order_without_order_by(tmp_path, sql):
    rows = pa.table({"k": [n % 3 for n in range(400_000)], "n": range(400_000)})
    pq.write_table(rows, tmp_path / "big.parquet", row_group_size=20_000)

    assert compare(FilesSource(tmp_path), sql, tmp_path / "store", [{"k": 0}, {"k": 2}], in_order=True)


@pytest.mark.parametrize("dialect", ["duckdb", "snowflake"])
@pytest.mark.parametrize(
    "sql",
    [
        "select n from facts where k = :k limit 3",
        "select n from facts where k = :k order by n limit 3 offset 1",
        "select -n as n from facts where k = :k order by n limit 3",
        "select distinct d from facts where k = :k order by d limit 2",
        "select :k as name, n from facts where k = :k",
        "select n from facts where n > length(:k) + 1",
        "with s as (select * from facts where k = :k order by n desc) select x from s",
        "with m as (select count(*) as c from facts where k = :k) select n, c from facts, m",
        "select d, sum(x) as x from facts where k = :k group by rollup (d)",
        "select row_number() over () as r from facts where k = :k",
        "select sum(x) over w as s from facts where k = :k window w as (order by n)",
        "select array_agg(x) as xs from facts where k = :k group by d",
        "select hash(*) as h from facts where k = :k",
        "select n from facts where k = :k and random() < 0.5",
        "select n from facts tablesample (10 rows) where k = :k",
        "select p from (select * from facts where k = :k) f right join prices on pd = d",
        "select n from facts full join prices on pk = :k",
        "select *, 1 as one from facts where k = :k order by 6",
        "select n from identifier(:k)",
        "with recursive r as (select 1 as n union all select n + 1 from r where 'a' = :k and n < 3) select * from r",
        "select n from facts where k = :k connect by gibberish ((",
    ],
)
def test_what_cannot_be_shown_to_mean_the_same_is_not_derived(sql, dialect):
    assert derive(sql, dialect, (("k", "text"),)) is None


def test_snowflake_s_own_syntax_reaches_it_as_written():
    kept = ["v:from::string as origin", "nth_value(x, 2) from first over (", "order by day desc nulls last"]
    sql = f"select {kept[0]}, {kept[1]}order by day) as second from t where v:k = :k {kept[2]}"

    joined = derive(sql, "snowflake", (("k", "text"),))

    assert all(each in joined.sql for each in kept)
    assert "partition by" in joined.sql

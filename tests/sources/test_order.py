"""A query that ends in ORDER BY gives its rows in that order, and its digest follows the order that it promises."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sweepfleet.cache.rows.digest import RowDigest
from sweepfleet.cache.sources import FilesSource, SnowflakeSource
from tests.sources.reading import pulled

SALES = [(2, 20), (1, 11), (1, 10), (3, 30)]


@pytest.fixture
def pull(tmp_path):
    def pull(sql, sales=SALES, **values):
        pq.write_table(pa.table(list(zip(*sales, strict=True)), ["day", "units"]), tmp_path / "sales.parquet")
        written, table = pulled(FilesSource(tmp_path), sql, **values)
        return written.digest, table

    return pull


def test_adding_or_changing_the_order_changes_the_digest(pull):
    endings = ["", "order by day", "order by day desc", "order by units", "order by abs(day - :near)"]
    digests = [pull(f"select * from sales {ending}", near=1)[0] for ending in endings]
    digests.append(pull(f"select * from sales {endings[-1]}", near=3)[0])
    assert len(set(digests)) == len(digests)
    assert pull("select * from sales\nORDER BY Day -- oldest first\nlimit 9;")[0] == digests[1]


@pytest.mark.parametrize(
    "sql",
    [
        "select units from sales",
        "select units, rank() over (order by day) as place from sales",
        "with s as (select * from sales order by day) select units from s",
        "select units, 'order by' as text from (from sales order by day)",
    ],
)
def test_without_a_final_order_by_the_digest_is_that_of_the_rows(pull, sql):
    digest, table = pull(sql)
    plain = RowDigest(table.schema)
    plain.update(table.combine_chunks().to_batches()[0])
    assert digest == plain.hexdigest()


@pytest.mark.parametrize(
    "sql",
    [
        "select * from sales order by day",
        "select day, units from sales order by 1",
        "select units, day from sales order by all",
        "select units from sales order by day",
        "(select units, from sales as s order by -s.day desc)",
        "select units, units is distinct from 0 as sold -- or returned\nfrom sales order by day",
        "select * exclude (day) from sales order by day",
        "select day as d, units from sales union all select 4, 40 order by d",
    ],
)
def test_rows_that_tie_may_swap_places_unseen(pull, sql):
    digest, table = pull(sql)
    assert table["units"].to_pylist()[2:4] == [20, 30]
    assert not any("sweepfleet" in name for name in table.column_names)
    assert pull(sql, SALES[::-1])[0] == digest


@pytest.mark.parametrize(
    "sql",
    [
        "select units from sales order by day",
        "select units, 0 as day from sales order by sales.day",
        "select units from sales group by units order by min(day)",
        "select sum(units) as units from sales group by day order by day",
        "from sales select units order by day",
    ],
)
def test_the_same_rows_in_another_order_are_seen_though_the_sort_column_is_not_selected(pull, sql):
    (before, first), (after, second) = pull(sql, [(1, 10), (2, 20)]), pull(sql, [(3, 10), (2, 20)])
    assert (first["units"].to_pylist(), second["units"].to_pylist()) == ([10, 20], [20, 10])
    assert before != after
    assert pull(sql, [(2, 20), (1, 10)])[0] == before


def test_snowflake_s_rows_keep_their_order_too(warehouse):
    def pull(sales):
        warehouse.execute(f"create or replace table ordered as select * from (values {sales}) as t(day, units)")
        return pulled(SnowflakeSource("test"), "select units from ordered where day > :day order by day desc", day=0)

    written, table = pull("(1, 10), (2, 20), (1, 11)")
    assert (table.column_names, table["units"][0].as_py()) == (["units"], 20)
    assert pull("(1, 11), (2, 20), (1, 10)")[0].digest == written.digest != pull("(3, 10), (2, 20), (1, 11)")[0].digest

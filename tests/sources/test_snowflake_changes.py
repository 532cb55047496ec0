"""A fleet on Snowflake gets tonight's rows, and an unchanged table is not pulled again."""

import io
from datetime import date

import pyarrow.parquet as pq
import pytest
import snowflake.connector

from sweepfleet.cache.rows.derive import derive
from sweepfleet.cache.rows.scan_query import can_be_scanned
from sweepfleet.cache.sources import SnowflakeSource
from sweepfleet.cache.sources.snowflake.changes import tables_read
from sweepfleet.cache.sql import Query
from sweepfleet.cache.sql.ordering import ordering_of
from sweepfleet.orchestrator.batch.executors.rows import RowsFinder
from sweepfleet.orchestrator.preview import preview
from tests.nights.shop import Shop
from tests.sources.reading import pulled, rows
from tests.support.no_cluster import no_cluster
from tests.support.rows import Pulls
from tests.support.warehouse import warehouse as start_warehouse
from tests.support.workspace import Workspace

SUBSETS = [{"region": "amer"}, {"region": "emea"}]


@pytest.fixture
def workspace(warehouse, tmp_path):
    warehouse.execute(
        "create or replace table sales as select * from (values ('amer', 1), ('emea', 9999)) t(region, units)"
    )
    warehouse.execute("create or replace table prices as select 5 as units")
    warehouse.execute("create or replace table plans as select * from sales")
    warehouse.execute("create or replace view upcoming as select * from plans")
    return Workspace(tmp_path / "project", source={"snowflake": "test"})


def night(workspace, **request):
    """Give emea's units in its own rows, in those for its forecast, and in each of its tables."""
    spec = workspace.spec(predict_to=str(workspace.folder / "out"), **request)
    snapshots = spec.snapshots_here()
    subsets = spec.list_subsets(lambda query, most: snapshots.query(query, max_rows=most))
    finders = [RowsFinder(spec, snapshots, subsets, predicts=predicts) for predicts in (False, True)]
    *_, own, future = (each.at_hand(subset) or each.obtain(subset)[0] for subset in subsets for each in finders)
    files = (each.file for each in (own.snapshot, future.snapshot, *own.tables.values()))
    return [pq.read_table(io.BytesIO(spec.store.read_blob(file)))["units"].to_pylist() for file in files]


def write_fleet(workspace, subsets=SUBSETS, **more):
    workspace.write_fleet(
        subsets=subsets, predict="lambda model, data: data.table()", **{k: repr(v) for k, v in more.items()}
    )


@pytest.mark.parametrize("watermark", [None, "select sum(units) from sales where region = :region"])
@pytest.mark.parametrize("flags", [(), ("--force",)])
def test_a_correction_and_a_late_load_reach_the_next_forecast(
    warehouse, command, tmp_path, monkeypatch, watermark, flags
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sweepfleet.toml").write_text('[source]\nsnowflake = "test"')
    shop = Shop(command, watermark=watermark)

    def forecast_after(change, *flags):
        warehouse.execute(change)
        [subset] = shop.run(6, *flags)["subsets"]
        return subset["pulled"], shop.units()[6]

    sale = "select 'emea' as region, '2026-01-0{}'::date as day, {} as units"
    with no_cluster():
        assert forecast_after(f"create or replace table sales as {sale.format(4, 9999)}") == (True, 9999)
        assert forecast_after("update sales set units = 10", *flags) == (True, 10)
        assert forecast_after(f"insert into sales {sale.format(5, 11)}", *flags) == (True, 11)
        assert forecast_after("create or replace table unrelated (n int)", *flags) == (False, 11)


def test_one_query_asks_about_every_table_and_only_what_changed_is_pulled(workspace, warehouse):
    upcoming = "select units from db.public.plans where region = :region"
    write_fleet(workspace, predict_query=upcoming, tables={"prices": "select units from prices"})
    night(workspace)
    warehouse.reset()

    assert night(workspace) == [[9999], [9999], [5]]
    assert len(warehouse.queries()) == 1

    warehouse.execute("update plans set units = 7")
    warehouse.execute("update prices set units = 6")
    warehouse.reset()
    assert night(workspace) == [[9999], [7], [6]]
    assert not any("from sales" in query.sql for query in warehouse.queries())


def test_a_view_is_pulled_again_if_its_tables_its_sql_or_a_clock_that_it_reads_have_changed(workspace, warehouse):
    warehouse.execute("create or replace view outer_view as select * from upcoming")

    def pulls(day):
        sql, how = "select units from db.public.outer_view where region = :region", {"run_date": date(2026, 1, day)}
        done = Pulls(workspace.store, SnowflakeSource("test"), sql, SUBSETS[1:], **how).run()
        return done.pulled[0] and done.column("units")[0]

    assert [pulls(1), pulls(2)] == [[9999], False]
    warehouse.execute("update plans set units = 7")
    assert [pulls(2), pulls(3)] == [[7], False]
    warehouse.execute("create or replace view upcoming as select region, -units as units from plans")
    assert [pulls(3), pulls(4)] == [[-7], False]
    warehouse.execute("create or replace view upcoming as select * from plans where year(current_date) > 2000")
    assert [pulls(4), pulls(4), pulls(5)] == [[7], False, [7]]


def test_a_first_night_of_a_thousand_small_subsets_takes_eleven_queries(workspace, warehouse):
    numbered = "select row_number() over (order by 1) as units from table(generator(rowcount => 1000))"
    warehouse.execute(f"create or replace table sales as select units as region, units from ({numbered})")
    write_fleet(
        workspace,
        '"select distinct region from sales"',
        predict_query="select -units as units from sales where region = :region",
    )

    assert night(workspace) == [[1000], [-1000]]
    assert len(warehouse.queries()) == 11


def test_plan_asks_too_and_changes_nothing(workspace, warehouse):
    write_fleet(workspace)
    night(workspace)
    stored = set(workspace.store.walk(""))

    assert not any(each.is_pulled for each in preview(workspace.spec()).subsets)
    warehouse.execute("delete from sales where units = 1")
    assert all(each.is_pulled for each in preview(workspace.spec()).subsets)
    warehouse.refuse_logins()
    assert any("could not be asked" in line for line in preview(workspace.spec()).explanation)
    assert set(workspace.store.walk("")) == stored


def test_with_max_age_the_source_is_not_asked_and_plan_gives_the_age(workspace, warehouse):
    write_fleet(workspace, max_age="1h")
    night(workspace)
    warehouse.execute("update sales set units = 10")
    warehouse.reset()

    assert night(workspace) == [[9999], [9999]]
    [warning] = preview(workspace.spec()).warnings
    assert warning.startswith("The rows of `query` are up to ")
    assert warehouse.queries() == []


@pytest.mark.parametrize(
    ("sql", "tables"),
    [
        ('select :a, v:from from db..t, "My"."o\'Table" as u, lateral flatten(v)', {"db..t", '"My"."o\'Table"'}),
        ("with t as (select * from t), u as (select * from t) select * from u, s.u", {"t", "s.u"}),
        ("select * from a where x in (select x from b where k = :k) union select * from c", {"a", "b", "c"}),
        ("select * from identifier(:name)", None),
        ("select * from table('sales')", None),
        ("select * from table(sales_of(:region))", None),
        ("select my_lookup(x) from t", None),
        ("select * from t where day > $since", None),
        ("select * from t at(offset => -3600)", None),
        ("select $1 from @stage", None),
    ],
)
def test_a_query_that_may_read_more_than_the_tables_that_it_names_is_always_pulled(sql, tables):
    assert tables_read(sql) == tables


@pytest.mark.parametrize(
    ("sql", "units"),
    [
        ("select v:from::string as units from odd order by day desc", ["b", "a"]),
        ("select nth_value(n, 2) from first over (order by day) as units from odd order by day", [20, 20]),
        ('select n as units from odd order by "late" nulls last', [20, 10]),
    ],
)
def test_sort_columns_are_added_without_breaking_snowflake_s_syntax(warehouse, sql, units):
    create = "create or replace table odd"
    cells = """(1, 10, null, '{"from": "a"}'), (2, 20, 1, '{"from": "b"}')"""
    warehouse.execute(f'{create} as select day, n, e "late", parse_json(v) v from (values {cells}) t(day, n, e, v)')

    assert pulled(SnowflakeSource("test"), sql)[1].to_pydict() == {"units": units}


def test_an_order_by_a_table_s_numbered_column_is_left_to_the_source():
    """fakesnow cannot run it."""
    query = Query("select units from sales where region = :region order by $2", {"region": "emea"})

    ordering = ordering_of(query, "snowflake")

    assert (ordering.query, ordering.by_position, can_be_scanned(query.sql, "snowflake")) == (query, True, False)
    assert derive(query.sql, "snowflake", (("region", "text"),)) is None


def test_fakesnow_with_only_its_login_mended_gives_all_rows_each_time(tmp_path, monkeypatch, no_snowflake_settings):
    source, store = SnowflakeSource("test"), Workspace(tmp_path / "project").store
    sql = "select n from t where k = :k union all select -n from t where k = :k order by n"
    with (
        start_warehouse(tmp_path / "plain", plain=True) as plain,
        snowflake.connector.connect(**plain.settings) as admin,
    ):
        monkeypatch.setenv("SNOWFLAKE_HOME", str(plain.folder))
        for n, how in enumerate([{}, {}, {"watermark": "select sum(n) from t"}], 1):
            admin.cursor().execute(f"create or replace table t as select * from (values (0, {n}), (1, 7)) v(k, n)")
            for count in (3, 12):
                found = Pulls(store, source, sql, [{"k": k} for k in range(count)], **how).run()
                assert found.column("n")[:3] == [[-n, n], [-7, 7], []]
        assert rows(source, "select 1 as n union all select 1") == [{"n": 1}] * 2

"""Opt-in, and read-only: SWEEPFLEET_TEST_SNOWFLAKE=<connection name> pytest tests/sources/test_real_account.py"""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, time
from decimal import Decimal
from uuid import uuid4
from zoneinfo import ZoneInfo

import pytest

from sweepfleet.base.errors import CancelledError, SweepfleetError
from sweepfleet.cache.sources import SnowflakeSource, fetch
from sweepfleet.cache.sql import Query
from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.fleet.subsets_query import QueriedSubsets
from tests.sources.reading import pulled, rows
from tests.support.rows import Pulls
from tests.support.waiting import wait_until

SOURCE = SnowflakeSource(os.environ.get("SWEEPFLEET_TEST_SNOWFLAKE"))
pytestmark = pytest.mark.skipif(not SOURCE.connection, reason="SWEEPFLEET_TEST_SNOWFLAKE names no connection")


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("9223372036854775807::number(38, 0)", 2**63 - 1),
        ("12345678901234.5678::number(32, 4)", Decimal("12345678901234.5678")),
        ("'1.5'::decfloat", "1.5"),
        ("'9999-12-31'::date", date.max),
        ("'01:02:03'::time(0)", time(1, 2, 3)),
        ("'9999-12-31 23:59:59.999999'::timestamp_ntz", datetime.max),
        ("'2024-01-02 03:00:00 +02:00'::timestamp_tz", datetime(2024, 1, 2, 1, tzinfo=UTC)),
        ("to_binary('6162', 'hex')", b"ab"),
        ("parse_json('1')", "1"),
        ("[1, 2.5]::vector(float, 2)", [1, 2.5]),
    ],
)
def test_a_value_arrives_unchanged(expression, value):
    assert pulled(SOURCE, f"select {expression} as v")[1].to_pylist() == [{"v": value}]


@pytest.mark.parametrize(
    ("literal", "key"),
    [
        ("'O''Hare'", "O'Hare"),
        ("null::varchar", None),
        ("1.25", Decimal("1.25")),
        ("'9999-12-31 23:59:59.999999'::timestamp_ntz", datetime.max),
        ("'2024-01-31'::date", date(2024, 1, 31)),
        ("'2024-01-02 03:00:00 +02:00'::timestamp_tz", datetime(2024, 1, 2, 1, tzinfo=UTC)),
    ],
)
def test_a_bound_key_finds_its_row(literal, key):
    assert rows(SOURCE, f"select count(*) as n from (select {literal} as k) where k = :k", k=key) == [{"n": 1}]


def test_a_result_of_many_chunks_arrives_whole_and_in_order():
    sql = "select row_number() over (order by seq8()) as n from table(generator(rowcount => 3000000)) order by n"
    written, table = pulled(SOURCE, sql)
    assert table["n"].to_pylist() == list(range(1, 3_000_001))
    assert written.digest != pulled(SOURCE, sql + " desc")[0].digest


def test_the_account_takes_the_query_for_many_subsets(tmp_path, caplog):
    table = "(select column1 as k, column2 as n from values (0, 1), (0, 2), (0, 3), (1, 4))"
    sql = f"select n, lag(n) over (order by n) as before from {table} where k = :k order by n desc limit 2"

    done = Pulls(Store(str(tmp_path)), SOURCE, sql, [{"k": k} for k in range(12)]).run()

    assert (done.column("before")[:3], done.rows.is_derived) == ([[2, 1], [None], []], True)
    assert "its own query" not in caplog.text


def test_the_time_zone_is_the_session_s():
    [row] = rows(SOURCE, "select date_part(timezone_hour, '2024-01-15'::timestamp_ltz) as hours")
    assert row["hours"] == int(ZoneInfo(SOURCE.time_zone()).utcoffset(datetime(2024, 1, 15)).total_seconds() / 3600)


def test_a_key_with_nanoseconds_is_refused():
    query = Query("select '2024-01-01 00:00:00.000000001'::timestamp_ntz as k", {})
    with pytest.raises(SweepfleetError, match="below a microsecond"):
        QueriedSubsets(query, "snowflake", lambda query, most: fetch(SOURCE, query, threading.Event(), max_rows=most))


def test_a_tagged_query_shows_in_the_history_and_stops_when_cancelled():
    fleet, cancel = uuid4().hex, threading.Event()
    history = (
        "select query_tag, execution_status from table(snowflake.information_schema.query_history_by_user()) "
        "where contains(query_tag, :fleet)"
    )
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(fetch, SOURCE, Query("select system$wait(120)", {}, {"fleet": fleet}), cancel, max_rows=1)
        wait_until(lambda: rows(SOURCE, history, fleet=fleet))
        cancel.set()
        with pytest.raises(CancelledError):
            waiting.result()
    wait_until(lambda: rows(SOURCE, history, fleet=fleet)[0]["execution_status"].upper().startswith("FAILED"))
    assert json.loads(rows(SOURCE, history, fleet=fleet)[0]["query_tag"])["fleet"] == fleet

"""The real connector against fakesnow."""

import pickle
import socket
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal

import pyarrow as pa
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from sweepfleet.base.errors import CancelledError
from sweepfleet.cache.sources import (
    LoginRefusedError,
    SnowflakeSource,
    SourceError,
    columns,
    fetch,
    transfer,
)
from sweepfleet.cache.sources.snowflake import sessions
from sweepfleet.cache.sql import Query
from tests.sources.reading import pulled, rows
from tests.support.waiting import wait_until
from tests.support.warehouse import PASSWORD, PYTHON, column

SOURCE = SnowflakeSource("test")


def timestamps(*seconds_and_nanos):
    kind = pa.struct([pa.field("epoch", pa.int64(), False), pa.field("fraction", pa.int32(), False)])
    return pa.array(seconds_and_nanos, kind)


def numbered_chunks(warehouse, count):
    warehouse.can("select chunks", [column("N", "fixed", 38, 0)], [[pa.array([n])] for n in range(count)])


def describe_in_environment(monkeypatch, warehouse, **changes):
    for key, value in (warehouse.settings | changes).items():
        monkeypatch.setenv(f"SNOWFLAKE_{key.upper()}", str(value))


def test_chunks_of_different_integer_widths_get_one_schema(warehouse):
    chunks = [[pa.array([1, None], pa.int8())], [pa.array([2**31 - 1], pa.int32())], [pa.array([Decimal(2**62)])]]
    warehouse.can("select widths", [column("N", "fixed", 38, 0)], chunks)
    _, table = pulled(SOURCE, "select widths")
    assert table.schema == pa.schema({"n": pa.int64()})
    assert table["n"].to_pylist() == [1, None, 2**31 - 1, 2**62]


def test_decimals_keep_every_digit_after_an_empty_first_chunk(warehouse):
    wide = Decimal("1234567890123456789012345678.0001")
    chunks = [
        [pa.array([], pa.int8())],
        [pa.array([15000], pa.int16())],
        [pa.array([2**62 + 1])],
        [pa.array([wide], pa.decimal128(38, 4))],
    ]
    warehouse.can("select decimals", [column("D", "fixed", 32, 4)], chunks)
    _, table = pulled(SOURCE, "select decimals")
    assert table.schema == pa.schema({"d": pa.decimal128(32, 4)})
    assert table["d"].to_pylist() == [Decimal("1.5"), Decimal(2**62 + 1) / 10_000, wide]


def test_the_year_9999_in_a_late_chunk_is_kept(warehouse):
    chunks = [[timestamps((0, 1000))], [timestamps((253402300799, 999_999_000))]]
    warehouse.can("select ends", [column("T", "timestamp_ntz", 0, 9)], chunks)
    _, table = pulled(SOURCE, "select ends")
    assert table["t"].to_pylist() == [datetime(1970, 1, 1, 0, 0, 0, 1), datetime.max]


def test_a_whole_number_beyond_int64_is_an_error_that_names_the_column(warehouse):
    warehouse.can("select huge", [column("ID", "fixed", 38, 0)], [[pa.array([Decimal(2**63)], pa.decimal128(38, 0))]])
    with pytest.raises(SourceError, match=r'"id" has a value that does not fit int64.*id::varchar'):
        pulled(SOURCE, "select huge")
    assert len(warehouse.queries()) == 1


def test_common_types_and_their_nulls_arrive_unchanged(warehouse):
    expected = {
        "7::int": 7,
        "1.25::number(10, 2)": Decimal("1.25"),
        "0.1::float": 0.1,
        "'é'::varchar": "é",
        "true": True,
        "'2024-02-29'::date": date(2024, 2, 29),
        "'01:02:03.5'::time": time(1, 2, 3, 500_000),
        "'2024-01-02 03:04:05.678'::timestamp_ntz": datetime(2024, 1, 2, 3, 4, 5, 678_000),
        "'2024-01-02 03:00:00+02:00'::timestamp_tz": datetime(2024, 1, 2, 1, tzinfo=UTC),
        "'ab'::binary": b"ab",
        "parse_json('[1]')": "[1]",
    }
    warehouse.execute(f"create table kinds as select {', '.join(f'{e} as c{n}' for n, e in enumerate(expected))}")
    warehouse.execute("insert into kinds (c0) values (null)")
    _, table = pulled(SOURCE, "select * from kinds order by c0")
    assert [list(row.values()) for row in table.to_pylist()] == [list(expected.values()), [None] * len(expected)]
    written, empty = pulled(SOURCE, "select * from kinds where false")
    assert (written.rows, empty.schema) == (0, table.schema)


@pytest.mark.parametrize(
    ("described", "wire", "value"),
    [
        (column("C", "timestamp_ltz", 0, 3), pa.array([1500]), datetime(1970, 1, 1, 0, 0, 1, 500_000, UTC)),
        (column("C", "time", 0, 0), pa.array([61], pa.int32()), time(0, 1, 1)),
        (column("C", "vector"), pa.array([[1, 2.5]], pa.list_(pa.float32(), 2)), [1, 2.5]),
        (column("C", "object"), pa.array(['{"a": 1}']), '{"a": 1}'),
        (column("C", "array"), pa.array(["[1]"]), "[1]"),
        (column("C", "interval_year_month", 0, 0), pa.array([14], pa.int32()), 14),
        (column("C", "interval_day_time", 0, 3), pa.array([10**9]), timedelta(seconds=1)),
        (
            column("C", "decfloat", 38),
            pa.array(
                [(-37, (10**37 + 1).to_bytes(16))], pa.struct({"exponent": pa.int16(), "significand": pa.binary()})
            ),
            "1." + "0" * 36 + "1",
        ),
    ],
    ids=lambda value: value["type"] if isinstance(value, dict) else "",
)
def test_types_that_fakesnow_lacks_arrive_unchanged(warehouse, described, wire, value):
    warehouse.can("select rare", [described], [[wire], [wire]])
    assert pulled(SOURCE, "select rare")[1]["c"].to_pylist() == [value, value]


def test_only_names_all_in_capitals_are_lowered(warehouse):
    assert rows(SOURCE, 'select 1 as plain_1, 2 as "Mixed"') == [{"plain_1": 1, "Mixed": 2}]
    with pytest.raises(SourceError, match='2 columns named "a"'):
        rows(SOURCE, "select 1 as a, 2 as a")


def test_awkward_keys_are_distinct_subsets_that_add_up_to_the_table(warehouse):
    warehouse.execute("create table awkward (k varchar, n int)")
    warehouse.execute("insert into awkward values ('a/b',1), ('01',2), ('1',3), ('',4), (null,5), ('O''Hare',6)")
    keys = [row["k"] for row in rows(SOURCE, "select distinct k from awkward")]
    found = {key: rows(SOURCE, "select n from awkward where k = :k and 'a%' like 'a%'", k=key) for key in keys}
    assert found == {key: [{"n": n}] for n, key in enumerate(["a/b", "01", "1", "", None, "O'Hare"], 1)}


def test_values_are_bound_and_each_query_has_its_own_tag(warehouse):
    for subset in ("x'; drop table t; --", "é" * 5000):
        query = Query("select :v as v", {"v": subset, "unused": 1}, {"fleet": "demand", "subset": subset})
        assert fetch(SOURCE, query, threading.Event(), max_rows=1)["v"].to_pylist() == [subset]
    first, second = warehouse.queries()
    assert (first.sql, first.values) == ("select ? as v", ["x'; drop table t; --"])
    assert first.tag == {"app": "sweepfleet", "fleet": "demand", "subset": "x'; drop table t; --"}
    assert second.tag["subset"].startswith("éé")
    assert len(str(second.tag)) < 2000


@pytest.mark.parametrize(
    "value",
    [
        7,
        2.5,
        Decimal("1.25"),
        True,
        date(2024, 1, 31),
        datetime(2024, 1, 31, 9, 30, 0, 250),
        datetime.max,
        datetime.max.replace(tzinfo=UTC),
        datetime(1500, 1, 1, 0, 0, 0, 1),
        datetime(2024, 1, 31, tzinfo=timezone(timedelta(hours=2))),
    ],
)
def test_a_bound_value_reaches_the_server_as_it_is(warehouse, value):
    assert rows(SOURCE, "select :v as v", v=value) == [{"v": value}]


def test_queries_in_turn_share_one_sign_in(warehouse):
    for number in range(3):
        rows(SOURCE, "select :n", n=number)
    assert len({query.session for query in warehouse.queries()}) == 1


def test_ended_sessions_are_replaced_however_many_were_kept(warehouse):
    warehouse.slow(60)
    with ThreadPoolExecutor(transfer.TRIES + 1) as pool:
        running = [pool.submit(rows, SOURCE, "select 1 as n") for _ in range(transfer.TRIES + 1)]
        wait_until(lambda: len(warehouse.queries()) == len(running))
        warehouse.slow(0)
    assert all(future.result() == [{"n": 1}] for future in running)
    warehouse.expire_sessions()
    assert rows(SOURCE, "select 2 as n") == [{"n": 2}]


@pytest.mark.parametrize("code", ["390111", "390112", "390113", "390115", "401"])
def test_an_expired_session_is_dropped_and_the_query_runs_on_a_new_one(warehouse, code):
    rows(SOURCE, "select 1")
    warehouse.expire_sessions(code)
    assert rows(SOURCE, "select 2 as n") == rows(SOURCE, "select 2 as n") == [{"n": 2}]
    before, *after = (query.session for query in warehouse.queries())
    assert before != after[0] == after[1]


def test_a_result_in_json_is_read_as_one_in_arrow_is(warehouse):
    sent = [
        (column("A", "fixed", 38, 0), "7", 7),
        (column("B", "fixed", 10, 2), "1.25", Decimal("1.25")),
        (column("C", "real"), "0.1", 0.1),
        (column("D", "boolean"), "1", True),
        (column("E", "date"), "19782", date(2024, 2, 29)),
        (column("F", "timestamp_ntz", 0, 9), "253402300799.999999000", datetime.max),
        (column("G", "timestamp_ltz", 0, 9), "1.500000000", datetime(1970, 1, 1, 0, 0, 1, 500_000, UTC)),
        (column("H", "time", 0, 9), "61.500000000", time(0, 1, 1, 500_000)),
    ]
    described, texts, values = zip(*sent, strict=True)
    warehouse.can_json("select json", described, [texts, [None] * len(sent)])
    assert [tuple(row.values()) for row in rows(SOURCE, "select json")] == [values, (None,) * len(sent)]


def test_chunks_are_fetched_a_few_at_a_time_and_kept_in_order(warehouse):
    numbered_chunks(warehouse, 13)
    warehouse.slow_chunks(0.3)
    assert pulled(SOURCE, "select chunks")[1]["n"].to_pylist() == list(range(13))
    assert 1 < warehouse.most_chunks_at_once() <= 4


def test_a_failed_download_is_tried_again_and_no_row_is_doubled(warehouse):
    numbered_chunks(warehouse, 3)
    warehouse.fail_chunks(1)
    written, table = pulled(SOURCE, "select chunks")
    assert (written.rows, table["n"].to_pylist()) == (3, [0, 1, 2])


def test_bad_sql_is_sent_once_and_explained(warehouse):
    with pytest.raises(SourceError, match="NOWHERE does not exist"):
        rows(SOURCE, "select * from nowhere")
    assert len(warehouse.queries()) == 1


def test_a_refused_sign_in_is_tried_once_and_shows_no_secret(warehouse):
    warehouse.refuse_logins()
    with pytest.raises(LoginRefusedError, match=r'"test" failed.*Incorrect username or password') as raised:
        rows(SOURCE, "select 1")
    assert len(warehouse.logins()) == 1
    assert PASSWORD not in "".join(traceback.format_exception(raised.value))
    assert isinstance(pickle.loads(pickle.dumps(raised.value)), LoginRefusedError)


def test_an_unreachable_service_is_retried_and_is_no_refusal(warehouse, monkeypatch):
    monkeypatch.setattr(transfer, "TRIES", 2)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        settings = warehouse.settings | {"port": deaf.getsockname()[1], "login_timeout": 1}
        monkeypatch.setenv("SNOWFLAKE_CONNECTIONS", "[test]\n" + "\n".join(f"{k}={v!r}" for k, v in settings.items()))
        with pytest.raises(SourceError, match=r"could not be reached.*last of 2 tries") as raised:
            rows(SOURCE, "select 1")
    assert not isinstance(raised.value, LoginRefusedError)


def test_cancelling_aborts_that_query_at_the_server_and_no_other(warehouse):
    warehouse.slow(300)
    cancel = threading.Event()
    with ThreadPoolExecutor() as pool:
        doomed = pool.submit(fetch, SOURCE, Query("select 1", {}), cancel, max_rows=1)
        spared = pool.submit(rows, SOURCE, "select 2 as n")
        wait_until(lambda: len(warehouse.queries()) == 2)
        cancel.set()
        with pytest.raises(CancelledError):
            doomed.result()
        wait_until(lambda: any(query.status == "aborted" for query in warehouse.queries()))
        warehouse.slow(0)
    assert spared.result() == [{"n": 2}]
    assert {query.sql: query.status for query in warehouse.queries()} == {
        "select 1": "aborted",
        "select 2 as n": "done",
    }


def test_environment_variables_alone_sign_in_with_an_encrypted_key(warehouse, monkeypatch, tmp_path):
    key, pem = rsa.generate_private_key(65537, 2048), serialization.Encoding.PEM
    locked = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(b"sesame"))
    (tmp_path / "key.p8").write_bytes(locked)
    (tmp_path / "key.p8").chmod(0o600)
    warehouse.trust(key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo).decode())
    describe_in_environment(monkeypatch, warehouse, password="", private_key_file=tmp_path / "key.p8")

    monkeypatch.setenv("SNOWFLAKE_PRIVATE_KEY_FILE_PWD", "sesame")
    assert rows(SnowflakeSource(None), "select 1 as n") == [{"n": 1}]
    assert warehouse.logins() == [{"user": "tester", "authenticator": "SNOWFLAKE_JWT"}]

    monkeypatch.setenv("SNOWFLAKE_PRIVATE_KEY_FILE_PWD", "barley")
    with pytest.raises(LoginRefusedError) as raised:
        rows(SnowflakeSource(None), "select 1")
    assert "barley" not in str(raised.value)


def test_a_token_alone_signs_in(warehouse, monkeypatch, tmp_path):
    monkeypatch.setenv("SNOWFLAKE_HOME", str(tmp_path))
    describe_in_environment(monkeypatch, warehouse, password="", token="sesame")
    assert rows(SnowflakeSource(None), "select 1 as n") == [{"n": 1}]
    assert warehouse.logins() == [{"user": "tester", "authenticator": "PROGRAMMATIC_ACCESS_TOKEN"}]


def test_a_service_that_stays_busy_is_given_five_tries(warehouse, monkeypatch):
    monkeypatch.setattr(sessions, "_FIRST_PAUSE", 0)
    if not sessions.IS_VERSION_4:
        monkeypatch.setitem(sessions._DEFAULTS, "retry_max_attempts", 1)
    warehouse.expire_sessions()
    rows(SOURCE, "select 1")
    warehouse.reset()
    warehouse.busy(1000)
    with pytest.raises(SourceError, match="last of 5 tries"):
        rows(SOURCE, "select 2")
    assert len({query.session for query in warehouse.queries()}) == 5


def test_connector_4_passes_the_tests_in_which_it_differs(tmp_path):
    # The server's environment has it. Only the connector comes before this environment's packages.
    [packages] = PYTHON.parents[1].glob("lib/*/site-packages")
    if packages.parent.name != "python{}.{}".format(*sys.version_info):
        pytest.skip("the server's connector is compiled for another Python")
    (tmp_path / "snowflake").mkdir()
    (tmp_path / "snowflake" / "connector").symlink_to(packages / "snowflake" / "connector")
    code = (
        f"import sys, pytest; sys.path = [{str(tmp_path)!r}, *sys.path, {str(packages)!r}];"
        "import snowflake.connector as c; assert c.__version__.startswith('4.'); sys.exit(pytest.main(sys.argv[1:]))"
    )
    chosen = "stays_busy or in_json or expired_session or token_alone or time_zone or reaches_the_server"
    options = [__file__, "-q", "-k", chosen, "-p", "no:cacheprovider", "--basetemp", tmp_path / "runs"]
    ended = subprocess.run([sys.executable, "-c", code, *options], capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stdout + ended.stderr


def test_a_query_s_columns_are_known_without_pulling_a_row(warehouse):
    query = Query("select 1.5::number(10, 2) as price, :name as name; -- the end", {"name": "x"})
    assert columns(SOURCE, query) == pa.schema({"price": pa.decimal128(10, 2), "name": pa.string()})
    assert warehouse.queries()[0].sql.endswith("limit 0")


@pytest.mark.parametrize(
    ("setting", "zone", "declared"),
    [
        ("", "America/Los_Angeles", "the default of the Snowflake user TESTER"),
        ('timezone = "Europe/Oslo"', "Europe/Oslo", "Europe/Oslo"),
        ('session_parameters = {TIMEZONE = "Asia/Tokyo"}', "Asia/Tokyo", "Asia/Tokyo"),
    ],
)
def test_the_time_zone_stays_the_user_s_and_is_named(warehouse, monkeypatch, setting, zone, declared):
    monkeypatch.setenv("SNOWFLAKE_CONNECTIONS", (warehouse.folder / "connections.toml").read_text() + setting)
    assert SOURCE.declared_zone().startswith(declared)
    assert warehouse.logins() == []
    assert SOURCE.time_zone() == zone

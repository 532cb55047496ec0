"""A subset's rows are those that its query gives, for every type of key."""

import threading
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.cache.decimals import decimal_hint
from sweepfleet.cache.sources import FilesSource, SnowflakeSource, fetch
from sweepfleet.cache.sql import Query
from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.fleet.subsets import make_subset, make_subsets, parse_subset
from sweepfleet.orchestrator.fleet.subsets_query import QueriedSubsets
from tests.sources.reading import pulled, rows
from tests.support.rows import Pulls
from tests.support.warehouse import column
from tests.support.workspace import Workspace

NEVER = threading.Event()
SNOWFLAKE = SnowflakeSource("test")
FINITE = {"allow_nan": False, "allow_infinity": False}
WIDE = Decimal("9" * 28 + "." + "9" * 10)
# Each type with its name in Snowflake, the values that are always tried, and the others.
KEYS = {
    pa.string(): ("varchar", ["", "01", "1", " 1"], st.text(st.sampled_from(list("aA0%_,= '\"\né😀")), max_size=3)),
    pa.int64(): ("int", [2**63 - 1, 2**63 - 2], st.integers(-(2**63), 2**63 - 1)),
    pa.uint64(): (None, [2**64 - 1, 2**64 - 2], st.integers(0, 2**64 - 1)),
    pa.float32(): (None, [2.1, 1e-40], st.floats(width=32, **FINITE)),
    pa.float64(): ("double", [0.1 + 0.2, 0.3, 1e300], st.floats(**FINITE)),
    pa.decimal128(38, 10): ("number(38, 10)", [WIDE, Decimal(0)], st.decimals(-1000, 1000, places=10)),
    pa.bool_(): ("boolean", [], st.booleans()),
    pa.date32(): ("date", [date.min, date.max], st.dates()),
    pa.timestamp("us"): ("timestamp_ntz", [datetime.max, datetime(1969, 12, 31, 23, 59, 59, 1)], st.datetimes()),
    pa.timestamp("ns"): (None, [], st.datetimes(datetime(1700, 1, 1), datetime(2200, 1, 1))),
    pa.timestamp("us", "UTC"): ("timestamp_tz", [], st.datetimes(datetime(2, 1, 1), timezones=st.just(UTC))),
}
few_examples = settings(max_examples=3, suppress_health_check=[HealthCheck.function_scoped_fixture])


def ask(source):
    return lambda query, most: fetch(source, query, NEVER, max_rows=most)


def queried(source, sql="select distinct k from t"):
    return QueriedSubsets(Query(sql, {}), source.dialect, ask(source))


def files(folder, keys):
    pq.write_table(pa.table({"k": keys, "n": range(len(keys))}), folder / "t.parquet")
    return FilesSource(folder)


def draw_keys(data, arrow_type):
    _, always, others = KEYS[arrow_type]
    drawn = data.draw(st.lists(others, min_size=1, max_size=4))
    return [None, *always, *drawn, drawn[0]]


def assert_subsets_add_up(source, count):
    listed = queried(source)
    found = []
    for subset in make_subsets(listed.rows, listed.kinds):
        assert make_subset(parse_subset(subset.label), listed.kinds).id == subset.id
        own = rows(source, "select n from t where k = :k", **subset.values)
        assert own, subset.label
        found += [row["n"] for row in own]
    assert sorted(found) == list(range(count))


@pytest.mark.parametrize("arrow_type", KEYS, ids=str)
@few_examples
@given(st.data())
def test_the_subsets_rows_add_up_to_the_table_in_files(tmp_path, arrow_type, data):
    keys = draw_keys(data, arrow_type)
    assert_subsets_add_up(files(tmp_path, pa.array(keys, arrow_type)), len(keys))


@pytest.mark.parametrize("arrow_type", [each for each in KEYS if KEYS[each][0]], ids=str)
@few_examples
@given(st.data())
def test_the_subsets_rows_add_up_to_the_table_in_snowflake(warehouse, arrow_type, data):
    keys = draw_keys(data, arrow_type)
    texts = ["null" if key is None else "'" + str(key).replace("'", "''") + "'" for key in keys]
    warehouse.execute(f"create or replace table t (k {KEYS[arrow_type][0]}, n int)")
    warehouse.execute("insert into t values " + ", ".join(f"({text}, {n})" for n, text in enumerate(texts)))
    assert_subsets_add_up(SNOWFLAKE, len(keys))


@pytest.mark.parametrize("test", ["k = :k", ":k = t.k", "k in (:k, 7)", "k is not distinct from :k and :k > 2"])
def test_a_typed_float_finds_its_rows_in_a_column_of_either_width(tmp_path, test):
    for width in (pa.float32(), pa.float64()):
        source = files(tmp_path, pa.array([2.1, 2.2], width))
        assert rows(source, f"select n from t where {test}", k=2.1) == [{"n": 0}]
    assert rows(files(tmp_path, [float(np.float32(2.1))]), f"select n from t where {test}", k=2.1) == []


@pytest.fixture
def listed(tmp_path):
    """List a fleet's subsets as a batch does, and give the warnings too."""
    workspace = Workspace(tmp_path)
    workspace.write_fleet(query='"select n from t where k = :k"', subsets='"select distinct k from t"')

    def listed(keys, **request):
        source, spec = files(tmp_path / "data", keys), workspace.spec(**request)
        return spec.list_subsets(ask(source)), spec.warnings

    return listed


def test_a_typed_float_is_the_subset_that_the_query_gives(listed):
    keys = pa.array([2.1], pa.float32())
    assert listed(keys, subsets=[{"k": "2.1"}, {"k": 2.1}]) == listed(keys)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        (pa.array([1.0, float("nan")]), "k=nan"),
        (pa.array([1.0, float("-inf")]), "k=-inf"),
        (pa.array([0, 3_000_000], pa.date32()), "k=10183-09-21"),
    ],
)
def test_a_key_that_cannot_be_bound_is_named_and_the_others_train(listed, keys, named):
    subsets, [warning] = listed(keys)
    assert [subset.values for subset in subsets] == [{"k": keys[0].as_py()}]
    assert f"not trained: {named}." in warning
    with pytest.raises(SweepfleetError, match=named):
        listed(keys[1:])


@pytest.mark.parametrize("zone", [None, "UTC"])
def test_keys_that_differ_in_nanoseconds_are_refused_with_a_fix_that_works(tmp_path, zone):
    source = files(tmp_path, pa.array([1000, 1001], pa.timestamp("ns", zone)))
    with pytest.raises(SweepfleetError, match=r"k=1970-01-01 00:00:00.000001001.*date_trunc\('microsecond', k\)"):
        queried(source)
    [key] = queried(source, "select distinct date_trunc('microsecond', k) as k from t").rows
    assert len(rows(source, "select n from t where date_trunc('microsecond', k) = :k", **key)) == 2


def test_snowflake_is_asked_for_the_nanoseconds_that_it_does_not_send(warehouse):
    warehouse.execute("create or replace table t as select '2024-01-31'::timestamp_ntz as k")
    assert queried(SNOWFLAKE).rows == [{"k": datetime(2024, 1, 31)}]
    # fakesnow holds no nanoseconds, so the answer to the second query is canned.
    found = pa.array([(0, 1001)], pa.struct([("epoch", pa.int64()), ("fraction", pa.int32())]))
    warehouse.can(warehouse.queries()[1].sql, [column("K0", "timestamp_ntz", 0, 9)], [[found]])
    with pytest.raises(SweepfleetError, match=r"k=1970-01-01 00:00:00.000001 has digits below a microsecond"):
        queried(SNOWFLAKE)
    warehouse.can(warehouse.queries()[1].sql, [column("K0", "timestamp_ntz", 0, 9)], [])


@pytest.mark.parametrize(
    "key", [pd.Timestamp(1001), np.datetime64(1001, "ns"), pd.NaT, "1970-01-01 00:00:00.000001001"], ids=repr
)
def test_a_listed_timestamp_is_never_rounded(key):
    with pytest.raises(SweepfleetError, match=r"^at.*whole microseconds"):
        make_subset({"at": key}, {"at": "timestamp"})
    assert make_subset({"at": np.datetime64(1000, "ns")}, {"at": None}).values == {
        "at": datetime(1970, 1, 1, 0, 0, 0, 1)
    }


def test_connections_share_a_snapshot_only_in_one_time_zone(warehouse, monkeypatch, tmp_path):
    store = Store(str(tmp_path / "store"))
    warehouse.set_user_zones(cy="Asia/Tokyo")

    def pulls(user, **more):
        settings = warehouse.settings | {"user": user, "role": "ml"} | more
        monkeypatch.setenv("SNOWFLAKE_CONNECTIONS", "[test]\n" + "\n".join(f"{k}={v!r}" for k, v in settings.items()))
        return Pulls(store, SNOWFLAKE, "select 1 as n").run().pulled[0]

    assert [pulls("ann"), pulls("bob"), pulls("ann", timezone="Europe/Oslo")] == [True, False, True]
    assert not pulls("ann")
    assert pulls("cy")


@pytest.mark.parametrize("use", [lambda price: 2.0 * price, np.isnan, np.log], ids=["product", "isnan", "log"])
def test_the_error_that_a_decimal_causes_points_to_a_cast_that_mends_it(warehouse, use):
    def price(cast):
        return pulled(SNOWFLAKE, f"select 1.25::number(10, 2){cast} as price")[1]["price"].to_numpy()

    with pytest.raises(TypeError) as raised:
        use(price(""))
    assert "price::double" in decimal_hint(f"TypeError: {raised.value}")
    assert use(price("::double")) == use(1.25)
    assert decimal_hint("TypeError: unsupported operand type(s) for *: 'float' and 'NoneType'") == ""

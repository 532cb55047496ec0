import os
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
import tenacity

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.cache.sources import SnowflakeSource
from sweepfleet.cache.targets import Forecast, open_target, parse_target, snowflake
from sweepfleet.cache.targets.casts import CANNOT, cast_column, label_type
from tests.support.forecasts import read_forecasts
from tests.support.warehouse import PASSWORD
from tests.support.warehouse import warehouse as start_warehouse

DAY = date(2026, 1, 31)


def forecast(region, units=(1.5,), day=DAY, model="m1", **more):
    return Forecast({"region": region}, {"run_date": day}, model, pa.table({"units": units, **more}))


class Place:
    """A target, which each `write` opens as a new batch would."""

    def __init__(self, name, warehouse=None):
        self.name, self.warehouse = name, warehouse

    def open(self, *forecasts):
        target = open_target(self.name, SnowflakeSource("test"))
        try:
            target.check([each.labels for each in forecasts])
        except SweepfleetError:
            target.close()
            raise
        return target

    def write(self, *forecasts):
        target = self.open(*forecasts)
        try:
            return target.replace(forecasts)
        finally:
            target.close()

    def rows(self, *names):
        rows = read_forecasts(self.name, self.warehouse)
        return [tuple(row[name] for name in names) for row in rows] if names else rows


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with start_warehouse(tmp_path_factory.mktemp("warehouse")) as started:
        yield started


@pytest.fixture
def table(server, monkeypatch):
    server.reset()
    monkeypatch.setattr(snowflake, "BACK_OFF", tenacity.wait_none())
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    return Place(f"snowflake:db.public.t{uuid.uuid4().hex}", server)


@pytest.fixture
def folder(tmp_path):
    return Place(str(tmp_path / "forecasts"))


@pytest.fixture
def bucket(s3_server):
    return Place(s3_server.new_store_url())


@pytest.fixture(params=["folder", "bucket", "table"])
def place(request):
    return request.getfixturevalue(request.param)


def test_a_forecast_replaces_only_the_rows_with_its_keys_and_params(place):
    before = date(2026, 1, 30)
    old = [forecast(region, [1.0, 2.0]) for region in ("a", "b", "c", None)]
    assert place.write(*old, forecast("a", [7.0], day=before)) == [None] * 5
    again = [forecast("a", [3.0], day="2026-01-31", model=None), forecast("b", []), forecast(None, [4.0])]
    assert place.write(*again) == [None] * 3
    assert place.rows("region", "run_date", "units", "model_id") == [
        ("a", before, 7.0, "m1"),
        ("a", DAY, 3.0, None),
        ("c", DAY, 1.0, "m1"),
        ("c", DAY, 2.0, "m1"),
        (None, DAY, 4.0, "m1"),
    ]


def test_values_come_back_as_they_were_written(place):
    row = {
        "at": datetime(2026, 3, 8, 2, 30, 0, 123456),
        "instant": datetime(2026, 3, 8, 2, 30, tzinfo=UTC),
        "day": date(1969, 12, 31),
        "count": 2**62 + 1,
        "price": Decimal("12.34"),
        "ratio": 0.1,
        "sold": True,
        "order": "\\N",
    }
    keys = {"id": 7, "since": datetime(2026, 1, 1, 12, tzinfo=UTC), "share": Decimal("0.5"), "new": False}
    for _ in range(2):
        assert place.write(Forecast(keys, {"rate": 0.1}, "m1", pa.Table.from_pylist([row]))) == [None]
    assert place.rows() == [{**keys, "rate": 0.1, **row, "model_id": "m1"}]


def test_keys_and_names_stay_text(place):
    keys = ["../up", "/", "o'; --", '"', "%s?", "x" * 5000, "x" * 5001, "é漢", "A", "a", None, "null", "", "007", 7]
    name = 'a "b"; %s\''
    forecasts = [Forecast({name: key}, {}, "m1", pa.table({f"{name}2": [n]})) for n, key in enumerate(keys)]
    assert place.write(*forecasts) == [None] * len(keys)
    assert place.write(Forecast({name: "7"}, {}, "m2", pa.table({f"{name}2": [99]}))) == [None]
    assert dict(place.rows(name, f"{name}2")) == {**{key: n for n, key in enumerate(keys[:-1])}, "7": 99}


def test_a_forecast_that_does_not_fit_keeps_its_rows_and_the_others_go_in(place):
    place.write(*(forecast(region, [1]) for region in "abcdef"))
    problems = place.write(
        forecast("a", [2], extra=[1]),
        forecast("b", [2.5]),
        forecast("c", [2], model_id=["x"]),
        forecast("d", [2], Region=["other"]),
        forecast("e", [2], UNITS=[2]),
        forecast("f", [2.0], Region=["f"]),
    )
    causes = ["(units, extra)", "whole numbers", "adds itself", "other values", "apart from case"]
    assert all(cause in problem for cause, problem in zip(causes, problems, strict=False)), problems
    assert "has (units)" in problems[0].lower()
    assert problems[-1] is None
    assert place.rows("region", "units") == [*((region, 1) for region in "abcde"), ("f", 2)]


def test_the_first_forecasts_settle_the_types_together(place):
    (problem,) = place.write(forecast("a", [None]))
    assert "only nulls" in problem
    assert place.write(forecast("a", [], wrong=[])) == [None]
    assert place.write(forecast("a", [1], note=[None]), forecast("b", [1.5], note=["x"])) == [None, None]
    turned = pa.table({"note": pa.array(["y"]).dictionary_encode(), "units": pa.array([2], pa.int8())})
    assert place.write(Forecast({"region": "c"}, {"run_date": DAY}, "m1", turned)) == [None]
    assert place.rows("units", "note") == [(1.0, None), (1.5, "x"), (2.0, "y")]


def test_check_refuses_labels_that_the_target_does_not_have(place):
    place.write(forecast("a"))
    for params, cause in [({}, "keys and params"), ({"run_date": DAY, "n": 1}, "keys and"), ({"run_date": 1}, "dates")]:
        with pytest.raises(SweepfleetError, match=cause):
            place.open(Forecast({"region": "a"}, params, None, pa.table({})))


def test_two_batches_that_find_the_target_new_agree_on_its_columns(place):
    first, second = forecast("a"), forecast("b", other=[1])
    one, two = place.open(first), place.open(second)
    assert one.replace([first]) == [None]
    # As if the second had looked just before the first made the target.
    two._offer_columns(pa.schema([("region", pa.string()), ("other", pa.int64())]))
    assert "(units, other)" in two.replace([second])[0]
    one.close(), two.close()
    assert place.rows("region") == [("a",)]


def test_two_batches_that_write_at_once_leave_the_rows_of_one(place):
    together = threading.Barrier(2, timeout=60)

    def batch(count):
        forecasts = [forecast(region, [float(count)] * count) for region in "abc"]
        target = place.open(*forecasts)
        together.wait()
        problems = target.replace(forecasts)
        target.close()
        return problems

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(batch, [2, 3])) == [[None] * 3] * 2
    rows = place.rows("region", "units")
    for region in "abc":
        assert [units for key, units in rows if key == region] in ([2.0] * 2, [3.0] * 3)


def rewrite_in_a_process(place, first=""):
    code = f"{first}\nfrom {__name__} import *\nPlace({place.name!r}).write(forecast('a', [9.0]))"
    return subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parents[2])


def test_every_reader_takes_the_folder_as_it_is_after_a_kill(folder):
    folder.write(forecast("a", [1.0, 2.0]), forecast("b", []), forecast("x=y", [3.0]))
    killed = rewrite_in_a_process(folder, "import os; os.fsync = lambda _: os.kill(os.getpid(), 9)")
    assert killed.wait() == -9
    (left,) = Path(folder.name).parent.glob(".forecasts.unfinished/*")
    for rows in (
        ds.dataset(folder.name).to_table(),
        duckdb.read_parquet(folder.name).to_arrow_table(),
        duckdb.read_parquet(f"{folder.name}/*.parquet").to_arrow_table(),
        pl.read_parquet(folder.name).to_arrow(),
    ):
        assert rows.column_names == ["region", "run_date", "units", "model_id"]
        assert sorted(rows["units"].to_pylist()) == [1.0, 2.0, 3.0]
    os.utime(left, (0, 0))
    folder.write(forecast("a"))
    assert not left.exists()


@pytest.mark.slow
def test_a_kill_between_delete_and_insert_leaves_the_old_rows(table):
    table.write(forecast("a", [1.0, 2.0]))
    stop = (
        "import os\nfrom sweepfleet.cache.targets.snowflake import SnowflakeTarget as T\n"
        "run, T._try_writing = T._run, lambda _: None\n"
        "T._run = lambda self, sql, *a: os.kill(os.getpid(), 9) if sql.startswith('insert') else run(self, sql, *a)"
    )
    assert rewrite_in_a_process(table, stop).wait() == -9
    assert table.rows("units") == [(1.0,), (2.0,)]
    assert table.write(forecast("a", [3.0])) == [None]
    assert table.rows("units") == [(3.0,)]


def test_stored_files_keep_their_names(folder):
    folder.write(forecast("emea"))
    assert sorted(file.name for file in Path(folder.name).iterdir()) == [
        "0-columns.parquet",
        "forecast-emea-2026-01-31-af2bd68c6e6d7282b12f78d6d48dfba0.parquet",
    ]


def test_a_data_set_outlives_its_file_of_columns(folder):
    folder.write(forecast("a"))
    Path(folder.name, "0-columns.parquet").unlink()
    assert [problem is None for problem in folder.write(forecast("a", [2]), forecast("b", other=[1]))] == [True, False]
    assert folder.rows("units") == [(2.0,)]


def test_check_refuses_a_place_that_is_not_for_forecasts(tmp_path, s3_server):
    (tmp_path / "notes.txt").write_text("mine")
    for name, cause in [
        (tmp_path, "notes.txt"),
        (tmp_path / "notes.txt", "A file is where a folder should be"),
        (tmp_path / "notes.txt" / "below", "A file is where a folder should be"),
        ("s3://no-such-bucket/forecasts", "Create its bucket"),
        ("nothing://bucket/forecasts", "Correct the URL"),
    ]:
        with pytest.raises(SweepfleetError, match=cause):
            Place(str(name)).open(forecast("a"))
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_a_write_to_s3_is_one_request(bucket, s3_server):
    bucket.write(forecast("a"))
    target, bucket.url = bucket.open(forecast("a")), bucket.name
    assert s3_server.count_requests(bucket, lambda: target.replace([forecast("a"), forecast("b")])) == 2


def test_a_table_that_the_user_made_works_and_its_constraints_fail_one_forecast(table):
    table.name = 'snowflake:db.public."My ""own"".table"'
    table.warehouse.execute(
        f'create table {table.name[10:]} (model_id text, "units" number(6, 2) not null, run_date text, region text)'
    )
    table.write(forecast("b", [1]))
    problems = table.write(forecast("a", [12.3]), forecast("b", [None]), forecast("c", [0.125]), forecast("d", [4]))
    assert [problem is None for problem in problems] == [True, False, False, True]
    assert sorted(table.rows("region", "units")) == [("a", Decimal("12.3")), ("b", 1), ("d", 4)]


def test_check_refuses_a_table_that_cannot_be_written(table):
    table.warehouse.execute(f"create table {table.name[10:]} (region text, units float)")
    with pytest.raises(SweepfleetError, match=r"lacks \(run_date, model_id\)"):
        table.open(forecast("a"))
    with pytest.raises(SweepfleetError, match="schema exist"):
        Place("snowflake:db.nowhere.t").open(forecast("a"))
    table.warehouse.refuse_logins()
    with pytest.raises(SweepfleetError, match="Signing in") as refused:
        table.open(forecast("a"))
    assert PASSWORD not in str(refused.value)


def test_many_forecasts_share_a_transaction_in_a_session_that_is_renewed(table):
    forecasts = [forecast(str(n)) for n in range(200)]
    target = table.open(*forecasts)
    table.warehouse.reset()
    table.warehouse.expire_sessions()
    assert target.replace(forecasts) == [None] * 200
    target.close()
    assert [query.sql for query in table.warehouse.queries()].count("begin") == 1
    assert len(table.rows()) == 200


@pytest.mark.parametrize(
    ("given", "wanted", "fits"),
    [
        (pa.array(["a"], pa.string_view()), pa.string(), True),
        (pl.Series(["a"], dtype=pl.Categorical).to_arrow(compat_level=pl.CompatLevel.newest()), pa.string(), True),
        (pa.array([1000], pa.timestamp("ns")), pa.timestamp("us"), True),
        (pa.array([datetime(2026, 1, 1)]), pa.date32(), True),
        (pa.array([Decimal("0.1")]), pa.float64(), True),
        (pa.array([[1]]), pa.list_(pa.float64()), True),
        (pa.array([1001], pa.timestamp("ns")), pa.timestamp("us"), False),
        (pa.array([datetime(2026, 1, 1, 12)]), pa.date32(), False),
        (pa.array([datetime(2026, 1, 1)]), pa.timestamp("us", "UTC"), False),
        (pa.array([2**53 + 1]), pa.float64(), False),
        (pa.array([Decimal("0.12345678901234567891")]), pa.float64(), False),
        (pa.array([12345]), pa.decimal128(6, 2), False),
        (pa.array([1e-30]), pa.decimal128(38, 0), False),
        (pa.array([float("nan")]), pa.decimal128(38, 0), False),
        (pa.array(["1"]), pa.int64(), False),
        (pa.array([{"a": 1, "b": 2}]), pa.struct([("a", pa.int64())]), False),
    ],
)
def test_a_column_is_cast_only_without_loss(given, wanted, fits):
    if fits:
        assert cast_column(pa.chunked_array([given]), wanted).type == wanted
    else:
        with pytest.raises(CANNOT):
            cast_column(pa.chunked_array([given]), wanted)


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([None, 1], pa.int64()),
        ([1, 2.5], pa.float64()),
        ([2**70], pa.decimal128(38, 0)),
        ([None], pa.string()),
        ([1, "a"], pa.string()),
        ([datetime(2026, 1, 1), datetime(2026, 1, 1, tzinfo=UTC)], pa.string()),
    ],
)
def test_a_label_gets_a_type_that_holds_all_its_values(values, kind):
    assert label_type(values) == kind


def test_a_target_is_named_in_full():
    names = ["out/../f/", "file:///f", "s3://b/f/", 'Snowflake:a.b."c.d"']
    assert [parse_target(name, Path("/p")) for name in names] == ["/p/f", "/f", "s3://b/f", 'snowflake:a.b."c.d"']


@pytest.mark.parametrize(
    "text",
    ["", "s3:/b", "s3://", "snowflak:a.b.c", "snowflake:a.b", "snowflake:a.b.c;", "s3://a:hush@b/f", "s3://b?k=hush"],
)
def test_a_misspelled_target_is_refused(text):
    with pytest.raises(SweepfleetError) as refused:
        parse_target(text, Path("/p"))
    assert "hush" not in str(refused.value)

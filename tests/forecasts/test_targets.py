"""What holds for every kind of target: labels and columns."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, date, datetime
from decimal import Decimal
from itertools import permutations
from math import nan
from pathlib import Path

import polars as pl
import pyarrow as pa
import pytest

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.orchestrator.forecasts import Forecast, parse_target
from sweepfleet.orchestrator.forecasts.casts import CANNOT, cast_column, label_type
from tests.forecasts.places import DAY, WRITTEN, Place, as_each_reader_sees, forecast


def test_a_forecast_replaces_only_the_rows_with_its_keys_and_params(place):
    before = date(2026, 1, 30)
    old = [forecast(region, [1.0, 2.0]) for region in ("a", "b", "c", None)]
    assert place.write(*old, forecast("a", [7.0], day=before)) == [WRITTEN] * 5
    again = [forecast("a", [3.0], day="2026-01-31", model=None), forecast("b", []), forecast(None, [4.0])]
    assert place.write(*again) == [WRITTEN] * 3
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
        assert place.write(Forecast(keys, {"rate": 0.1}, "m1", pa.Table.from_pylist([row]))) == [WRITTEN]
    assert place.rows() == [{**keys, "rate": 0.1, **row, "model_id": "m1"}]


def test_keys_and_names_stay_text(place):
    keys = ["../up", "/", "o'; --", '"', "%s?", "x" * 5000, "x" * 5001, "é漢", "A", "a", None, "null", "", "007", 7]
    name = 'a "b"; %s\''
    forecasts = [Forecast({name: key}, {}, "m1", pa.table({f"{name}2": [n]})) for n, key in enumerate(keys)]
    assert place.write(*forecasts) == [WRITTEN] * len(keys)
    assert place.write(Forecast({name: "7"}, {}, "m2", pa.table({f"{name}2": [99]}))) == [WRITTEN]
    assert dict(place.rows(name, f"{name}2")) == {**{key: n for n, key in enumerate(keys[:-1])}, "7": 99}


def test_a_forecast_that_does_not_fit_keeps_its_rows_and_the_others_go_in(place):
    place.write(*(forecast(region, [2**53 + 1]) for region in "abcdef"))
    outcomes = place.write(
        forecast("a", ["two"], extra=[1]),
        forecast("b", [2.5]),
        forecast("c", [2], model_id=["x"]),
        forecast("d", [2], Region=["other"]),
        forecast("e", [2], UNITS=[2]),
        forecast("f", [2], Region=["f"]),
    )
    causes = ["has text there", "holds whole numbers", "adds itself", "other values", "apart from case"]
    assert all(cause in each.error for cause, each in zip(causes, outcomes, strict=False)), outcomes
    assert outcomes[-1] == WRITTEN
    assert place.rows("region", "units") == [*((region, 2**53 + 1) for region in "abcde"), ("f", 2)]
    assert "extra" not in place.rows()[0]


def test_columns_widen_and_earlier_nights_get_them_too(place):
    yesterday = date(2026, 1, 30)
    assert place.write(forecast("a", [], wrong=[])) == [WRITTEN]
    assert place.write(forecast("a", [0], yesterday, note=[nan], low=[None], on=[DAY])) == [WRITTEN]
    noon = datetime(2026, 2, 1, 12)
    assert place.write(forecast("b", [1.5], note=["x"], low=[1], high=[2.5], on=[noon])) == [WRITTEN]
    turned = pa.table({"NOTE": pa.array(["y"]).dictionary_encode(), "units": pa.array([2], pa.int8())})
    assert place.write(Forecast({"region": "c"}, {"run_date": DAY}, "m1", turned)) == [WRITTEN]
    assert place.rows("region", "units", "note", "low", "high", "on") == [
        ("a", 0.0, None, None, None, datetime(2026, 1, 31)),
        ("b", 1.5, "x", 1, 2.5, noon),
        ("c", 2.0, "y", None, None, None),
    ]


@pytest.mark.parametrize("together", [False, True])
def test_the_columns_do_not_depend_on_which_subset_is_first(tmp_path, together):
    forecasts = [
        forecast("a", [0], note=[nan], tags=[[]], price=[1]),
        forecast("b", [1.5], note=[None], tags=[[1]], price=[Decimal("0.5")]),
        forecast("c", [2], note=["x"], tags=[[0.5]], price=[nan], low=[1]),
    ]
    seen = []
    for number, order in enumerate(permutations(forecasts)):
        with closing((place := Place(str(tmp_path / str(number)))).open(*order)) as target:
            outcomes = target.replace(order) if together else [target.replace([each])[0] for each in order]
        assert outcomes == [WRITTEN] * 3
        first, *others = as_each_reader_sees(place.name)
        assert all(sorted(each["units"].to_pylist()) == [0, 1.5, 2] for each in others)
        seen.append(({field.name: field.type for field in first.schema}, first.sort_by("region").to_pylist()))
    assert all(each == seen[0] for each in seen)
    assert [seen[0][0][name] for name in ("units", "note", "low")] == [pa.float64(), pa.string(), pa.int64()]


def test_check_refuses_labels_that_the_target_does_not_have(place):
    place.write(forecast("a"))
    for params, cause in [({}, "keys and params"), ({"run_date": DAY, "n": 1}, "keys and"), ({"run_date": 1}, "dates")]:
        with pytest.raises(SweepfleetError, match=cause):
            place.open(Forecast({"region": "a"}, params, None, pa.table({})))


def test_two_batches_that_find_the_target_new_agree_on_its_columns(place):
    first, second = forecast("a", [1]), forecast("b", other=[1])
    with closing(place.open(first)) as one, closing(place.open(second)) as two:
        assert one.replace([first]) == two.replace([second]) == [WRITTEN]
        assert one.replace([forecast("c", [3])]) == [WRITTEN]
    assert place.rows("region", "units", "other") == [("a", 1, None), ("b", 1.5, 1), ("c", 3, None)]


def test_of_two_batches_that_write_at_once_the_one_with_newer_rows_wins(place):
    together = threading.Barrier(2, timeout=60)

    def batch(count):
        forecasts = [forecast(region, [float(count)] * count, as_of=count) for region in "abc"]
        target = place.open(*forecasts)
        together.wait()
        problems = target.replace(forecasts)
        target.close()
        return problems

    with ThreadPoolExecutor() as threads:
        older, newer = threads.map(batch, [2, 3])
    assert newer == [WRITTEN] * 3
    assert not any(each.error for each in older)
    assert place.rows("region", "units") == [(region, 3.0) for region in "abc" for _ in range(3)]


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
        (pa.array([1.0, nan]), pa.decimal128(38, 0), False),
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
    [
        *("", "~no-such-user/f", "s3:/b", "s3://", "s3://a:hush@b/f", "s3://b?k=hush"),
        *("snowflak:a.b.c", "snowflake:a.b", "snowflake:a.b.c;"),
    ],
)
def test_a_misspelled_target_is_refused(text):
    with pytest.raises(SweepfleetError) as refused:
        parse_target(text, Path("/p"))
    assert "hush" not in str(refused.value)

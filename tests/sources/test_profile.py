"""A profile describes the values, however the rows were cut into batches and parts."""

from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from sweepfleet.cache.rows import profile
from sweepfleet.cache.rows.profile import Profile, Profiler


def profiles(table, counts=None):
    profiler = Profiler(table.schema, len(counts or [0]))
    for batch in table.to_batches():
        profiler.update(batch, counts)
    return profiler.profiles()


def test_means_are_of_the_finite_absolute_values_of_every_kind_of_number():
    table = pa.table(
        {
            "tiny": pa.array([-128, 0, 2, None], pa.int8()),
            "unsigned": pa.array([2**64 - 1] * 4, pa.uint64()),
            "float": pa.array([-3, float("nan"), float("inf"), 1], pa.float32()),
            "money": [Decimal("-1.50"), Decimal("2.50"), None, None],
            "gone": pa.array([None] * 4, pa.float64()),
            "text": list("abcd"),
            "flag": [True] * 4,
            "day": [date(1970, 1, 3), None, date(1969, 1, 1), None],
            "at": pa.array([datetime(1970, 1, 1, 0, 1)] * 4, pa.timestamp("s")),
            "never": pa.array([None] * 4, pa.date32()),
        }
    )
    means = {"tiny": 43.3333, "unsigned": 1.84467e19, "float": 2, "money": 2, "gone": 0}

    assert profiles(table) == [Profile(means, {"day": 2, "at": 60})]


def test_a_sum_that_overflows_still_gives_a_number():
    assert np.isfinite(profiles(pa.table({"x": [1.7e308] * 3}))[0].means["x"])


@pytest.mark.parametrize("seed", range(5))
def test_each_part_has_the_profile_that_it_would_have_alone(seed, monkeypatch):
    monkeypatch.setattr(profile, "_ROWS_AT_ONCE", 16)
    draw = np.random.default_rng(seed)
    counts = draw.choice([0, 0, 1, 5, 40], 30).tolist()
    values, gaps = draw.integers(-99, 99, sum(counts)), draw.random(sum(counts)) < 0.2
    table = pa.table({"x": pa.array(values, mask=gaps), "at": pa.array(values, pa.timestamp("s"), mask=gaps)})

    for found, end, count in zip(profiles(table, counts), np.cumsum(counts), counts, strict=True):
        own = values[end - count : end][~gaps[end - count : end]]
        assert found.means == {"x": pytest.approx(np.abs(own).mean() if len(own) else 0, rel=1e-5)}
        assert found.latest == ({"at": own.max()} if len(own) else {})

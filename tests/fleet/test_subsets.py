from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.orchestrator.fleet.subsets import MAX_SUBSETS, Subset, check_shape, make_subset, parse_subset

TEXT = st.text(st.sampled_from(list("01a/=, '\"{\\\né")), max_size=4)
COLUMNS = [
    TEXT,
    st.integers(),
    st.decimals(allow_nan=False, allow_infinity=False),
    st.floats(allow_nan=False, allow_infinity=False),
    st.booleans(),
    st.dates(),
    st.datetimes(),
]


@st.composite
def subsets_of_one_fleet(draw):
    columns = {name: st.none() | draw(st.sampled_from(COLUMNS)) for name in "ab"}
    return draw(st.lists(st.fixed_dictionaries(columns).map(Subset), min_size=2, max_size=8))


@given(subsets_of_one_fleet())
def test_subsets_share_an_id_or_a_label_only_if_they_are_equal(subsets):
    for one in subsets:
        for other in subsets:
            assert (one.id == other.id) == (one.values == other.values)
            assert one.label != other.label or one.id == other.id


@given(subsets_of_one_fleet())
def test_a_label_typed_back_is_the_same_subset(subsets):
    for subset in subsets:
        assert make_subset(parse_subset(subset.label), subset.kinds).id == subset.id


@pytest.mark.parametrize(
    ("typed", "kind", "value"),
    [
        ("7", "integer", 7),
        ("007", "integer", 7),
        ("007", "text", "007"),
        (7, "text", "7"),
        (np.int64(7), "integer", 7),
        ("1.50", "decimal", Decimal("1.5")),
        ("TRUE", "boolean", True),
        ("2026-01-31", "date", date(2026, 1, 31)),
        ("2026-01-31 08:00", "timestamp", datetime(2026, 1, 31, 8)),
        (None, "integer", None),
    ],
)
def test_a_typed_value_takes_its_column_s_type(typed, kind, value):
    found = make_subset({"KEY": typed}, {"key": kind}).values["key"]

    assert (found, type(found)) == (value, type(value))


def test_one_moment_in_two_time_zones_is_one_subset():
    noon = datetime(2026, 1, 1, 12, tzinfo=UTC)

    assert Subset({"at": noon}).id == Subset({"at": noon.astimezone(timezone(timedelta(hours=2)))}).id


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"stor": 1}, 'Did you mean "store"'),
        ({"store": "seven"}, "needs a whole number"),
        ({"store": float("nan")}, "cannot be bound"),
        ({"store": 10**4200}, "the limit is 4,096"),
    ],
)
def test_a_wrong_subset_is_refused_with_the_cause(row, message):
    with pytest.raises(SweepfleetError, match=message):
        make_subset(row, {"store": "integer"})


def test_too_many_subsets_are_refused():
    with pytest.raises(SweepfleetError, match="a batch takes 100,000"):
        check_shape([{"store": 1}] * (MAX_SUBSETS + 1))

from datetime import date, datetime

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.orchestrator.lanes.forecast_table import as_table

DAYS = pd.date_range("2026-04-01", periods=2)
MONTHS = pd.period_range("2026-04", periods=2, freq="M", name="month")
FIRSTS = [date(2026, 4, 1), date(2026, 5, 1)]


def frame(index=None, **more):
    return pd.DataFrame({"y": [1, 2], **more}, index=index)


@pytest.mark.parametrize(
    ("value", "columns"),
    [
        (frame(), {}),
        (pl.DataFrame({"y": [1, 2]}), {}),
        (frame(MONTHS), {"month": FIRSTS}),
        (frame(month=MONTHS), {"month": FIRSTS}),
        (frame(month=MONTHS.astype(object)), {"month": FIRSTS}),
        (frame(month=pd.Categorical(MONTHS)), {"month": FIRSTS}),
        (frame(month=[MONTHS[0], pd.NaT]), {"month": [FIRSTS[0], None]}),
        (pa.table(frame(month=MONTHS)), {"month": FIRSTS}),
        (
            frame(at=pd.period_range("2026-04-01", periods=2, freq="6h")),
            {"at": [datetime(2026, 4, 1, hour) for hour in (0, 6)]},
        ),
        (frame(pd.MultiIndex.from_arrays([["a", "b"], [7, 8]], names=["sku", None])), {"sku": ["a", "b"]}),
        (frame(sku=["a", "b"]).set_index("sku", drop=False), {"sku": ["a", "b"]}),
    ],
)
def test_a_frame_keeps_its_index_and_its_periods_are_dates(value, columns):
    assert as_table("predict", value).to_pydict() == {"y": [1, 2], **columns}


def test_columns_of_two_levels_get_plain_names():
    columns = pd.MultiIndex.from_tuples([("y", 0.1), ("y", 0.9), ("note", "")])
    wide = pd.DataFrame([[1, 2, "a"], [3, 4, "b"]], DAYS.rename("day"), columns)
    assert as_table("predict", wide).column_names == ["day", "y_0.1", "y_0.9", "note"]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (frame(DAYS), "The index of the frame that predict returned has no name"),
        (frame(pd.MultiIndex.from_arrays([["a", "b"], DAYS], names=["sku", None])), r"Level 1 .*\['sku', 'day'\]"),
        (frame(DAYS.rename("y")), '"y" twice'),
        (frame(note=[1, "a"]), 'The column "note"'),
        (pd.Series([1]), "a Series, which is no table"),
    ],
)
def test_what_would_be_lost_is_refused_by_name(value, cause):
    with pytest.raises(SweepfleetError, match=cause):
        as_table("predict", value)

"""Which forecasts are suspect, and which settings of the checks are refused."""

from datetime import date, timedelta

import pyarrow as pa
import pytest

import sweepfleet as sf
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.norms import Norm
from sweepfleet.orchestrator.policy.batch_checks import BatchChecks
from sweepfleet.orchestrator.policy.forecast_checks import measure, with_forecast

NAN, SUBSET = float("nan"), Subset({})
GIVEN = pa.table({"price": [1.5, None, 2.5], "units": [3.0, 4.0, None]})


def measured(columns):
    return measure(pa.table(columns), lambda: GIVEN)


def reason(columns, earlier=(10,), **checks):
    usual = ()
    for night, units in enumerate(earlier):
        usual = with_forecast(usual, date(2026, 1, 1) + timedelta(night), measured({"units": [units]}))
    checks = BatchChecks(norm=Norm(forecasts={SUBSET.id: usual}), forecast=100, **checks)
    return suspicion.reason if (suspicion := checks.of_forecast(SUBSET, measured(columns))) else None


@pytest.mark.parametrize(
    ("columns", "is_suspect"),
    [
        ({"price": [1.5, 2.5], "forecast": [NAN, 1.0]}, True),
        ({"price": [1.5, 2.5], "units": [NAN, NAN]}, True),
        ({"ahead": [1, 2], "units": [None, None]}, True),
        ({"price": [1.5, None], "units": [7, 8]}, False),
        ({"low": [NAN, 1.0], "units": [7.0, 8.0]}, False),
        ({"note": [None, None], "units": [7, 8]}, False),
        ({"label": ["up", None]}, False),
    ],
)
def test_a_row_needs_a_number_that_predict_made_and_did_not_just_pass_on(columns, is_suspect):
    assert bool(reason(columns)) == is_suspect


def test_the_scored_column_may_have_no_gap():
    columns = {"low": [1.0, 1.0], "units": [7, None]}

    assert (reason(columns), reason(columns, scored="UNITS")) == (None, 'its forecast has NaN or null in "units"')


@pytest.mark.parametrize(
    ("earlier", "is_suspect"),
    [([], False), ([0, 0], False), ([50], False), ([49], True), ([50, *[1] * 6], False), ([50, *[1] * 7], True)],
)
def test_a_size_is_compared_with_the_largest_of_the_last_seven(earlier, is_suspect):
    assert bool(reason({"units": [-5000.0]}, earlier)) == is_suspect


@pytest.mark.parametrize(
    "setting",
    [{"rows": 0.5}, {"rows": False}, {"coverage": 50}, {"late": "yes"}, {"forecast": NAN}, {"custom": lambda: None}],
)
def test_a_setting_that_makes_no_sense_is_refused(setting):
    with pytest.raises(sf.SweepfleetError, match=f"In Checks, {next(iter(setting))} is .* or None to switch it off"):
        sf.Checks(**setting)

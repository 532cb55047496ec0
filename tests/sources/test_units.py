import pytest

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.units import counted, parse_duration


def test_counts_are_written_in_full():
    assert [counted(n, "row") for n in (1, 0.25, 2.0, 1_234_567)] == ["1 row", "0.25 rows", "2 rows", "1,234,567 rows"]


@pytest.mark.parametrize(("written", "meant"), [("1h30", "1h30m"), ("2d 12", "2d12h"), ("5m30", "5m30s")])
def test_a_duration_that_lacks_its_last_unit_is_refused_with_the_likely_one(written, meant):
    with pytest.raises(SweepfleetError, match=f'Did you mean "{meant}"'):
        parse_duration(written, "max_age")


def test_a_duration_may_have_several_units_or_be_a_number_of_seconds():
    assert [parse_duration(each, "max_age") for each in ("1h30m", "90", 1.5)] == [5400, 90, 1.5]

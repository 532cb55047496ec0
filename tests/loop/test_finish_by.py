"""Which moment --finish-by means."""

import time
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from sweepfleet import SweepfleetError
from sweepfleet.orchestrator.batch.finish_by import Due, deadline_of

PARIS = ZoneInfo("Europe/Paris")


@pytest.fixture
def in_paris(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "Europe/Paris")
        time.tzset()
        yield
    time.tzset()


def at(text):
    return datetime.fromisoformat(f"2026-{text}")


CLOCK_CHANGES = [
    ("03-28T22:00+01", "06:00", "03-29T06:00+02"),
    ("03-29T01:00+01", "02:30", "03-29T03:00+02"),
    ("10-24T22:00+02", "06:00", "10-25T06:00+01"),
    ("10-25T01:00+02", "02:30", "10-25T02:30+02"),
    ("10-25T02:15+01", "02:30", "10-25T02:30+01"),
]


@pytest.mark.parametrize(
    ("now", "finish_by", "meant"),
    [
        ("01-05T02:00+01", "06:00", "01-05T06:00+01"),
        ("01-05T22:00+01", " 6:00:30 ", "01-06T06:00:30+01"),
        ("01-05T06:10+01", "06:00", "01-05T06:00+01"),
        ("01-05T00:10+01", "23:50", "01-04T23:50+01"),
        ("01-05T07:01+01", "06:00", "01-06T06:00+01"),
        ("01-05T02:00+01", "1h30m", "01-05T03:30+01"),
        ("03-29T01:00+01", timedelta(hours=2), "03-29T04:00+02"),
        *CLOCK_CHANGES,
    ],
)
def test_by_hand_it_is_the_next_such_time_here_unless_that_has_just_passed(in_paris, now, finish_by, meant):
    assert deadline_of(finish_by, now=at(now).timestamp()) == at(meant).timestamp()


@pytest.mark.parametrize(
    ("due", "finish_by", "meant"),
    [("01-05T02:00+01", "06:00", "01-05T06:00+01"), ("01-05T06:30+01", "06:00", "01-06T06:00+01"), *CLOCK_CHANGES],
)
@pytest.mark.parametrize("hours_late", [0, 9])
def test_a_scheduled_run_goes_by_its_schedule_however_late_it_starts(due, finish_by, meant, hours_late):
    now = at(due).timestamp() + 3600 * hours_late

    assert deadline_of(finish_by, Due(at(due), PARIS, True), now=now) == at(meant).timestamp()


@pytest.mark.parametrize("text", ["", "6", "0600", "6am", "24:00", "06:60", "06.00", "0m", "-5m", "1h30", "99999w", 90])
def test_anything_else_is_refused_with_an_example(text):
    with pytest.raises(SweepfleetError, match=r"such as 06:00.* such as 90m"):
        deadline_of(text)

"""Which rows a batch may replace, in each kind of target."""

from contextlib import closing
from datetime import date, timedelta

import pytest

from sweepfleet.base.errors import SweepfleetError
from tests.forecasts.places import WRITTEN, forecast

EARLY, LATE = date(2026, 1, 6), date(2026, 1, 11)


@pytest.fixture(params=["folder", "own_table"])
def place(request):
    return request.getfixturevalue(request.param)


def test_issued_rows_stay_unless_accepted_and_a_subset_without_any_gets_them(place):
    place.write(forecast("a", [1.0], EARLY), forecast("b", [], EARLY))
    with closing(place.open(forecast("a", day=EARLY))) as slow:
        place.write(forecast("z", [2.0], LATE))
        kept, *others = slow.replace([forecast(region, [3.0], EARLY) for region in "abc"])
    assert f"The forecasts for 2026-01-06 in {place.name} were kept" in kept.kept
    assert others == [WRITTEN] * 2
    assert place.rows("region", "units") == [("a", 1), ("b", 3), ("c", 3), ("z", 2)]
    assert place.write(forecast("a", [4.0], EARLY), accept=True) == [WRITTEN]
    assert place.rows("region", "units")[0] == ("a", 4)


def test_a_date_far_ahead_is_not_the_latest(place):
    place.write(forecast("a", day=LATE))
    place.write(forecast("a", day=date.today() + timedelta(3)))
    assert place.write(forecast("a", day=LATE)) == [WRITTEN]


def test_newer_rows_win_even_against_accept_and_even_if_there_are_none(place):
    with closing(place.open(forecast("a"), accept=True)) as slow:
        place.write(forecast("a", [2.0], as_of=2), forecast("b", [], as_of=2))
        outcomes = slow.replace([forecast(region, [1.0], as_of=1) for region in "abc"])
    assert ["newer rows" in (each.kept or "") for each in outcomes] == [True, True, False]
    assert place.rows("region", "units") == [("a", 2), ("c", 1)]


def test_a_no_promote_batch_neither_replaces_nor_holds_back_a_normal_one(place):
    place.write(forecast("a", [1.0], EARLY, as_of=1))
    kept, written = place.write(*(forecast(region, [2.0], EARLY, as_of=9) for region in "ab"), no_promote=True)
    assert ("without --no-promote" in kept.kept, written) == (True, WRITTEN)
    place.write(forecast("a", [2.0], LATE, as_of=9), no_promote=True)
    assert "issued later" in place.write(forecast("b", day=EARLY, as_of=10), no_promote=True)[0].kept
    assert place.write(*(forecast(region, [3.0], EARLY, as_of=2) for region in "ab")) == [WRITTEN] * 2
    assert place.write(forecast("b", [4.0], EARLY, as_of=11), no_promote=True, accept=True) == [WRITTEN]
    assert sorted(place.rows("region", "run_date", "units")) == [("a", EARLY, 3), ("a", LATE, 2), ("b", EARLY, 4)]


def test_a_fleet_cannot_replace_the_rows_of_another(place):
    refused = pytest.raises(SweepfleetError, match='the fleet "first"')
    with closing(place.open(forecast("a", day=EARLY), fleet="second")) as began_at_once:
        place.write(forecast("a", [1.0], EARLY), fleet="first")
        with refused:
            began_at_once.replace([forecast("a", day=EARLY)])
    for day, accept in [(EARLY, False), (EARLY, True), (LATE, False)]:
        with refused:
            place.open(forecast("a", day=day), fleet="second", accept=accept)
    assert place.rows("units") == [(1.0,)]


def test_fleets_may_share_a_target_and_one_may_take_over_from_another(place):
    place.write(forecast("a", day=EARLY), fleet="first")
    assert place.write(forecast("b", day=LATE), fleet="second") == [WRITTEN]
    assert place.write(forecast("a", day=EARLY), fleet="first") == [WRITTEN]
    for days, accept in [(1, True), (2, False)]:
        assert place.write(forecast("b", day=LATE + timedelta(days)), fleet="third", accept=accept) == [WRITTEN]

"""Seeded stories in which a batch is killed, or overtaken by another, just before or after any write of a file."""

import random
from collections import defaultdict
from contextlib import closing, suppress
from datetime import timedelta

import pytest

from sweepfleet.orchestrator.forecasts.files import TargetFiles
from sweepfleet.orchestrator.forecasts.parquet import data_set
from sweepfleet.orchestrator.forecasts.parquet import target as parquet
from tests.forecasts.places import DAY, as_each_reader_sees, forecast


class Killed(BaseException):
    pass


class Story:
    """Each batch has a number, which is the age of its rows and is in all of them. Their count follows from it."""

    def __init__(self, place, seed):
        self.place, self.dice = place, random.Random(seed)
        self.numbers = self.dice.sample(range(1, 1000), 999)
        self.seen, self.depth, self.kills, self.races = {}, 0, 0, 0

    def batch(self):
        dice, number = self.dice, self.numbers.pop()
        day, regions = DAY - timedelta(dice.randrange(2)), dice.sample("abcdefghijkl", dice.randint(1, 8))
        count, kind = 1 + number % 3, float if dice.random() < 0.1 else int
        more = {f"new{number}": [0] * count} if dice.random() < 0.15 else {}
        forecasts = [forecast(region, [kind(number)] * count, day, as_of=number, **more) for region in regions]
        self.depth += 1
        with suppress(Killed), closing(self.place.open(*forecasts, accept=True)) as target:
            outcomes = target.replace(forecasts[:3]) + target.replace(forecasts[3:])
            assert not any(each.error for each in outcomes)
            seen = self.look()
            assert all(seen[day, region] >= number for region in regions)
        self.depth -= 1

    def disturb(self):
        luck = self.dice.random()
        if luck < 0.04:
            self.kills += 1
            self.look()
            raise Killed
        if luck < 0.2 and self.depth == 1:
            self.races += 1
            self.batch()

    def look(self):
        found = defaultdict(list)
        for day, region, units in self.place.rows("run_date", "region", "units"):
            found[day, region].append(units)
        assert all(units == [units[0]] * (1 + int(units[0]) % 3) for units in found.values()), "partial or doubled"
        assert all(slot in found and found[slot][0] >= number for slot, number in self.seen.items()), "lost"
        self.seen = {slot: units[0] for slot, units in found.items()}
        return self.seen


@pytest.mark.parametrize(("kind", "seed", "batches"), [("folder", 0, 30), ("folder", 1, 30), ("bucket", 2, 8)])
def test_no_subset_is_ever_partial_doubled_or_lost(request, monkeypatch, kind, seed, batches):
    monkeypatch.setattr(parquet, "FULL_AT", 3)
    monkeypatch.setattr(parquet, "MOST_FORECASTS", 4)
    monkeypatch.setattr(data_set, "FILES_AT_ONCE", 1)
    place, swap = request.getfixturevalue(kind), TargetFiles.swap
    story = Story(place, seed)
    place.write(forecast("a", [0]))

    def disturbed(self, name, *more):
        if name.startswith("."):
            return swap(self, name, *more)
        story.disturb()
        has_won = swap(self, name, *more)
        story.disturb()
        return has_won

    with monkeypatch.context() as patch:
        patch.setattr(TargetFiles, "swap", disturbed)
        for _ in range(batches):
            story.batch()

    place.open(forecast("a")).close()
    story.look()
    assert story.kills >= 2 <= story.races
    if kind == "folder":
        assert len({(len(rows), *rows.column_names) for rows in as_each_reader_sees(place.name)}) == 1

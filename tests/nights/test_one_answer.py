"""After a kill or a loss in the store, `best` and `predict` take the same model, or both stop."""

import itertools
from contextlib import suppress
from pathlib import Path

import pytest

import sweepfleet as sf
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal import serving
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.results.results import open_store
from tests.support.memory_store import Killed, intercepted

EMEA = {"region": "emea"}


@pytest.fixture
def shop(make_shop):
    shop = make_shop()
    for day, units in ((2, 10), (3, 20)):
        shop.sell(units, day - 1)
        shop.run(day)
    return shop


def test_a_promotion_that_is_killed_at_any_write_has_happened_for_all_commands_or_for_none(shop):
    first, answers = sf.results("demand").history(EMEA)[0], []
    for writes in range(2):
        done = itertools.count()

        def before(operation, _, done=done, writes=writes):
            if operation == "put" and next(done) == writes:
                raise Killed

        with suppress(Killed):
            serving.promote(FleetRecords(intercepted(open_store(None), before), "demand"), Subset(EMEA).id, first.id)
            pytest.fail("It was not killed.")
        [forecast], [status] = shop.predict(3)["subsets"], shop.status()["subsets"]
        assert sf.results("demand").best(EMEA).id == forecast["model"] == status["serving"]
        answers.append(shop.units()[3])

    assert answers == [20, 10]


def test_without_the_newest_commit_nothing_is_predicted(shop, command):
    (newest := max(Path().glob(".sweepfleet/fleets/demand/journal/*.commit"))).unlink()

    assert newest.name in command("best", "demand", status=2).err
    assert newest.name in shop.predict(3, status=2)["error"]
    assert shop.units() == {2: 10, 3: 20}

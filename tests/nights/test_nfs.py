"""If the answer to a link() is lost, NFSv3 sends it again, and answers EEXIST to the link that it has just made."""

import errno
import os

import pytest

import sweepfleet as sf
from sweepfleet.base.record import Record
from sweepfleet.cache.store import Store
from sweepfleet.cache.store.leases import Lease


class Note(Record, frozen=True):
    writer: str


@pytest.fixture(autouse=True)
def _lost_answers(monkeypatch):
    link = os.link

    def sent_twice(source, target):
        link(source, target)
        raise FileExistsError(errno.EEXIST, "File exists", target)

    monkeypatch.setattr(os, "link", sent_twice)


@pytest.fixture
def store(tmp_path):
    store = Store(str(tmp_path))
    store.initialise()
    return store


def test_the_first_writer_wins_and_the_second_loses(store):
    assert [store.create("note.json", Note(writer=name)) for name in "ab"] == [True, False]
    assert store.read("note.json", Note).writer == "a"


def test_a_lease_goes_to_one_contender_and_then_to_the_next(store):
    first, second = Lease(store, "pull"), Lease(store, "pull")
    assert (first.try_acquire(), second.try_acquire()) == (True, False)
    first.release()
    assert second.try_acquire()
    second.release()


def test_nights_train_commit_and_write_each_thing_once(make_shop, trials):
    shop = make_shop()
    for day, units in ((2, 10), (3, 20)):
        shop.sell(units, day - 1)
        shop.run(day)

    assert shop.units() == {2: 10, 3: 20}
    assert (len(trials), len(sf.results("demand").history({"region": "emea"}))) == (4, 2)

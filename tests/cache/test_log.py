from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sweepfleet.cache.store import DamagedRecordError, Store, StoreError
from sweepfleet.cache.store import log as log_module
from sweepfleet.cache.store.log import Log


class Words:
    """A list of words in a log."""

    def __init__(self, store):
        self.log, self.words = Log(store, "words"), []

    def read(self):
        for commit in self.log.read_on():
            self.words = [*([] if commit.is_fold else self.words), *commit.content.decode().split()]
        return self.words

    def add(self, *words):
        for word in words:
            while not self.log.append(word.encode()):
                self.read()
            self.words.append(word)
        return self

    def fold(self):
        return self.log.fold(" ".join(self.words).encode())


def once_before(monkeypatch, method, meanwhile):
    real = getattr(Store, method)

    def paused(*arguments, **options):
        monkeypatch.setattr(Store, method, real)
        meanwhile()
        return real(*arguments, **options)

    monkeypatch.setattr(Store, method, paused)


def test_racing_writers_that_fold_lose_and_double_nothing(store):
    def write(name):
        writer = Words(store)
        for number in range(6):
            writer.add(f"{name}{number}")
            if number % 2:
                writer.fold()

    with ThreadPoolExecutor() as threads:
        list(threads.map(write, "abc"))

    reader = Words(store)
    assert sorted(reader.read()) == [f"{name}{number}" for name in "abc" for number in range(6)]
    assert reader.fold()
    assert len(store.names("words")) == 2


def test_a_writer_that_slept_through_a_fold_loses_the_number_that_it_freed(store):
    sleeper = Words(store).add("a")
    Words(store).add("b", "c").fold()

    assert not sleeper.log.append(b"late")
    assert Words(store).read() == sleeper.read() == ["a", "b", "c"]


def test_a_writer_whose_commit_was_folded_before_it_looked_has_won(store, monkeypatch):
    once_before(monkeypatch, "names", lambda: Words(store).add("b").fold())

    assert Words(store).log.append(b"a")
    assert Words(store).read() == ["a", "b"]


def test_a_writer_that_cannot_know_whether_it_won_says_so(store, monkeypatch):
    monkeypatch.setattr(log_module, "_WRITERS_REMEMBERED", 2)
    once_before(monkeypatch, "names", lambda: Words(store).add("b", "c").fold())

    with pytest.raises(StoreError, match="cannot tell"):
        Words(store).log.append(b"a")


@pytest.mark.parametrize("is_taken_again", [False, True])
def test_a_reader_that_slept_through_a_fold_reads_the_fold(store, monkeypatch, is_taken_again):
    writer = Words(store).add("a")
    once_before(monkeypatch, "read_many", lambda: (writer.fold(), is_taken_again and Words(store).log.append(b"late")))

    assert Words(store).read() == ["a"]


@pytest.mark.parametrize("number", [2, 3, 4], ids=["the fold", "a commit", "the newest"])
@pytest.mark.parametrize("damage", ["missing", "empty", "changed"])
def test_a_damaged_commit_is_named(tmp_path, number, damage):
    store = Store(str(tmp_path))
    writer = Words(store).add("a")
    writer.fold()
    file = Path(store.locate(writer.add("b", "c").log.path(number)))

    if damage == "missing":
        file.unlink()
    else:
        file.write_bytes(b"" if damage == "empty" else file.read_bytes()[:-1] + b"x")

    with pytest.raises(DamagedRecordError, match=file.name):
        Words(store).read()

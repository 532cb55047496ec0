"""One contract for every kind of store."""

import errno
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from sweepfleet.base.record import Record
from sweepfleet.cache.store import DamagedRecordError, MissingFileError, Store, StoreError


class Note(Record, frozen=True):
    text: str


def write(store, path, content):
    def produce(writer):
        with writer.open() as file:
            file.write(content)

    return store.write_blob(path, produce)[0]


def test_of_many_writers_exactly_one_creates_a_record(store):
    with ThreadPoolExecutor(8) as threads:
        won = list(threads.map(lambda n: store.create("a/1.json", Note(text=str(n))), range(8)))

    assert won.count(True) == 1
    assert store.read("a/1.json", Note).text == str(won.index(True))


def test_what_is_missing_reads_as_nothing(store):
    store.create("a/1.json", Note(text="one"))

    assert store.read("a/2.json", Note) is None
    assert store.read_all(["a/1.json", "a/2.json"], Note) == {"a/1.json": Note(text="one")}
    assert (store.names("b"), store.walk("b"), store.exists("b/1.json")) == ([], [], False)
    store.delete("b/1.json")
    store.delete_tree("b")


def test_a_listing_shows_what_another_writer_has_added_since(store):
    store.create("a/2.json", Note(text="two"))
    assert store.numbers("a") == [2]

    pickle.loads(pickle.dumps(store)).create("a/10.json", Note(text="ten"))

    assert store.numbers("a") == [2, 10]
    assert {(file.path, file.size) for file in store.walk("a")} == {("a/2.json", 14), ("a/10.json", 14)}


def test_a_listing_has_files_and_folders_and_nothing_of_a_neighbour(store):
    for path in ("a/1.json", "a/2/deep/x", "ab/3.json"):
        store.replace(path, b"1")

    assert store.names("a") == ["1.json", "2"]
    assert {"a", "ab", "format.json"} <= set(store.names(""))


def test_deleting_a_tree_takes_odd_names_and_spares_its_neighbours(store):
    for path in ("a/x[1]*.pt", "a/deep/y", "ab/z"):
        store.replace(path, b"1")

    store.delete_tree("a")

    assert [file.path for file in store.walk("a") + store.walk("ab")] == ["ab/z"]


@pytest.mark.parametrize("content", [b"", b"rows" * 1000])
def test_a_blob_comes_back_whole_or_not_at_all(store, tmp_path, content):
    blob = write(store, "blobs/one", content)
    store.download(blob, tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == content

    store.replace(blob.path, content + b"!")
    with pytest.raises(MissingFileError, match="checksum"):
        store.download(blob, tmp_path / "copy")


def test_a_writer_that_raises_leaves_nothing(store):
    def produce(writer):
        with writer.open() as file:
            file.write(b"half" * 1000)
            assert store.names("blobs") == []
            raise KeyError("the producer's own")

    with pytest.raises(KeyError):
        store.write_blob("blobs/one", produce)

    assert store.walk("blobs") == []


def test_a_passing_fault_is_retried_and_a_lost_answer_still_counts_as_won(store):
    real, calls = store._backend.put, []

    def lose_the_first_answer(*arguments, **named):
        calls.append(arguments)
        real(*arguments, **named)
        if len(calls) == 1:
            raise ConnectionResetError

    with mock.patch.object(store._backend, "put", lose_the_first_answer):
        assert store.create("a/1.json", Note(text="mine"))

    assert len(calls) == 2


def test_a_store_that_stays_away_is_named(store):
    impatient = Store(store.url, patience=0.1)
    with (
        mock.patch.object(impatient._backend, "read", side_effect=TimeoutError("no answer")),
        pytest.raises(StoreError, match="cannot be reached: no answer"),
    ):
        impatient.read("a/1.json", Note)


def test_the_403_of_gcs_is_a_refusal(tmp_path):
    store = Store(str(tmp_path), patience=0.1)
    with (
        mock.patch.object(store._backend, "read", side_effect=OSError("Forbidden: b/bucket/o/a\nno access")),
        pytest.raises(StoreError, match="refused: Forbidden"),
    ):
        store.read_bytes("a")


def test_a_damaged_record_is_named(store):
    store.replace("a/1.json", b'{"text": "on')

    with pytest.raises(DamagedRecordError, match=r"a/1\.json is damaged") as raised:
        store.read_folder("a", Note)

    sent = pickle.loads(pickle.dumps(raised.value))
    assert (type(sent), str(sent), sent.path) == (DamagedRecordError, str(raised.value), "a/1.json")


def test_damaged_records_can_be_set_aside(store):
    store.replace("a/1.json", b"")
    store.create("a/2.json", Note(text="two"))
    damaged = []

    assert store.read_folder("a", Note, damaged) == [Note(text="two")]
    assert [error.path for error in damaged] == ["a/1.json"]


def test_a_newer_format_says_upgrade(store):
    store.replace("format.json", b'{"format": 4}')

    with pytest.raises(StoreError, match=r"format 4.*upgrade"):
        store.initialise()


def test_a_disk_that_fills_gives_a_clear_error_and_no_file(tmp_path):
    program = f"""
import resource
from tests.cache.test_store import Store, StoreError, write
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
try:
    write(Store({str(tmp_path)!r}), "blobs/one", bytes(1_000_000))
except StoreError as error:
    print(error)
"""
    printed = subprocess.run([sys.executable, "-B", "-c", program], capture_output=True, text=True, check=True).stdout

    assert "no space left" in printed
    assert "sweepfleet gc" in printed
    assert Store(str(tmp_path)).walk("blobs") == []


def test_a_record_that_meets_a_full_disk_leaves_the_old_one(tmp_path):
    store = Store(str(tmp_path))
    store.replace("a.json", Note(text="old"))

    with (
        mock.patch.object(os, "fsync", side_effect=OSError(errno.ENOSPC, "full")),
        pytest.raises(StoreError, match="no space left"),
    ):
        store.replace("a.json", Note(text="new"))

    assert store.read("a.json", Note).text == "old"
    assert [file.path for file in store.walk("")] == ["a.json"]


def test_a_store_that_cannot_create_exclusively_is_refused():
    class Careless(MemoryFileSystem):
        protocol = "careless"

        def pipe_file(self, path, value, mode="overwrite", **named):
            super().pipe_file(path, value)

    fsspec.register_implementation("careless", Careless)

    with pytest.raises(StoreError, match="cannot create a file exclusively"):
        Store("careless://store").initialise()


def test_a_missing_bucket_is_named(s3_server):
    with pytest.raises(StoreError, match="Create its bucket"):
        Store("s3://no-such-bucket/store").initialise()


def test_a_url_with_a_password_is_refused_without_showing_it():
    with pytest.raises(StoreError, match="password") as refusal:
        Store("s3://key:hunter2@bucket/store")

    assert "hunter2" not in str(refusal.value)


def test_a_missing_file_among_many_costs_no_second_read(store):
    store.replace("there", b"1")

    with mock.patch.object(store._backend, "read", wraps=store._backend.read) as read:
        assert store.read_many(["there", "missing"] * 10) == [b"1", None] * 10

    assert read.call_count == 20

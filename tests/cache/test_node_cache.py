import errno
import gc
import io
import os
import pickle
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.cache import mapped, node_cache, prepared
from sweepfleet.cache.data import Data, Staged
from sweepfleet.cache.node_cache import NodeCache
from sweepfleet.cache.store import DiskFullError, Store
from tests.cache.test_store import write


@pytest.fixture
def store(tmp_path):
    return Store(str(tmp_path / "store"))


@pytest.fixture
def cache(tmp_path):
    return NodeCache(tmp_path / "cache", limit=2_500)


@pytest.fixture
def blobs(store):
    return [write(store, f"blobs/{n}", bytes([n]) * 1_000) for n in range(3)]


def use(cache, store, blob):
    with cache.held(store, blob, ".parquet") as copy:
        return copy.read_bytes()


def test_a_blob_is_copied_once(cache, store, blobs):
    first = use(cache, store, blobs[0])
    store.delete(blobs[0].path)

    assert use(cache, store, blobs[0]) == first == bytes(1_000)


def test_the_least_recently_used_goes_first(cache, store, blobs):
    for blob, used in ((blobs[0], 200), (blobs[1], 100)):
        use(cache, store, blob)
        os.utime(cache.root / blob.checksum, (used, used))

    use(cache, store, blobs[2])

    assert cache.checksums() == {blobs[0].checksum, blobs[2].checksum}


def test_many_small_blobs_are_seldom_measured_and_stay_few(store, tmp_path, monkeypatch):
    monkeypatch.setattr(node_cache, "_MAX_ENTRIES", 20)
    cache, blobs = NodeCache(tmp_path / "cache"), [write(store, f"blobs/{n}", bytes([n])) for n in range(60)]

    with mock.patch.object(node_cache, "_size", wraps=node_cache._size) as measured:
        for blob in blobs:
            use(cache, store, blob)

    assert measured.call_count < 4 * len(blobs)
    assert blobs[-1].checksum in cache.checksums()
    assert len(cache.checksums()) <= 20


@pytest.mark.parametrize("loses_its_tally", [False, True])
def test_a_derived_file_counts_with_its_real_size(cache, store, blobs, loses_its_tally):
    use(cache, store, blobs[0])
    with cache.held(store, blobs[1], ".parquet") as copy:
        cache.derived(copy, ".arrow", 10, lambda file: file.write_bytes(bytes(1_000)))
        if loses_its_tally:
            cache.root.with_name("cache.tally").write_bytes(b"")

    assert cache.checksums() == {blobs[1].checksum}


def test_what_is_in_use_is_never_evicted(cache, store, blobs):
    with cache.held(store, blobs[0], ".parquet") as oldest:
        use(cache, store, blobs[1])
        use(cache, store, blobs[2])

        assert oldest.read_bytes() == bytes(1_000)
        assert len(cache.checksums()) == 2


def test_a_damaged_copy_is_fetched_again(cache, store, blobs):
    with cache.held(store, blobs[0], ".parquet") as copy:
        copy.chmod(0o644)
        copy.write_bytes(b"x" * 1_000)

    assert use(cache, store, blobs[0]) == bytes(1_000)


def test_a_blob_larger_than_the_cache_names_the_setting(cache, store):
    with pytest.raises(SweepfleetError, match=r"3 kB.*2\.5 kB.*limits\.node_cache"):
        use(cache, store, write(store, "blobs/large", bytes(3_000)))


def test_all_that_is_not_in_use_can_be_evicted(cache, store, blobs):
    assert cache.evict_unused() == 0
    use(cache, store, blobs[0])

    with cache.held(store, blobs[1], ".parquet"):
        assert cache.evict_unused() == 1_000
        assert cache.checksums() == {blobs[1].checksum}


@pytest.mark.parametrize(
    "full",
    [
        mock.patch.object(shutil, "disk_usage", return_value=mock.Mock(free=100)),
        mock.patch.object(Path, "mkdir", side_effect=OSError(errno.ENOSPC, "full")),
        mock.patch.object(Store, "download", side_effect=OSError(errno.ENOSPC, "full")),
    ],
    ids=["seen beforehand", "at a folder", "at the copy"],
)
def test_a_full_disk_is_named_as_such(store, blobs, tmp_path, full):
    with full, pytest.raises(DiskFullError, match=r"disk of .*cluster\.node_dir") as raised:
        use(NodeCache(tmp_path / "cache"), store, blobs[0])

    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


def test_a_table_is_mapped_and_a_damaged_one_is_made_again(store, tmp_path):
    cache, table, parquet = NodeCache(tmp_path / "cache"), pa.table({"units": np.arange(100_000)}), io.BytesIO()
    pq.write_table(table, parquet)
    blob = write(store, "blobs/rows", parquet.getvalue())

    for _ in range(2):
        with cache.held(store, blob, ".parquet") as copy:
            data = Data(Staged({"region": "emea"}, cache, copy, table.nbytes))
            data.table()
            gc.collect()
            allocated = pa.total_allocated_bytes()
            read = data.table()
            assert pa.total_allocated_bytes() <= allocated
            assert read == table
            del read
            copy.with_suffix(".arrow").chmod(0o644)
            copy.with_suffix(".arrow").write_bytes(b"damaged")


def test_a_value_is_prepared_once_and_again_if_its_file_is_lost(store, tmp_path):
    make = mock.Mock(side_effect=lambda: prepared.write(store, "key", [1, 2]))

    def value_on(node):
        with prepared.held(store, NodeCache(tmp_path / node), "key", "rows", make) as (path, _):
            return mapped.load(path)

    assert (value_on("a"), value_on("b"), make.call_count) == ([1, 2], [1, 2], 1)
    store.delete(prepared.find(store, "key").path)
    assert (value_on("c"), make.call_count) == ([1, 2], 2)

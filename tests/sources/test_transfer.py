import errno
import io
import threading
from contextlib import contextmanager, nullcontext

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tenacity

from sweepfleet.base.errors import CancelledError
from sweepfleet.cache.rows import parquet
from sweepfleet.cache.rows.parquet import pull
from sweepfleet.cache.sources import FilesSource, SourceError, fetch, transfer
from sweepfleet.cache.sources.base import TransientError
from sweepfleet.cache.sql import Query
from tests.sources.reading import pulled

QUERY = Query("select * from range(200000) t(n)", {})


class Flaky:
    """A source whose first reads break after one batch."""

    dialect = "duckdb"

    def __init__(self, failures, on_failure=lambda: None):
        self.failures, self.on_failure, self.reads = failures, on_failure, 0

    @contextmanager
    def read(self, query, cancel):
        self.reads += 1
        yield pa.RecordBatchReader.from_batches(pa.schema({"n": pa.int64()}), self.batches())

    def batches(self):
        yield pa.record_batch({"n": [1]})
        if self.reads <= self.failures:
            self.on_failure()
            raise TransientError("The line dropped.")
        yield pa.record_batch({"n": [2]})


class Pipe:
    """A file that can only be written, and holds so many bytes."""

    def __init__(self, room):
        self.data, self.room = b"", room
        self.full = OSError(errno.ENOSPC, "No space left on device")

    def write(self, data):
        if len(self.data) + len(data) > self.room:
            raise self.full
        self.data += bytes(data)


def test_a_pull_needs_only_write_and_reports_what_it_wrote(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "ROW_GROUP_BYTES", 1_000_000)
    pipe = Pipe(10**9)
    written = pull(FilesSource(tmp_path), QUERY, lambda: nullcontext(pipe), threading.Event())
    file = pq.ParquetFile(io.BytesIO(pipe.data))
    assert file.read()["n"].to_pylist() == list(range(200_000))
    assert file.num_row_groups == 2
    assert (written.rows, written.memory) == (200_000, pytest.approx(1_600_000, rel=0.05))
    assert written.digest == pulled(FilesSource(tmp_path), f"from ({QUERY.sql} order by n desc)")[0].digest


def test_no_rows_still_give_a_file_with_the_schema(tmp_path):
    written, table = pulled(FilesSource(tmp_path), "select 'a' as s where false")
    assert (written.rows, table.schema) == (0, pa.schema({"s": pa.string()}))


@pytest.mark.parametrize("share", [0, 0.5, 0.9999], ids=["at once", "midway", "in the footer"])
def test_a_full_disk_raises_the_files_own_error_and_is_not_retried(tmp_path, share):
    source, roomy = FilesSource(tmp_path), Pipe(10**9)
    pull(source, QUERY, lambda: nullcontext(roomy), threading.Event())
    pipes = [Pipe(len(roomy.data) * share)]
    expected = pipes[0].full
    with pytest.raises(OSError, match="No space") as raised:
        pull(source, QUERY, lambda: nullcontext(pipes.pop()), threading.Event())
    assert raised.value is expected


def test_each_try_opens_a_new_file_and_a_broken_one_is_not_parquet(monkeypatch):
    monkeypatch.setattr(parquet, "ROW_GROUP_BYTES", 1)
    tried, kept = [], []

    @contextmanager
    def open_file():
        tried.append(io.BytesIO())
        yield tried[-1]
        kept.append(tried[-1])

    assert pull(Flaky(2), QUERY, open_file, threading.Event()).rows == 2
    assert kept == tried[2:]
    assert pq.read_table(kept[0])["n"].to_pylist() == [1, 2]
    with pytest.raises(pa.ArrowInvalid):
        pq.read_table(tried[0])


def test_retries_come_to_an_end():
    source = Flaky(99)
    with pytest.raises(SourceError, match=r"The line dropped\. That was the last of 5 tries"):
        fetch(source, QUERY, threading.Event(), max_rows=9)
    assert source.reads == 5


def test_cancelling_cuts_the_back_off_short(monkeypatch):
    monkeypatch.setattr(transfer, "BACK_OFF", tenacity.wait_fixed(3600))
    cancel = threading.Event()
    source = Flaky(1, on_failure=cancel.set)
    with pytest.raises(CancelledError):
        fetch(source, QUERY, cancel, max_rows=9)
    assert source.reads == 1


def test_fetch_refuses_an_endless_result_without_reading_it(tmp_path):
    with pytest.raises(SourceError, match="at most 1,000 rows"):
        fetch(FilesSource(tmp_path), Query("from range(:n)", {"n": 10**15}), threading.Event(), max_rows=1000)


def test_a_column_that_parquet_cannot_hold_is_named(tmp_path):
    with pytest.raises(SourceError, match=r'"gap" is of type.*Cast it'):
        pulled(FilesSource(tmp_path), "select 1 as n, interval 1 day as gap")

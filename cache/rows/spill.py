"""Sorts a stream of rows into numbered groups, in bounded memory and with one open file.

The stream is cut into runs. Each is sorted by group, and appended to an Arrow file in small pieces whose first and last
groups are remembered. So neighbouring groups are read back from a few pieces of each run, in the stream's own order.
"""

import errno
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from sweepfleet.cache.rows.parquet import row_groups
from sweepfleet.cache.store import DiskFullError

RUN_BYTES = 48 << 20
PIECE_BYTES = 128 << 10
WINDOW_BYTES = 32 << 20


@contextmanager
def spill_file() -> Iterator[IO[bytes]]:
    """Give a file without a name, so that a process that is killed leaves nothing behind."""
    try:
        with tempfile.TemporaryFile(prefix="sweepfleet-rows-") as file:
            yield file
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise DiskFullError(
            f"The disk of {tempfile.gettempdir()} has no space left for the rows of many subsets. "
            "Free some, or set TMPDIR to a folder on a larger disk."
        ) from error


class Spill:
    """The rows of a stream whose columns are `schema` and then a group's number, which is below `count`.

    `rows` and `bytes` measure each group. Only one thread may read at a time.
    """

    def __init__(self, file: IO[bytes], stream: Iterable[pa.RecordBatch], schema: pa.Schema, count: int) -> None:
        self.schema, self._count = schema, count
        self.rows, self.bytes = np.zeros(count, np.int64), np.zeros(count)
        spans: list[tuple[int, int]] = []
        file.seek(0)
        file.truncate()
        with pa.ipc.new_file(file, self.schema.append(pa.field("", pa.int32()))) as writer:
            for run in row_groups(stream, RUN_BYTES):
                spans += self._append(run, writer)
        file.flush()
        self._firsts, self._lasts = np.array(spans, np.int32).reshape(-1, 2).T
        self._pieces = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))

    def windows(self, alone: int) -> Iterator[range]:
        """Cut the groups into ranges that fit in memory. A group of over `alone` bytes has a range of its own."""
        start, size, was_large = 0, 0.0, False
        for group, more in enumerate(self.bytes.tolist()):
            if group > start and (was_large or more > alone or size + more > WINDOW_BYTES):
                yield range(start, group)
                start, size = group, 0.0
            size, was_large = size + more, more > alone
        yield range(start, self._count)

    def stream(self, group: int) -> Iterator[pa.RecordBatch]:
        """Give one group's rows, however many."""
        return (rows for rows, _ in self._read(range(group, group + 1)))

    def load(self, window: range) -> pa.RecordBatch:
        """Give the rows of a window, group after group."""
        if not (parts := list(self._read(window))):
            return pa.RecordBatch.from_pylist([], self.schema)
        order = np.argsort(np.concatenate([numbers for _, numbers in parts]), kind="stable")
        return pa.concat_batches([rows for rows, _ in parts]).take(order)

    def _append(self, run: pa.Table, writer: pa.ipc.RecordBatchFileWriter) -> Iterable[tuple[int, int]]:
        if not run.num_rows:
            return
        rows = run.take(np.argsort(run.columns[-1].to_numpy(), kind="stable"))
        numbers = rows.columns[-1].to_numpy()
        start, sizes = 0, np.empty(len(numbers))
        for piece in rows.to_batches(max(1, PIECE_BYTES * rows.num_rows // rows.nbytes)):
            writer.write_batch(piece)
            end = start + piece.num_rows
            sizes[start:end] = piece.nbytes / piece.num_rows
            yield numbers[start], numbers[end - 1]
            start = end
        self.rows += np.bincount(numbers, minlength=self._count)
        self.bytes += np.bincount(numbers, sizes, self._count)

    def _read(self, window: range) -> Iterator[tuple[pa.RecordBatch, npt.NDArray[np.int32]]]:
        last = len(self.schema)
        for index in np.flatnonzero((self._firsts < window.stop) & (self._lasts >= window.start)):
            piece = self._pieces.get_batch(index)
            numbers = piece.column(last).to_numpy()
            start, end = np.searchsorted(numbers, [window.start, window.stop])
            if start < end:
                rows = piece.slice(start, end - start)
                # A slice would keep its whole piece in memory.
                rows = rows if rows.num_rows == piece.num_rows else pa.concat_batches([rows])
                yield rows.remove_column(last), rows.column(last).to_numpy()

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

from sweepfleet.cache.scan_keys import Groups
from sweepfleet.cache.sources.transfer import row_groups
from sweepfleet.cache.store import DiskFullError

RUN_BYTES = 48 << 20
PIECE_BYTES = 128 << 10
WINDOW_BYTES = 32 << 20


@contextmanager
def spill_file() -> Iterator[IO[bytes]]:
    """Give a file without a name, so that a process that is killed leaves nothing behind."""
    try:
        with tempfile.TemporaryFile(prefix="sweepfleet-scan-") as file:
            yield file
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise DiskFullError(
            f"The disk of {tempfile.gettempdir()} has no space left for the rows of a scan. "
            "Free some, or set TMPDIR to a folder on a larger disk."
        ) from error


class Spill:
    """The rows of a stream, by group. `rows` counts those of each group. Only one thread may read at a time."""

    def __init__(self, file: IO[bytes], stream: pa.RecordBatchReader, groups: Groups) -> None:
        self.schema, self.groups = stream.schema, groups
        self.rows, self._bytes = np.zeros(groups.count, np.int64), np.zeros(groups.count)
        spans: list[tuple[int, int]] = []
        file.seek(0)
        file.truncate()
        with pa.ipc.new_file(file, self.schema.append(pa.field("", pa.int32()))) as writer:
            for run in row_groups(stream, RUN_BYTES):
                spans += self._append(run, writer)
        file.flush()
        self._firsts, self._lasts = np.array(spans, np.int32).reshape(-1, 2).T
        self._pieces = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))

    def windows(self) -> Iterator[range]:
        """Cut the groups into ranges that either fit in memory or have one group."""
        start, size = 0, 0.0
        for group, more in enumerate(self._bytes.tolist()):
            if group > start and size + more > WINDOW_BYTES:
                yield range(start, group)
                start, size = group, 0.0
            size += more
        if self.groups.count:
            yield range(start, self.groups.count)

    def stream(self, group: int) -> Iterator[pa.RecordBatch]:
        """Give one group's rows, however many."""
        return (rows for rows, _ in self._read(range(group, group + 1)))

    def load(self, window: range) -> list[pa.Table]:
        """Give the rows of each group in a window."""
        parts = list(self._read(window))
        rows = pa.Table.from_batches([rows for rows, _ in parts], self.schema)
        if parts:
            rows = rows.take(np.argsort(np.concatenate([numbers for _, numbers in parts]), kind="stable"))
        counts = self.rows[window.start : window.stop]
        return [rows.slice(end - count, count) for end, count in zip(counts.cumsum(), counts, strict=True)]

    def _append(self, run: pa.Table, writer: pa.ipc.RecordBatchFileWriter) -> Iterable[tuple[int, int]]:
        numbers = self.groups.of_rows(run)
        order = np.argsort(numbers, kind="stable")[np.count_nonzero(numbers < 0) :]
        if not order.size:
            return
        numbers = numbers[order]
        rows = run.take(order).append_column("", pa.array(numbers))
        start, sizes = 0, np.empty(len(numbers))
        for piece in rows.to_batches(max(1, PIECE_BYTES * rows.num_rows // rows.nbytes)):
            writer.write_batch(piece)
            end = start + piece.num_rows
            sizes[start:end] = piece.nbytes / piece.num_rows
            yield numbers[start], numbers[end - 1]
            start = end
        self.rows += np.bincount(numbers, minlength=self.groups.count)
        self._bytes += np.bincount(numbers, sizes, self.groups.count)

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

"""Streams a query's rows into a Parquet file, and takes their digest and their profile on the way."""

import io
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from sweepfleet.cache.rows.digest import RowDigest
from sweepfleet.cache.rows.profile import Profile, Profiler
from sweepfleet.cache.sources.base import Source, SourceError, raise_if_cancelled
from sweepfleet.cache.sources.transfer import with_retries
from sweepfleet.cache.sql import Query
from sweepfleet.cache.sql.ordering import Ordering, ordering_of

ROW_GROUP_BYTES = 32 << 20
COMPRESSION = "zstd"

_BUFFER_BYTES = 256 << 10


@dataclass(frozen=True)
class Written:
    """What a pull wrote. `memory` is the size of the rows as Arrow, in bytes."""

    digest: str
    rows: int
    memory: int
    profile: Profile


def pull(
    source: Source, query: Query, open_file: Callable[[], AbstractContextManager[BinaryIO]], cancel: threading.Event
) -> Written:
    """Stream a result into Parquet. Each try opens a file afresh, and a failed one leaves it by an exception."""
    ordering = ordering_of(query, source.dialect)

    def attempt() -> Written:
        with source.read(ordering.query, cancel) as reader:
            require_storable(ordering.stored(reader.schema))
            with open_file() as file:
                return write_rows(reader, reader.schema, ordering, file, cancel)

    return with_retries(attempt, cancel)


def write_rows(
    batches: Iterable[pa.RecordBatch], schema: pa.Schema, ordering: Ordering, file: BinaryIO, cancel: threading.Event
) -> Written:
    """Write Parquet. The sort columns that `ordering` added count in the digest, and are not written."""
    digest = RowDigest(schema, ordering.clause, by_position=ordering.by_position)
    memory, sink, stored = 0, _Sink(file), ordering.stored(schema)
    profiler = Profiler(stored)
    # Parquet makes several small writes for each column, and each call into Python waits for the interpreter.
    buffered = pa.BufferedOutputStream(pa.PythonFile(sink, "w"), _BUFFER_BYTES)
    with buffered, pq.ParquetWriter(buffered, stored, compression=COMPRESSION) as writer:
        try:
            for group in row_groups(batches):
                raise_if_cancelled(cancel)
                for batch in group.to_batches():
                    digest.update(batch)
                    profiler.update(batch)
                kept = group.select(stored.names)
                memory += kept.nbytes
                writer.write_table(kept)
                sink.raise_if_failed()
        except BaseException:
            # Closing writes a footer, which would make part of a result look like a whole one.
            sink.abandon()
            raise
    sink.raise_if_failed()
    return Written(digest.hexdigest(), digest.rows, memory, *profiler.profiles())


def row_groups(reader: Iterable[pa.RecordBatch], group_bytes: int | None = None) -> Iterator[pa.Table]:
    """Gather small batches, since each write to Parquet becomes a row group."""
    batches, size = [], 0
    for batch in reader:
        batches.append(batch)
        size += batch.nbytes
        if size >= (group_bytes or ROW_GROUP_BYTES):
            yield pa.Table.from_batches(batches)
            batches, size = [], 0
    if batches:
        yield pa.Table.from_batches(batches)


def require_storable(schema: pa.Schema) -> None:
    def storable(fields: list[pa.Field]) -> bool:
        try:
            pq.ParquetWriter(pa.MockOutputStream(), pa.schema(fields)).close()
        except pa.ArrowNotImplementedError:
            return False
        return True

    if not storable(list(schema)):
        field = next(field for field in schema if not storable([field]))
        raise SourceError(
            f'The column "{field.name}" is of type {field.type}, which Parquet cannot hold. '
            "Cast it in the query, to a number or to text."
        )


class _Sink(io.RawIOBase):
    """Keeps a file's own errors from passing through Arrow, which would reword them, and leaves it open."""

    def __init__(self, file: BinaryIO) -> None:
        self._file: BinaryIO | None = file
        self._error: Exception | None = None

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if self._file is not None:
            try:
                self._file.write(data)
            except Exception as error:
                self._file, self._error = None, error
        return len(data)

    def abandon(self) -> None:
        self._file = None

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error

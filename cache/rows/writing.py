"""Turns a query's result into snapshots. This runs on the machine that speaks to the source."""

import threading
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import pyarrow as pa
import pyarrow.parquet as pq

from sweepfleet.cache.rows.derive import PREFIX, JoinedQuery
from sweepfleet.cache.rows.digest import RowDigest
from sweepfleet.cache.rows.index import Snapshot
from sweepfleet.cache.rows.parquet import Written, pull, require_storable, row_groups, write_rows
from sweepfleet.cache.rows.profile import Profile, Profiler
from sweepfleet.cache.rows.spill import Spill, spill_file
from sweepfleet.cache.sources import Source
from sweepfleet.cache.sources.base import raise_if_cancelled
from sweepfleet.cache.sources.transfer import with_retries
from sweepfleet.cache.sql import Query
from sweepfleet.cache.sql.ordering import Ordering, ordering_of
from sweepfleet.cache.store import Blob, BlobWriter, Store
from sweepfleet.cache.store.packs import MAX_PART_BYTES, Packer


@dataclass(frozen=True)
class Unpacked:
    """A small snapshot that is not in the store yet."""

    written: Written
    content: bytes

    def add_to(self, packer: Packer) -> Snapshot:
        return _snapshot(packer.add(self.content), self.written)


@dataclass(frozen=True)
class SnapshotWriter:
    store: Store
    source: Source
    folder: str

    def pull_file(self, query: Query, cancel: threading.Event) -> Snapshot:
        return _snapshot(*self.store.write_blob(self._new_path(), lambda to: pull(self.source, query, to.open, cancel)))

    def pull(self, query: Query, cancel: threading.Event) -> Snapshot | Unpacked:
        """Pull one subset. If it is large, its rows stream to a file of their own."""
        ordering = ordering_of(query, self.source.dialect)

        def attempt() -> Snapshot | Unpacked:
            with self.source.read(ordering.query, cancel) as reader:
                require_storable(ordering.stored(reader.schema))
                head, size = [], 0
                for batch in reader:
                    head.append(batch)
                    if (size := size + batch.nbytes) > MAX_PART_BYTES:
                        break
                else:
                    digest = RowDigest(reader.schema, ordering.clause, by_position=ordering.by_position)
                    profiler = Profiler(ordering.stored(reader.schema))
                    for batch in head:
                        digest.update(batch)
                        profiler.update(batch)
                    rows = pa.Table.from_batches(head, reader.schema)
                    return _unpacked(rows, ordering, digest.hexdigest(), *profiler.profiles())
                unread = [chain(head, reader)]

                def write(blob: BlobWriter) -> Written:
                    if not unread:
                        # The store failed in mid-stream.
                        return pull(self.source, query, blob.open, cancel)
                    return _write(blob, unread.pop(), reader.schema, ordering, cancel)

                return _snapshot(*self.store.write_blob(self._new_path(), write))

        return with_retries(attempt, cancel)

    def pull_joined(
        self,
        query: Query,
        joined: JoinedQuery,
        count: int,
        ordering: Ordering,
        names: list[str] | None,
        cancel: threading.Event,
    ) -> list[Snapshot]:
        """Pull `count` subsets, by `query`, which is `joined` with their keys. `names` renames the columns."""
        with spill_file() as file:

            def attempt() -> Spill:
                with self.source.read(query, cancel) as reader:
                    own = [field for field in reader.schema if not field.name.startswith(PREFIX)]
                    given = [field.name for field in own]
                    schema = pa.schema(field.with_name(name) for field, name in zip(own, names or given, strict=True))
                    require_storable(ordering.stored(schema))
                    numbered = schema.append(pa.field("", pa.int32()))
                    batches = (
                        pa.record_batch([*batch.select(given).columns, batch[joined.number].cast(pa.int32())], numbered)
                        for batch in (_in_order(reader, joined.position) if joined.position else reader)
                    )
                    return Spill(file, batches, schema, count)

            spill, packer = with_retries(attempt, cancel), Packer(self.store, self.folder)
            found = [
                each.add_to(packer) if isinstance(each, Unpacked) else each
                for window in spill.windows(MAX_PART_BYTES)
                for each in self._split(spill, window, ordering, cancel)
            ]
            packer.flush()
            return found

    def _split(
        self, spill: Spill, window: range, ordering: Ordering, cancel: threading.Event
    ) -> Iterator[Snapshot | Unpacked]:
        raise_if_cancelled(cancel)
        if spill.bytes[window.start] > MAX_PART_BYTES:
            yield _snapshot(
                *self.store.write_blob(
                    self._new_path(),
                    lambda blob: _write(blob, spill.stream(window.start), spill.schema, ordering, cancel),
                )
            )
            return
        rows, counts = spill.load(window), spill.rows[window.start : window.stop]
        digests = RowDigest(spill.schema, ordering.clause, by_position=ordering.by_position).of_parts(rows, counts)
        table, start = pa.Table.from_batches([rows]), 0
        profiler = Profiler(ordering.stored(spill.schema), len(counts))
        profiler.update(rows, counts.tolist())
        for count, digest, profile in zip(counts.tolist(), digests, profiler.profiles(), strict=True):
            yield _unpacked(table.slice(start, count), ordering, digest, profile)
            start += count

    def _new_path(self) -> str:
        return f"{self.folder}/{uuid.uuid4().hex}.parquet"


def _in_order(batches: Iterable[pa.RecordBatch], position: str) -> Iterator[pa.RecordBatch]:
    """In one thread, a join moves only rows that match several keys, and not far."""
    return (batch for run in row_groups(batches) for batch in run.sort_by(position).to_batches())


def _write(
    blob: BlobWriter, rows: Iterable[pa.RecordBatch], schema: pa.Schema, ordering: Ordering, cancel: threading.Event
) -> Written:
    with blob.open() as file:
        return write_rows(rows, schema, ordering, file, cancel)


def _unpacked(rows: pa.Table, ordering: Ordering, digest: str, profile: Profile) -> Unpacked:
    kept, sink = rows.select(range(rows.num_columns - ordering.added)), pa.BufferOutputStream()
    # For so few rows, dictionaries, statistics and zstd cost more time than they save space.
    with pq.ParquetWriter(
        sink, kept.schema, compression="snappy", use_dictionary=False, write_statistics=False
    ) as file:
        file.write_table(kept)
    return Unpacked(Written(digest, kept.num_rows, kept.nbytes, profile), sink.getvalue().to_pybytes())


def _snapshot(file: Blob, written: Written) -> Snapshot:
    return Snapshot(digest=written.digest, rows=written.rows, memory=written.memory, file=file, profile=written.profile)

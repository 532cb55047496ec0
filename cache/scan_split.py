"""The part of a scan that runs where the source is spoken to: it streams, checks, splits and publishes."""

import threading
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import IO, TypeVar

import pyarrow as pa

from sweepfleet.base.values import Value, key_of, spell
from sweepfleet.cache import sources
from sweepfleet.cache.ordering import ordering_of
from sweepfleet.cache.scan_check import Projection, Sample, check, sorted_scan
from sweepfleet.cache.scan_keys import Groups, ScanMismatchError, find_column
from sweepfleet.cache.scan_spill import Spill, spill_file
from sweepfleet.cache.snapshots import Pull, Snapshot
from sweepfleet.cache.sources import Source, SourceError
from sweepfleet.cache.sources.base import raise_if_cancelled
from sweepfleet.cache.sources.transfer import Written, require_storable, with_retries, write_rows
from sweepfleet.cache.sql import Query, parameters
from sweepfleet.cache.store import BlobWriter, Store, is_url

_SAMPLES = 2
_REQUESTS_AT_ONCE = 16

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Wanted:
    """A snapshot to publish, as manifest `number` of the pulls at `key`. `values` are the keys that its query binds."""

    key: str
    number: int
    values: Mapping[str, Value]
    stamp: str | None
    watermark: str | None


@dataclass(frozen=True)
class Split:
    """`query` is that of any one subset, and `pair` names it together with the scan. `writer` marks the manifests."""

    store: Store
    source: Source
    scan: Query
    query: Query
    name: str
    pair: str
    wanted: Sequence[Wanted]
    writer: str
    checked: float
    zone: str
    declared_zone: str

    def __call__(self, cancel: threading.Event) -> None:
        with spill_file() as file:
            spill = self._spill(file, cancel)
            self._publish(spill, self._projection(spill, cancel), cancel)

    def _spill(self, file: IO[bytes], cancel: threading.Event) -> Spill:
        source, name = self.source, self.name
        names = cache(lambda: sources.columns(source, self.query, cancel).names)
        scan = sorted_scan(self.scan, self.query, source.dialect, names, name)

        def attempt() -> Spill:
            with source.read(scan.query, cancel) as stream:
                groups = Groups(stream.schema, [each.values for each in self.wanted], self.zone, name)
                return Spill(file, stream, groups)

        try:
            return with_retries(attempt, cancel)
        except SourceError as error:
            # The source names the column that it misses, but the user has not seen the SQL that asked for it.
            suspects = [column for column in scan.needs if column.lower() in str(error).lower()]
            given = sources.columns(source, self.scan, cancel).names if suspects else []
            if lacking := [column for column in suspects if not find_column(given, column)]:
                raise ScanMismatchError(
                    f'`{name}` gives no column "{lacking[0]}", which the query sorts by. Select it there too.'
                ) from error
            raise

    def _projection(self, spill: Spill, cancel: threading.Event) -> Projection:
        keys, scanned = self.wanted[0].values, parameters(self.scan.sql)
        # A check says nothing of another value that only the query binds, nor of columns that `select *` has gained.
        params = {
            name: spell(self.query.values[name])
            for name in parameters(self.query.sql)
            if name not in keys and name not in scanned
        }
        columns = [(field.name, str(field.type)) for field in spill.schema]
        path = f"scans/{key_of(self.pair, sorted(keys), params, columns)}.json"
        if known := self.store.read_all([path], Projection, []).get(path):
            return known
        # The largest subsets are the likeliest to show a difference.
        groups, rows = spill.groups.of_subsets, [*spill.rows.tolist(), 0]
        largest = sorted(zip(self.wanted, groups, strict=True), key=lambda pair: -rows[pair[1]])[:_SAMPLES]
        samples = [Sample(each.values, self._query_of(each), group) for each, group in largest]
        projection, proven = check(self.source, spill, samples, self.name, cancel)
        if proven:
            self.store.replace(path, projection)
        return projection

    def _query_of(self, wanted: Wanted) -> Query:
        return replace(self.query, values={**self.query.values, **wanted.values}, tag=self.scan.tag)

    def _publish(self, spill: Spill, projection: Projection, cancel: threading.Event) -> None:
        ordering, schema = ordering_of(self.query, self.source.dialect), projection.schema_from(spill.schema)
        require_storable(ordering.stored(schema))

        def publish(job: tuple[Wanted, Callable[[], Iterable[pa.RecordBatch]]]) -> None:
            wanted, rows = job

            def write(blob: BlobWriter) -> Written:
                with blob.open() as file:
                    return write_rows(projection.apply(rows()), schema, ordering, file, cancel)

            raise_if_cancelled(cancel)
            file, written = self.store.write_blob(f"pulls/{wanted.key}/{uuid.uuid4().hex}.parquet", write)
            self.commit(wanted, Snapshot(digest=written.digest, rows=written.rows, memory=written.memory, file=file))

        members: dict[int, list[Wanted]] = {}
        for wanted, group in zip(self.wanted, spill.groups.of_subsets, strict=True):
            members.setdefault(group, []).append(wanted)
        for_each(self.store, publish, [(each, list) for each in members.get(-1, [])])
        for window in spill.windows():
            if len(window) == 1:
                for each in members[window.start]:
                    publish((each, partial(spill.stream, window.start)))
            else:
                tables = zip(window, spill.load(window), strict=True)
                for_each(self.store, publish, [(each, rows.to_batches) for n, rows in tables for each in members[n]])

    def commit(self, wanted: Wanted, snapshot: Snapshot) -> None:
        """If another pull has taken the manifest's number meanwhile, that one stands."""
        pull = Pull(
            snapshot=snapshot,
            checked=self.checked,
            stamp=wanted.stamp,
            watermark=wanted.watermark,
            writer=self.writer,
            zone=self.zone,
            declared_zone=self.declared_zone,
        )
        self.store.append(f"pulls/{wanted.key}", wanted.number, pull)


def for_each(store: Store, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Threads hide a bucket's latency. On a disk they would only contend for the interpreter."""
    if not is_url(store.url):
        return [work(item) for item in items]
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE, "sweepfleet-scan") as threads:
        return list(threads.map(work, items))

"""Holds a scan against its query, and learns from that which of its columns a snapshot has."""

import logging
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from sweepfleet.base.record import Record
from sweepfleet.base.values import Value, spell
from sweepfleet.cache.digest import RowDigest
from sweepfleet.cache.ordering import Ordering, SortedScan, ordering_of, sorted_like
from sweepfleet.cache.scan_keys import ScanMismatchError, find_column
from sweepfleet.cache.scan_spill import Spill
from sweepfleet.cache.sources import Source
from sweepfleet.cache.sources.transfer import with_retries
from sweepfleet.cache.sql import Dialect, Query

log = logging.getLogger(__name__)


class Projection(Record, frozen=True):
    """The query's columns in its order, each with its name in the scan. A stored one stands for a passed check."""

    columns: dict[str, str]

    def schema_from(self, scan: pa.Schema) -> pa.Schema:
        return pa.schema(scan.field(theirs).with_name(name) for name, theirs in self.columns.items())

    def apply(self, batches: Iterable[pa.RecordBatch]) -> Iterable[pa.RecordBatch]:
        names, theirs = list(self.columns), list(self.columns.values())
        return (batch.select(theirs).rename_columns(names) for batch in batches)


@dataclass(frozen=True)
class Sample:
    keys: Mapping[str, Value]
    query: Query
    group: int


def check(
    source: Source, spill: Spill, samples: Sequence[Sample], name: str, cancel: threading.Event
) -> tuple[Projection, bool]:
    """Pull the samples by their query, and refuse a scan that differs. The flag says whether any rows agreed."""
    differences, proven = [], False
    for sample in samples:
        ordering = ordering_of(sample.query, source.dialect)
        schema, asked = _ask(source, ordering, cancel)
        projection = projection_of(spill.schema, schema, name)
        scanned = _digest(projection.apply(spill.stream(sample.group)), schema, ordering)
        label = ",".join(f"{key}={spell(value)}" for key, value in sample.keys.items())
        if scanned.rows != asked.rows:
            differences.append(f"for {label} it gives {scanned.rows:,} rows, and the query {asked.rows:,}")
        elif scanned.hexdigest() != asked.hexdigest():
            what = "values or order" if ordering.by_position else "values"
            differences.append(f"for {label} both give {asked.rows:,} rows, but their {what} differ")
        else:
            proven = proven or asked.rows > 0
    if differences and not proven:
        raise _mismatch(name, "; ".join(differences), "Give both the same filters, joins and expressions")
    if differences:
        log.warning(
            "`%s` agrees with %s for one subset, but %s. Its rows may have just changed.",
            name,
            _query(name),
            *differences,
        )
    return projection, proven


def sorted_scan(
    scan: Query, query: Query, dialect: Dialect, names: Callable[[], Sequence[str]], name: str
) -> SortedScan:
    """Give the scan the query's ORDER BY. `names` gives the query's columns."""
    if (found := sorted_like(scan, query, dialect, names)) is None:
        raise ScanMismatchError(
            f"The rows of `{name}` cannot be sorted by the query's ORDER BY. Sort by columns that both give, "
            f"without a parameter or a subquery, or remove `{name}`."
        )
    return found


def _ask(source: Source, ordering: Ordering, cancel: threading.Event) -> tuple[pa.Schema, RowDigest]:
    def attempt() -> tuple[pa.Schema, RowDigest]:
        with source.read(ordering.query, cancel) as reader:
            return reader.schema, _digest(reader, reader.schema, ordering)

    return with_retries(attempt, cancel)


def _digest(batches: Iterable[pa.RecordBatch], schema: pa.Schema, ordering: Ordering) -> RowDigest:
    digest = RowDigest(schema, ordering.clause, by_position=ordering.by_position)
    for batch in batches:
        digest.update(batch)
    return digest


def projection_of(scan: pa.Schema, query: pa.Schema, name: str) -> Projection:
    columns, differences = {}, []
    for field in query:
        if (theirs := find_column(scan.names, field.name)) is None:
            differences.append(f'it lacks the column "{field.name}"')
        elif (kind := scan.field(theirs).type) != field.type:
            differences.append(f'its column "{theirs}" is of type {kind}, and that of the query is {field.type}')
        else:
            columns[field.name] = theirs
    if differences:
        raise _mismatch(name, "; ".join(differences), "Select the same columns in both")
    return Projection(columns=columns)


def _mismatch(name: str, how: str, fix: str) -> ScanMismatchError:
    return ScanMismatchError(
        f"`{name}` does not give the rows that {_query(name)} gives: {how}. {fix}, or remove `{name}`."
    )


def _query(name: str) -> str:
    return f"`{name.replace('scan', 'query')}`"

"""The journal's entries as Parquet, which is how commits and history tables both hold them."""

import io
import uuid
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from sweepfleet.base.record import Record
from sweepfleet.cache.store import Blob, BlobWriter, DamagedRecordError, MissingFileError, Store
from sweepfleet.orchestrator.records.models import SubsetOutcome

# An entry stays JSON, so that a new optional field changes no table.
_SCHEMA = pa.schema({"subset": pa.string(), "sequence": pa.int64(), "commit": pa.int64(), "outcome": pa.binary()})
_ROWS_IN_A_GROUP = 1024
# One request then fetches most row groups whole.
_BYTES_IN_A_READ = 2**19


class Entry(NamedTuple):
    """The `sequence`th outcome of a subset. It is parsed only when needed, since that takes five times the memory."""

    subset: str
    sequence: int
    commit: int
    text: bytes

    @classmethod
    def of(cls, subset: str, outcome: SubsetOutcome, commit: int) -> "Entry":
        return cls(subset, outcome.sequence, commit, outcome.model_dump_json().encode())

    def outcome(self) -> SubsetOutcome:
        outcome = SubsetOutcome.model_validate_json(self.text)
        # The winner usually serves, and then one copy of it is enough.
        if outcome.serving and outcome.serving.model == outcome.winner:
            return outcome.model_copy(update={"winner": outcome.serving.model})
        return outcome


class HistoryTable(Record, frozen=True):
    """Entries that newer ones have replaced, sorted by subset and sequence."""

    file: Blob
    rows: int
    newest_commit: int

    @classmethod
    def write(cls, store: Store, folder: str, fold: int, entries: Sequence[Entry]) -> "HistoryTable":
        """`fold` is the number of the commit that is to name it."""
        content = encode(sorted(entries))

        def produce(writer: BlobWriter) -> None:
            with writer.open() as file:
                file.write(content)

        file, _ = store.write_blob(f"{folder}/{fold:012}-{uuid.uuid4().hex}.parquet", produce)
        return cls(file=file, rows=len(entries), newest_commit=max(each.commit for each in entries))

    def backwards(self, store: Store, subsets: Collection[str] | None = None) -> Iterator[Entry]:
        """Give each subset's entries, newest first. Only the row groups that may hold `subsets` are fetched."""
        try:
            stored = io.BufferedReader(_StoredFile(store, self.file), _BYTES_IN_A_READ)
            file = pq.ParquetFile(stored, page_checksum_verification=True, pre_buffer=False)
            for group in reversed(range(file.num_row_groups)):
                span = file.metadata.row_group(group).column(0).statistics
                first, last = span.min, span.max
                if subsets is None or any(first <= each <= last for each in subsets):
                    entries = _entries(file.read_row_group(group, use_threads=False))
                    yield from (each for each in reversed(entries) if subsets is None or each.subset in subsets)
        except (MissingFileError, pa.ArrowException, OSError) as error:
            raise DamagedRecordError(
                f"{store.locate(self.file.path)} is damaged or missing. It holds earlier results of this fleet. "
                "Restore it from a backup.",
                self.file.path,
            ) from error


def fold_of(name: str) -> int | None:
    """Give the number of the fold that a file in the folder of history tables was written for."""
    number = name.partition("-")[0]
    return int(number) if number.isdecimal() else None


def encode(entries: Sequence[Entry]) -> bytes:
    sink = pa.BufferOutputStream()
    options = {"use_dictionary": False, "write_statistics": ["subset"], "write_page_checksum": True}
    with pq.ParquetWriter(sink, _SCHEMA, compression="zstd", store_schema=False, **options) as writer:
        for start in range(0, len(entries), _ROWS_IN_A_GROUP):
            columns = zip(*entries[start : start + _ROWS_IN_A_GROUP], strict=True)
            writer.write_table(pa.table(list(map(list, columns)), schema=_SCHEMA))
    return bytes(sink.getvalue())


def decode(content: bytes) -> Iterator[Entry]:
    file = pq.ParquetFile(pa.BufferReader(content))
    for group in range(file.num_row_groups):
        yield from _entries(file.read_row_group(group, use_threads=False))


def _entries(table: pa.Table) -> list[Entry]:
    return list(map(Entry, *(table[name].to_pylist() for name in _SCHEMA.names)))


class _StoredFile(io.RawIOBase):
    def __init__(self, store: Store, file: Blob) -> None:
        self._store, self._file, self._position = store, file, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        size = min(len(buffer), self._file.size - self._position)
        content = self._store.read_range(self._file.path, self._position, size) if size > 0 else b""
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)

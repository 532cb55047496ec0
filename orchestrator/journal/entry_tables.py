"""The journal's entries as Parquet, which is how commits and history tables both hold them."""

import io
import statistics
import uuid
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import count, repeat
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.json as arrow_json
import pyarrow.parquet as pq
import pydantic_core

from sweepfleet.base.collector import collector_paused
from sweepfleet.base.record import Record
from sweepfleet.cache.store import Blob, BlobWriter, DamagedRecordError, MissingFileError, Store
from sweepfleet.orchestrator.journal.models import SubsetOutcome, badness
from sweepfleet.orchestrator.journal.parquet_bytes import ROWS_IN_A_GROUP, LazyTable, to_parquet

# An entry stays JSON, so that a new optional field changes no table.
_SCHEMA = pa.schema(
    {"subset": pa.string(), "sequence": pa.int64(), "commit": pa.int64(), "facts": pa.binary(), "outcome": pa.binary()}
)
_FACTS = pa.schema(
    {
        **dict.fromkeys(("status", "batch", "reason"), pa.string()),
        **dict.fromkeys(("time", "since", "lost_by", "worse_by"), pa.float64()),
        **dict.fromkeys(("failed_trials", "swept_on"), pa.int64()),
        **dict.fromkeys(("stale", "pinned", "verdict_failed", "backtest"), pa.bool_()),
    }
)
_ROWS_IN_A_HISTORY_GROUP = 1024
# One request then fetches most row groups whole.
_BYTES_IN_A_READ = 2**19


class Entry(NamedTuple):
    """The `sequence`th outcome of a subset. It is parsed only when needed, since that takes five times the memory."""

    subset: str
    sequence: int
    commit: int
    facts: bytes
    """What `status` counts and ranks subsets by, as a line of JSON."""
    texts: Sequence[bytes] | LazyTable
    row: int

    @classmethod
    def of(cls, subset: str, outcome: SubsetOutcome, commit: int) -> "Entry":
        return cls(subset, outcome.sequence, commit, _facts_of(outcome), [outcome.model_dump_json().encode()], 0)

    def outcome(self) -> SubsetOutcome:
        return _parsed(self.texts[self.row])


# A batch asks for one subset's outcome several times in a row.
@lru_cache(16)
def _parsed(text: bytes) -> SubsetOutcome:
    outcome = SubsetOutcome.model_validate_json(text)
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
        content = encode(sorted(entries, key=lambda entry: entry[:2]), _ROWS_IN_A_HISTORY_GROUP)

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
                    rows = file.read_row_group(group, use_threads=False)
                    entries = _entries(rows, rows["outcome"].to_pylist())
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


def encode(entries: Iterable[Entry], rows_in_a_group: int = ROWS_IN_A_GROUP) -> bytes:
    return to_parquet(_SCHEMA, ((*each[:4], each.texts[each.row]) for each in entries), rows_in_a_group)


@collector_paused()
def decode(content: bytes) -> list[Entry]:
    table = LazyTable(content)
    return _entries(table.columns, table)


def facts_table(entries: Sequence[Entry]) -> pa.Table:
    if not entries:
        return _FACTS.empty_table()
    lines = b"\n".join(each.facts for each in entries)
    fields = arrow_json.ParseOptions(explicit_schema=_FACTS, unexpected_field_behavior="ignore")
    return arrow_json.read_json(pa.BufferReader(lines), arrow_json.ReadOptions(use_threads=False), fields)


def _facts_of(outcome: SubsetOutcome) -> bytes:
    facts: dict[str, object] = {"status": outcome.status, "batch": outcome.batch, "time": outcome.time}
    facts |= {"stale": outcome.stale, "backtest": outcome.backtest is not None}
    if outcome.skipped:
        facts["reason"] = outcome.skipped.reason
    if serving := outcome.serving:
        facts |= {"since": serving.since, "pinned": serving.pinned}
    if verdict := outcome.held_back:
        new, old = verdict.score or 0, verdict.rival_score or 0
        lost_by = abs(new - old) / (abs(old) or 1) if verdict.evaluated else 0
        facts |= {"lost_by": lost_by, "verdict_failed": verdict.error is not None}
    if winner := outcome.winner:
        facts |= {"failed_trials": winner.failed_trials, "swept_on": winner.swept_on.toordinal()}
        if len(outcome.nights) > 1:
            *earlier, last = (badness(night.score, winner.mode) for night in outcome.nights)
            usual = statistics.median(earlier)
            facts["worse_by"] = (last - usual) / (abs(usual) or 1)
    return pydantic_core.to_json(facts)


def _entries(rows: pa.Table, texts: Sequence[bytes] | LazyTable) -> list[Entry]:
    return list(map(Entry, *(rows[name].to_pylist() for name in _SCHEMA.names[:4]), repeat(texts), count()))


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

"""Snapshots: the rows of one query as Parquet in the store, pulled once however many ask."""

import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

import pyarrow as pa

from sweepfleet.base.record import Record
from sweepfleet.base.values import key_of, kind_of, spell
from sweepfleet.cache import sources
from sweepfleet.cache.leases import Lease, Slots
from sweepfleet.cache.sources import Source
from sweepfleet.cache.sql import Query, parameters
from sweepfleet.cache.store import Blob, DamagedRecordError, Store

_MAX_WATERMARK_ROWS = 10_000

T = TypeVar("T")


class Snapshot(Record, frozen=True):
    digest: str
    rows: int
    memory: int
    file: Blob


class Pull(Record, frozen=True):
    """The manifest that commits a snapshot as the answer to a query, as of `checked`."""

    snapshot: Snapshot
    checked: float
    stamp: str | None
    watermark: str | None
    writer: str
    # The time zone that the query ran in, and what the connection said of it. Older manifests have neither.
    zone: str | None = None
    declared_zone: str | None = None


@dataclass(frozen=True)
class RowsRequest:
    """The rows that are wanted, and how fresh they must be."""

    query: Query
    max_age: float
    watermark: Query | None = None
    refresh: bool = False
    fresh_at: float | None = None
    """The time at which the age is taken, if that is not now."""


class SourceRunner(Protocol):
    """Where the source is spoken to. `work` gets an event that is set when it should stop."""

    def __call__(self, work: Callable[[threading.Event], T]) -> T: ...


class Snapshots:
    """One batch's view of the snapshots of one source."""

    def __init__(
        self, store: Store, source: Source, *, pulls: int, place: SourceRunner, cancel: threading.Event
    ) -> None:
        self.store, self.source, self.place, self.cancel = store, source, place, cancel
        self.slots = Slots(store, "queries", pulls)
        self._identity, self.declared_zone = place(lambda _: (source.identity(), source.declared_zone()))
        self._known_zone: str | None = None

    def key(self, query: Query) -> str:
        return key_of(self._identity, *_identify(query))

    def latest(self, query: Query) -> Pull | None:
        return latest_pull(self.store, self.key(query))[1]

    def fresh(self, need: RowsRequest) -> Snapshot | None:
        """Give a snapshot that can be used without asking the source, if there is one."""
        pull = None if need.refresh else self.latest(need.query)
        return pull.snapshot if pull and self.is_fresh(pull, need) else None

    def is_fresh(self, pull: Pull, need: RowsRequest) -> bool:
        age = (need.fresh_at or time.time()) - pull.checked
        return not need.refresh and age < need.max_age and self.intact(pull, need)

    def obtain(self, need: RowsRequest) -> tuple[Snapshot, bool]:
        """Give a fresh snapshot, and whether this call pulled it."""
        key = self.key(need.query)
        seen, _ = latest_pull(self.store, key)
        with pull_lease(self.store, key).held(self.cancel):
            number, earlier = latest_pull(self.store, key)
            # A pull that ended during the wait is as fresh as one that this caller could make.
            if earlier and number > seen and not need.refresh and self.intact(earlier, need):
                return earlier.snapshot, False
            if snapshot := self.fresh(need):
                return snapshot, False
            with self.slots.held(self.cancel):
                pull, pulled = self._ask_source(key, need, earlier)
            if self.store.append(f"pulls/{key}", number + 1, pull):
                return pull.snapshot, pulled
        # This holder was paused and taken over. Its file is left for gc.
        winner = latest_pull(self.store, key)[1]
        assert winner is not None
        return winner.snapshot, pulled

    def query(self, query: Query, *, max_rows: int) -> pa.Table:
        """Run a small query, within the limit on queries at once."""
        with self.slots.held(self.cancel):
            return self._fetch(query, max_rows)

    def _fetch(self, query: Query, max_rows: int) -> pa.Table:
        source = self.source
        return self.place(lambda cancel: sources.fetch(source, query, cancel, max_rows=max_rows))

    def intact(self, pull: Pull, need: RowsRequest) -> bool:
        return (
            pull.stamp == self.source.stamp(need.query)
            and self.store.exists(pull.snapshot.file.path)
            # Users who share a role may each have a default zone, which only signing in can tell.
            and (pull.declared_zone in (None, self.declared_zone) or pull.zone == self.zone())
        )

    def zone(self) -> str:
        self._known_zone = self._known_zone or self.place(self.source.time_zone)
        return self._known_zone

    def is_confirmed(self, pull: Pull, need: RowsRequest, watermark: str | None) -> bool:
        """Say whether the watermark, as it is now, shows that a pull's rows have not changed."""
        return (
            watermark is not None
            and pull.watermark == watermark
            and pull.zone in (None, self.zone())
            and not need.refresh
            and self.intact(pull, need)
        )

    def _ask_source(self, key: str, need: RowsRequest, earlier: Pull | None) -> tuple[Pull, bool]:
        # These are read before the rows: a change during the pull then shows next time, and is not missed.
        checked, stamp, watermark = time.time(), self.source.stamp(need.query), self.watermark(need)
        writer, zone = uuid.uuid4().hex, self.zone()
        if earlier and self.is_confirmed(earlier, need, watermark):
            snapshot, pulled = earlier.snapshot, False
        else:
            snapshot, pulled = self._pull(f"pulls/{key}/{writer}.parquet", need.query), True
        return Pull(
            snapshot=snapshot,
            checked=checked,
            stamp=stamp,
            watermark=watermark,
            writer=writer,
            zone=zone,
            declared_zone=self.declared_zone,
        ), pulled

    def watermark(self, need: RowsRequest) -> str | None:
        """Run the watermark's query. The caller holds a slot."""
        if need.watermark is None:
            return None
        rows = self._fetch(need.watermark, _MAX_WATERMARK_ROWS).to_pylist()
        return key_of(*_identify(need.watermark), sorted(str(list(row.values())) for row in rows))

    def _pull(self, path: str, query: Query) -> Snapshot:
        store, source = self.store, self.source
        file, written = self.place(
            lambda cancel: store.write_blob(path, lambda blob: sources.pull(source, query, blob.open, cancel))
        )
        return Snapshot(digest=written.digest, rows=written.rows, memory=written.memory, file=file)


def latest_pull(store: Store, key: str) -> tuple[int, Pull | None]:
    number = store.last_number(f"pulls/{key}")
    try:
        return number, store.read(f"pulls/{key}/{number}.json", Pull) if number else None
    except DamagedRecordError:
        # The rows can be pulled again.
        return number, None


def pull_lease(store: Store, key: str) -> Lease:
    return Lease(store, f"pulls/{key}")


def _identify(query: Query) -> tuple[str, dict[str, object]]:
    values = {name: query.values[name] for name in parameters(query.sql)}
    return query.sql.strip(), {name: (kind_of(value), spell(value)) for name, value in values.items()}

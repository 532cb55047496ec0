"""The ways to pull subsets by their query: alone, one after another into packs, or many by one query."""

import logging
import queue
import time
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeAlias

import pyarrow as pa

from sweepfleet.cache.rows.access import SourceAccess
from sweepfleet.cache.rows.grouping import MAX_KEYS, KeyGroup, grouped
from sweepfleet.cache.rows.index import Pull, Snapshot
from sweepfleet.cache.rows.request import Keyed, RowsRequest
from sweepfleet.cache.rows.writing import SnapshotWriter, Unpacked
from sweepfleet.cache.sources import LoginRefusedError, SourceError
from sweepfleet.cache.sources.base import is_about_the_query, raise_if_cancelled
from sweepfleet.cache.sql.ordering import Ordering, ordering_of
from sweepfleet.cache.store.packs import Packer

log = logging.getLogger(__name__)

Outcomes: TypeAlias = dict[str, Pull | SourceError | None]
"""What became of some subsets. None means that a subset is left to be pulled alone."""
_Finished: TypeAlias = tuple[str, float, Snapshot | Unpacked | Exception]

# A larger subset is pulled alone, so that it can train as soon as its own rows are there.
LARGE_BYTES = 16 << 20

# Training starts when the first query has been split, so small subsets take several. Each reads the whole table, so
# their number does not grow with the fleet.
_QUERIES_A_BATCH = 8
_MIN_KEYS = 1_000
_MIN_BYTES = 256 << 20
# The lanes are idle until the first has been split, so it takes only this share of what the others take.
_FIRST_SHARE = 1 / 8
_TEXT_BYTES = 24
_SLOT_SECONDS = 10
_MAX_FLUSH_SECONDS = 30


class Puller:
    def __init__(self, access: SourceAccess, request: RowsRequest, folder: str) -> None:
        self._access, self._request, self._folder = access, request, folder
        self._writer = SnapshotWriter(access.store, access.source, folder)

    def alone(self, subset: Keyed) -> Pull:
        with self._access.slot():
            checked = time.time()
            return Pull(self._access.pull(partial(self._writer.pull_file, self._request.query_of(subset))), checked)

    def together(self, subsets: Mapping[str, Keyed], sizes: Mapping[str, int]) -> Generator[Outcomes, None, None]:
        """Pull in the subsets' order, by as few queries as can be. `sizes` has the bytes that some had last time."""
        ordering = ordering_of(self._request.query_like(next(iter(subsets.values()))), self._access.source.dialect)
        left, failure = dict(subsets), None
        for group in grouped(ordering.query, self._access.source.dialect, subsets):
            try:
                for outcomes in self._by_join(group, ordering, sizes) if group.joined else ():
                    yield outcomes
                    for key in outcomes:
                        del left[key]
            except SourceError as error:
                if not is_about_the_query(error):
                    raise
                # One subset's rows may be the cause, and only that subset should fail.
                failure = error
        for outcomes in self.one_by_one(left):
            # If the subsets' own queries fail too, their errors say more.
            if failure and any(isinstance(each, Pull) for each in outcomes.values()):
                log.warning("The query for many subsets failed, so each gets its own query. %s", failure)
                failure = None
            yield outcomes

    def joined(self, group: KeyGroup, ordering: Ordering, names: list[str] | None = None) -> dict[str, Pull]:
        assert group.joined
        query, count = group.joined.rows(group.query, group.keys), len(group.subsets)
        with self._access.slot():
            checked = time.time()
            found = self._access.pull(partial(self._writer.pull_joined, query, group.joined, count, ordering, names))
        return {key: Pull(snapshot, checked) for key, snapshot in zip(group.subsets, found, strict=True)}

    def one_by_one(self, subsets: Mapping[str, Keyed]) -> Iterator[Outcomes]:
        """Give each subset its own query. If the first fails, the others are left, since the batch may stop."""
        waiting, finished = deque(subsets), queue.SimpleQueue[_Finished]()

        def pull_some() -> None:
            while waiting:
                # Other batches get their turn at the slot.
                with self._access.slot():
                    until = time.monotonic() + _SLOT_SECONDS
                    while time.monotonic() < until and (key := _next(waiting)):
                        try:
                            finished.put((key, *self._pull(subsets[key])))
                        except SourceError as error:
                            finished.put((key, 0, error))

        def work() -> None:
            try:
                pull_some()
            except Exception as error:
                finished.put(("", 0, error))

        with ThreadPoolExecutor(self._access.pulls, "sweepfleet-pull") as threads:
            for _ in range(min(self._access.pulls, len(subsets))):
                threads.submit(work)
            try:
                yield from self._packed(finished, len(subsets))
            finally:
                waiting.clear()

    def _packed(self, finished: queue.SimpleQueue[_Finished], count: int) -> Iterator[Outcomes]:
        """Hand the first subsets over soon, and later ones in ever fewer files."""
        packer, pause, outcomes = Packer(self._access.store, self._folder), 1.0, Outcomes()
        due, has_succeeded = time.monotonic() + pause, False
        while count:
            try:
                key, checked, found = finished.get(timeout=max(due - time.monotonic(), 0) if outcomes else None)
            except queue.Empty:
                pass
            else:
                count -= 1
                if isinstance(found, Exception):
                    if not isinstance(found, SourceError) or isinstance(found, LoginRefusedError):
                        raise found
                    outcomes[key], count = found, count if has_succeeded else 0
                else:
                    outcomes[key] = Pull(found.add_to(packer) if isinstance(found, Unpacked) else found, checked)
                    due, has_succeeded = due if isinstance(found, Unpacked) else 0, True
            if not count or time.monotonic() >= due:
                packer.flush()
                yield outcomes
                pause = min(pause * 2, _MAX_FLUSH_SECONDS)
                due, outcomes = time.monotonic() + pause, {}

    def _pull(self, subset: Keyed) -> tuple[float, Snapshot | Unpacked]:
        raise_if_cancelled(self._access.cancel)
        return time.time(), self._access.pull(partial(self._writer.pull, self._request.query_of(subset)))

    def _by_join(self, group: KeyGroup, ordering: Ordering, known: Mapping[str, int]) -> Iterator[Outcomes]:
        assert group.joined
        sizes = {**known, **self._measure(group.of([key for key in group.subsets if key not in known]))}
        yield {key: None for key in group.subsets if sizes[key] > LARGE_BYTES}
        for part in _parts({key: sizes[key] for key in group.subsets if sizes[key] <= LARGE_BYTES}):
            pulls = self.joined(group.of(part), ordering)
            yield {key: pull for key, pull in pulls.items() if pull.snapshot.rows or not group.joined.misses_empty}

    def _measure(self, group: KeyGroup) -> dict[str, int]:
        """Have the source count each subset's rows, and guess their bytes from the types of the columns."""
        assert group.joined
        sizes = dict.fromkeys(group.subsets, 0)
        width = sum(map(_width, self._access.columns(group.query).types)) if sizes else 0
        for part in group.cut():
            numbers, counts = self._access.query(group.joined.counts(part.query, part.keys), max_rows=MAX_KEYS).columns
            keys = list(part.subsets)
            sizes |= {keys[n]: rows * width for n, rows in zip(numbers.to_pylist(), counts.to_pylist(), strict=True)}
        return sizes


def _parts(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    most_keys = min(max(_MIN_KEYS, len(sizes) / _QUERIES_A_BATCH), MAX_KEYS)
    most_bytes = max(_MIN_BYTES, sum(sizes.values()) / _QUERIES_A_BATCH)
    part, total, share = [], 0, _FIRST_SHARE
    for key, size in sizes.items():
        part.append(key)
        total += size
        if len(part) >= share * most_keys or total >= share * most_bytes:
            yield part
            part, total, share = [], 0, 1
    if part:
        yield part


def _next(waiting: deque[str]) -> str | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None


def _width(kind: pa.DataType) -> int:
    return max(kind.bit_width // 8, 1) if pa.types.is_primitive(kind) else _TEXT_BYTES

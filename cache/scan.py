"""A scan: one query for every subset's rows, split into the snapshots that each subset's own query would give."""

import threading
import time
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import TracebackType

from sweepfleet.base.values import Value, key_of
from sweepfleet.cache.leases import Lease
from sweepfleet.cache.scan_keys import ScanMismatchError
from sweepfleet.cache.scan_split import Split, Wanted, for_each
from sweepfleet.cache.snapshots import Pull, RowsRequest, Snapshot, Snapshots, latest_pull
from sweepfleet.cache.sources import blaming
from sweepfleet.cache.sql import Query, parameters

__all__ = ["Scan", "ScanMismatchError", "is_worth_a_scan"]

# A scan is run for at least so many subsets, if they are also at least this share of the batch.
MANY = 10
MANY_SHARE = 0.05

_LEASES = "scans"


@dataclass(frozen=True)
class _Stale:
    """A subset's request, with the newest manifest of its pulls."""

    key: str
    values: Mapping[str, Value]
    need: RowsRequest
    number: int = 0
    earlier: Pull | None = None


class Scan:
    """Stands in for `Snapshots.obtain` in one batch. `subsets` has each subset's keys and its request.

    Snapshots are published in that order.
    """

    def __init__(
        self,
        snapshots: Snapshots,
        query: Query,
        subsets: Sequence[tuple[Mapping[str, Value], RowsRequest]],
        *,
        name: str = "scan",
    ) -> None:
        self._snapshots, self._store, self._query, self._name = snapshots, snapshots.store, query, name
        self._subsets, self._writer = subsets, uuid.uuid4().hex
        self._thread = threading.Thread(target=self._run, name="sweepfleet-scan")
        self._lock, self._planned, self._ended = threading.Lock(), threading.Event(), threading.Event()
        self._error: BaseException | None = None
        self._error_is_everyones = False
        self._traceback: TracebackType | None = None
        # By the key of a pull: the manifest that will answer it, and how many subsets have yet to ask for it.
        self._awaited: dict[str, int] = {}
        self._askers = Counter[str]()
        self._pulled: set[str] = set()

    def obtain(self, need: RowsRequest) -> tuple[Snapshot, bool]:
        """Give a fresh snapshot as soon as it is published, and whether it was pulled for this call."""
        with self._lock:
            if self._thread.ident is None:
                self._thread.start()
        self._planned.wait()
        key = self._snapshots.key(need.query)
        if self._error and self._error_is_everyones:
            raise self._error.with_traceback(self._traceback)
        # Whoever asks a second time has lost the snapshot, or wants a newer one.
        if key not in self._awaited or not self._askers[key]:
            return self._snapshots.obtain(need)
        pull = self._wait_for(key)
        is_ours = pull is not None and pull.writer == self._writer
        with self._lock:
            self._askers[key] -= 1
            pulled = is_ours and key in self._pulled
            self._pulled.discard(key)
        if pull and is_ours and self._store.exists(pull.snapshot.file.path):
            return pull.snapshot, pulled
        if pull and not need.refresh and self._snapshots.intact(pull, need):
            return pull.snapshot, False
        return self._snapshots.obtain(need)

    def owes(self, need: RowsRequest) -> bool:
        """Say whether these rows are the scan's, and no call of `obtain` has been told so yet."""
        return bool(self._pulled) and self._snapshots.key(need.query) in self._pulled

    def join(self) -> None:
        """Wait until a scan that has begun has ended, and has given back its lease and its slot."""
        if self._thread.ident is not None:
            self._thread.join()

    def _wait_for(self, key: str) -> Pull | None:
        # The store is the only thing that this process shares with the place where the scan runs.
        pause = 0.05
        while True:
            had_ended = self._ended.is_set()
            if had_ended or self._store.exists(f"pulls/{key}/{self._awaited[key]}.json"):
                number, pull = latest_pull(self._store, key)
                if number >= self._awaited[key]:
                    return pull
            if had_ended and self._error:
                raise self._error.with_traceback(self._traceback)
            if had_ended:
                return None
            self._ended.wait(pause)
            pause = min(pause * 1.5, 0.5)

    def _run(self) -> None:
        try:
            self._scan_if_many()
        except BaseException as error:
            # Each raise would lengthen the error's own traceback, thousands of times.
            self._traceback, self._error_is_everyones = error.__traceback__, not self._planned.is_set()
            self._error = error
        finally:
            self._ended.set()
            self._planned.set()

    def _scan_if_many(self) -> None:
        snapshots = self._snapshots
        found = for_each(self._store, self._with_latest, self._requests())
        stale = [each for each in found if not (each.earlier and snapshots.is_fresh(each.earlier, each.need))]
        if not self._are_many(stale):
            return
        # The identity of the source and both texts, without the values that they bind.
        texts = [replace(query, values=dict.fromkeys(query.values)) for query in (self._query, stale[0].need.query)]
        pair = key_of(*map(snapshots.key, texts))
        with Lease(self._store, f"{_LEASES}/{snapshots.key(self._query)}").held(snapshots.cancel):
            stale = self._still_stale(stale)
            if self._are_many(stale):
                with snapshots.slots.held(snapshots.cancel):
                    self._scan(stale, pair)

    def _requests(self) -> list[_Stale]:
        """Subsets that differ only in a key that the query does not bind share one snapshot."""
        requests, bound = {}, parameters(self._subsets[0][1].query.sql) if self._subsets else []
        for keys, need in self._subsets:
            key = self._snapshots.key(need.query)
            requests[key] = _Stale(key, {name: value for name, value in keys.items() if name in bound}, need)
            self._askers[key] += 1
        return list(requests.values())

    def _with_latest(self, each: _Stale) -> _Stale:
        number, earlier = latest_pull(self._store, each.key)
        return replace(each, number=number, earlier=earlier)

    def _are_many(self, stale: Sequence[object]) -> bool:
        return is_worth_a_scan(len(stale), len(self._askers))

    def _still_stale(self, stale: Sequence[_Stale]) -> list[_Stale]:
        """A pull that ended during the wait for the lease is as fresh as one that this batch could make."""
        left = []
        for seen, now in zip(stale, for_each(self._store, self._with_latest, stale), strict=True):
            is_newer = now.number > seen.number and not now.need.refresh
            if is_newer and now.earlier and self._snapshots.intact(now.earlier, now.need):
                self._awaited[now.key] = now.number
            else:
                left.append(now)
        return left

    def _scan(self, stale: Sequence[_Stale], pair: str) -> None:
        snapshots = self._snapshots
        # These are read before the rows: a change during the scan then shows next time, and is not missed.
        checked, watermarks = time.time(), self._watermarks(stale)
        confirmed, changed = [], []
        for each, watermark in zip(stale, watermarks, strict=True):
            wanted = Wanted(each.key, each.number + 1, each.values, snapshots.source.stamp(each.need.query), watermark)
            if each.earlier and snapshots.is_confirmed(each.earlier, each.need, watermark):
                confirmed.append((wanted, each.earlier.snapshot))
            else:
                changed.append(wanted)
        split = Split(
            store=self._store,
            source=snapshots.source,
            scan=self._query,
            query=stale[0].need.query,
            name=self._name,
            pair=pair,
            wanted=changed if self._are_many(changed) else [],
            writer=self._writer,
            checked=checked,
            zone=snapshots.zone(),
            declared_zone=snapshots.declared_zone,
        )
        self._pulled = {each.key for each in split.wanted}
        self._awaited |= {each.key: each.number for each in (*split.wanted, *(each for each, _ in confirmed))}
        self._planned.set()
        for_each(self._store, lambda job: split.commit(*job), confirmed)
        if split.wanted:
            with blaming(f"`{self._name}`"):
                snapshots.place(split)

    def _watermarks(self, stale: Sequence[_Stale]) -> list[str | None]:
        """A watermark for each subset would cost the queries that a scan is there to save, so then none is asked."""
        keys = [each.need.watermark and self._snapshots.key(each.need.watermark) for each in stale]
        needs = {key: each.need for key, each in zip(keys, stale, strict=True) if key}
        answers = {key: self._snapshots.watermark(need) for key, need in needs.items()} if len(needs) < MANY else {}
        return [answers.get(key) if key else None for key in keys]


def is_worth_a_scan(to_pull: int, subsets: int) -> bool:
    return to_pull >= max(MANY, MANY_SHARE * subsets)

"""The snapshots of one query for a batch's subsets: those that can be used again, and the pulls of the others."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache
from typing import Literal

from sweepfleet.base.values import Value, key_of, kind_of, spell
from sweepfleet.cache.rows import freshness
from sweepfleet.cache.rows.access import SourceAccess
from sweepfleet.cache.rows.grouping import bound_keys, grouped
from sweepfleet.cache.rows.index import SNAPSHOTS, Index, Pull, Snapshot
from sweepfleet.cache.rows.puller import LARGE_BYTES, Outcomes, Puller
from sweepfleet.cache.rows.request import Keyed, RowsRequest
from sweepfleet.cache.rows.scan import Scan
from sweepfleet.cache.rows.scan_query import can_be_scanned
from sweepfleet.cache.sources import SourceError
from sweepfleet.cache.sources.base import raise_if_cancelled
from sweepfleet.cache.sql import parameters
from sweepfleet.cache.store import Blob
from sweepfleet.cache.store.leases import Lease

# Subsets are pulled together if they are at least so many. A scan also needs this share of the batch.
MANY = 10
SCAN_SHARE = 0.05

_POLL_SECONDS = 0.5


class QueryRows:
    """It reads the index once and asks the source once, and then answers from memory.

    Subsets that differ only in a key that the query does not bind share a snapshot. Many are pulled in the order given.
    `sizes` has, for each subset, the bytes of its last rows under other params, where they are known.
    """

    def __init__(
        self, access: SourceAccess, request: RowsRequest, subsets: Sequence[Keyed], sizes: Sequence[int | None] = ()
    ) -> None:
        self._access, self.request = access, request
        query, self._names = request.query, bound_keys(request.query.sql, subsets[0])
        params = {name: query.values[name] for name in parameters(query.sql) if name not in self._names}
        self.index = Index(access.store, f"{SNAPSHOTS}/{key_of(access.identity, query.sql.strip(), _typed(params))}")
        self._puller = Puller(access, request, self.index.folder)
        keys = list(map(self.key, subsets))
        self._subsets = dict(zip(keys, subsets, strict=True))
        self._sizes = {key: size for key, size in zip(keys, sizes, strict=False) if size is not None}
        self.warnings: list[str] = []
        self.is_derived = any(group.joined for group in grouped(query, access.source.dialect, self._subsets))
        self._scan = self._usable_scan() if request.scan and self._names and not self.is_derived else None

        self._damaged: set[Blob] = set()
        self._stamps = freshness.stamps(access, request, self._subsets)
        self._stored = self.index.read()
        self._sizes |= {key: pull.snapshot.memory for key, pull in self._stored.items()}
        self._fresh = {key: pull for key, pull in self._stored.items() if self._is_young(key, pull)}
        self.unasked = list(self._fresh.values())
        """The snapshots that are used because of `max_age`."""
        self._versions: freshness.Versions | None = None
        self.asking_error: SourceError | None = None
        self._asking, self._changed = threading.Lock(), threading.Condition()
        self._thread: threading.Thread | None = None
        self._is_planned = False
        self._coming: set[str] = set()
        self._errors: dict[str, BaseException] = {}
        # These subsets were pulled together, and their pull has not been counted yet.
        self._uncounted: set[str] = set()

    def stored(self, subset: Keyed) -> Snapshot | None:
        """Give the snapshot that the subset had when the batch began, however old."""
        return pull.snapshot if (pull := self._stored.get(self.key(subset))) else None

    def at_hand(self, subset: Keyed) -> Pull | None:
        """Give fresh rows, if that takes no pull."""
        key = self.key(subset)
        if key not in self._fresh and key in self._stored and not self.request.refresh:
            self._ask()
        with self._changed:
            return None if key in self._uncounted else self._fresh.get(key)

    def begin(self, subset: Keyed) -> None:
        """If this subset lacks fresh rows, start the pull of all that are pulled together, and do not wait for it."""
        if (key := self.key(subset)) not in self._fresh:
            self._ask()
        with self._changed:
            if not (key in self._fresh or self._is_planned or self.asking_error):
                self._start_pulling_together()

    def obtain(self, subset: Keyed, damaged: Snapshot | None = None) -> tuple[Pull, bool]:
        """Give fresh rows, and whether they were pulled for this call. `damaged` is not given again."""
        key = self.key(subset)
        with self._changed:
            if damaged:
                self._damaged.add(damaged.file)
                if (known := self._fresh.get(key)) and known.snapshot == damaged:
                    del self._fresh[key]
        self.begin(subset)
        if key not in self._fresh and self.asking_error:
            raise self.asking_error.with_traceback(None)
        with self._changed:
            self._changed.wait_for(lambda: key not in self._coming)
            if pull := self._fresh.get(key):
                is_new = key in self._uncounted
                self._uncounted.discard(key)
                return pull, is_new
            if error := self._errors.get(key):
                raise error.with_traceback(None)
        return self._pull_alone(key)

    def way(self) -> Literal["joined", "scan", "own"]:
        """Say how the small subsets that have no fresh rows would be pulled."""
        stale = len(self._subsets) - len(self._fresh)
        if self._scan and stale >= max(MANY, SCAN_SHARE * len(self._subsets)):
            return "scan"
        return "joined" if self.is_derived and len(self._small_and_stale()) >= MANY else "own"

    def close(self) -> None:
        """Wait for the pulls to end, which they do soon after the batch is cancelled."""
        if self._thread:
            self._thread.join()

    def key(self, subset: Keyed) -> str:
        return key_of(_typed({name: subset.values[name] for name in self._names}))

    def _usable_scan(self) -> Scan | None:
        request, scan = self.request, Scan(self._access, self.request, self._puller)
        if not can_be_scanned(request.query.sql, self._access.source.dialect):
            why = f"its rows cannot be given the order of {request.title}. End that in an ORDER BY of its own columns"
        elif how := scan.refutation():
            why = f"it has differed from {request.title}: {how}. Correct it, or remove it"
        else:
            return scan
        self.warnings.append(f"`{request.scan_name}` is not used, because {why}.")
        return None

    def _may_serve(self, key: str, pull: Pull) -> bool:
        is_trusted = pull.scan is None or (self._scan is not None and pull.scan == self._scan.id)
        if self.request.refresh or not is_trusted or (self._damaged and pull.snapshot.file in self._damaged):
            return False
        return key in self._subsets and pull.stamp == self._stamps[key]

    def _is_young(self, key: str, pull: Pull) -> bool:
        age, request = self._access.began - pull.checked, self.request
        is_young = request.max_age is not None and 0 <= age < request.max_age
        return is_young and pull.zone == self._access.declared_zone and self._may_serve(key, pull)

    def _confirmed(self, pulls: Mapping[str, Pull]) -> dict[str, Pull]:
        """Give those that the source has said are current."""
        assert self._versions
        asked, tokens = self._versions.asked, self._versions.tokens
        views = cache(lambda: freshness.views(self._access, self.request))
        return {
            key: replace(pull, checked=asked, zone=self._access.declared_zone)
            for key, pull in pulls.items()
            if pull.version and pull.version == tokens.get(key) and self._may_serve(key, pull)
            if pull.views is None or pull.views == views()
        }

    def _ask(self) -> None:
        """The source is asked before any pull. A change during a pull then shows next time, and is not missed."""
        with self._asking:
            if self._versions or self.asking_error:
                return
            try:
                self._versions = freshness.versions(self._access, self.request, self._subsets)
                confirmed = self._confirmed(self._stored)
            except SourceError as error:
                self.asking_error = error
                return
            with self._changed:
                self._fresh = confirmed | self._fresh
            if not self._access.read_only:
                self.index.fold(confirmed)

    def _take_from_other_batches(self) -> None:
        """A pull that began after this batch did is as fresh as one of its own."""
        new, access = self.index.read(), self._access
        found = self._confirmed(new) | {
            key: pull
            for key, pull in new.items()
            if pull.checked >= access.began and pull.zone == access.declared_zone and self._may_serve(key, pull)
        }
        with self._changed:
            for key, pull in found.items():
                if key not in self._fresh:
                    self._fresh[key] = pull
                    self._coming.discard(key)
            self._changed.notify_all()

    def _views(self) -> str | None:
        """Like the versions, this must be read before the rows."""
        assert self._versions
        goes_by_tables = not self.request.watermark and next(iter(self._versions.tokens.values()))
        return freshness.views(self._access, self.request) if goes_by_tables else None

    def _recorded(self, pulls: Iterable[tuple[str, Pull]], views: str | None) -> dict[str, Pull]:
        assert self._versions
        tokens, zone = self._versions.tokens, self._access.declared_zone
        whole = {
            key: Pull(pull.snapshot, pull.checked, self._stamps[key], tokens[key], zone, views, pull.scan)
            for key, pull in pulls
        }
        if whole:
            self.index.add(whole)
        return whole

    def _pull_alone(self, key: str) -> tuple[Pull, bool]:
        with Lease(self._access.store, f"{self.index.folder}/{key}").held(self._access.cancel):
            self._take_from_other_batches()
            if pull := self._fresh.get(key):
                return pull, False
            views = self._views()
            pull = self._recorded([(key, self._puller.alone(self._subsets[key]))], views)[key]
            with self._changed:
                self._fresh[key] = pull
            return pull, True

    def _small_and_stale(self) -> list[str]:
        return [key for key in self._subsets if key not in self._fresh and self._sizes.get(key, 0) <= LARGE_BYTES]

    def _start_pulling_together(self) -> None:
        self._is_planned, scan = True, self._scan if self.way() == "scan" else None
        keys = [key for key in self._subsets if key not in self._fresh] if scan else self._small_and_stale()
        if len(keys) >= MANY:
            self._coming = set(keys)
            self._thread = threading.Thread(target=self._pull_together, args=(scan,), name="sweepfleet-pull")
            self._thread.start()

    def _pull_together(self, scan: Scan | None) -> None:
        lease, cancel = Lease(self._access.store, f"{self.index.folder}/together"), self._access.cancel
        try:
            # While another batch pulls these rows, each subset goes on as soon as its own are there.
            while self._coming and not lease.try_acquire():
                cancel.wait(_POLL_SECONDS)
                raise_if_cancelled(cancel)
                self._take_from_other_batches()
            self._take_from_other_batches()
            if subsets := {key: subset for key, subset in self._subsets.items() if key in self._coming}:
                views = self._views()
                pulls = scan.pull(subsets) if scan else self._puller.together(subsets, self._sizes)
                with closing(pulls):
                    for outcomes in pulls:
                        self._hand_over(outcomes, views)
        except BaseException as error:
            with self._changed:
                self._errors |= dict.fromkeys(self._coming, error)
        finally:
            lease.release()
            with self._changed:
                self._coming = set()
                self._changed.notify_all()

    def _hand_over(self, outcomes: Outcomes, views: str | None) -> None:
        pulls = self._recorded(((key, each) for key, each in outcomes.items() if isinstance(each, Pull)), views)
        with self._changed:
            self._uncounted.update(pulls)
            self._fresh |= pulls
            self._errors |= {key: each for key, each in outcomes.items() if isinstance(each, SourceError)}
            self._coming.difference_update(outcomes)
            self._changed.notify_all()


def _typed(values: Mapping[str, Value]) -> dict[str, object]:
    return {name: (kind_of(value), spell(value)) for name, value in values.items()}

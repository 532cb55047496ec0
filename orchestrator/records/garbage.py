"""Finds what the store no longer needs.

It takes no lease, and is still safe beside a batch: files are listed first, then their lease is seen to be free, and
only then is it read what points to them. Whoever wrote a listed file has by then committed it or died.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from sweepfleet.cache import prepared
from sweepfleet.cache.backends import UNFINISHED_PREFIX, FileInfo
from sweepfleet.cache.leases import Lease
from sweepfleet.cache.snapshots import latest_pull, pull_lease
from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.records.attempts import Attempt
from sweepfleet.orchestrator.records.batches import SILENCE_SECONDS, BatchState
from sweepfleet.orchestrator.records.fleet_records import FleetRecords
from sweepfleet.orchestrator.records.models import Pin, best_trial

GarbageKind = Literal["snapshots", "prepared values", "checkpoints", "leftovers"]

# An unfinished sweep that nobody has taken up for this long no longer keeps its snapshot.
_PIN_SECONDS = 30 * 86400
_LEFTOVER_SECONDS = 3600
_CLOCK_MARGIN_SECONDS = 60


@dataclass(frozen=True)
class Garbage:
    kind: GarbageKind
    file: FileInfo


def find_garbage(store: Store, *, older_than: float) -> list[Garbage]:
    """`older_than` is how long the newest snapshot of a query is kept after the source last confirmed it."""
    return list(_GarbageScan(store, older_than).garbage())


def remove(store: Store, garbage: Sequence[Garbage]) -> None:
    for each in garbage:
        store.delete(each.file.path)


class _GarbageScan:
    def __init__(self, store: Store, older_than: float) -> None:
        self._store, self._now = store, time.time()
        self._files = {top: store.walk(top) for top in ("pulls", "prepared", "fleets", "leases")}
        self._leases = _grouped(self._files["leases"], -1)
        recent = [file.path for file in self._records("batches") if file.modified > self._now - 2 * SILENCE_SECONDS]
        starts = [state.started for state in store.read_all(recent, BatchState).values() if state.is_running]
        self._batches_running = bool(starts)
        # A running batch may be using whatever was current at any time since it began.
        self._in_use_since = min(starts, default=float("inf")) - _CLOCK_MARGIN_SECONDS
        self._expired_before = float("-inf") if starts else self._now - older_than
        self._pins_before = self._now - max(older_than, _PIN_SECONDS)
        self._kept_digests: set[str] = set()

    def garbage(self) -> Iterator[Garbage]:
        seen = set()
        found: list[tuple[GarbageKind, Iterator[FileInfo]]] = [
            ("snapshots", self._snapshots()),
            ("prepared values", self._prepared()),
            ("checkpoints", self._checkpoints()),
            ("leftovers", self._leftovers()),
        ]
        for kind, files in found:
            for file in files:
                if file.path not in seen:
                    seen.add(file.path)
                    yield Garbage(kind, file)

    def _snapshots(self) -> Iterator[FileInfo]:
        pins = [file.path for file in self._records("pins") if file.modified >= self._pins_before]
        pinned = [pin.snapshot for pin in self._store.read_all(pins, Pin).values()]
        kept = {snapshot.file.path for snapshot in pinned}
        self._kept_digests |= {snapshot.digest for snapshot in pinned}
        for folder, files in _grouped(self._files["pulls"], 2).items():
            key = folder.partition("/")[2]
            settled = self._is_settled(pull_lease(self._store, key), files)
            latest = latest_pull(self._store, key)[1]
            if latest and (latest.checked >= self._expired_before or not settled):
                kept.add(latest.snapshot.file.path)
                self._kept_digests.add(latest.snapshot.digest)
            # A pull that ended since the listing has replaced a snapshot that a batch may have just chosen.
            if settled and not (latest and latest.checked >= min(self._in_use_since, self._now)):
                yield from (file for file in files if not file.path.endswith(".json") and file.path not in kept)

    def _prepared(self) -> Iterator[FileInfo]:
        for folder, files in _grouped(self._files["prepared"], 2).items():
            key = folder.partition("/")[2]
            if self._is_settled(prepared.prepared_lease(self._store, key), files):
                manifest = prepared.manifest(self._store, key)
                recent = max(file.modified for file in files) >= self._expired_before
                if manifest and (self._batches_running or (recent and manifest.snapshot in self._kept_digests)):
                    files = [file for file in files if file.path != manifest.file.path and file.path[-5:] != ".json"]
                yield from files

    def _checkpoints(self) -> Iterator[FileInfo]:
        for folder, files in _grouped(self._records("sweeps"), 6).items():
            _, fleet, _, subset, sweep, _ = folder.split("/")
            checkpoints = _grouped([file for file in files if file.path.startswith(f"{folder}/checkpoints/")], 8)
            if checkpoints and self._is_settled(FleetRecords(self._store, fleet).sweep_lease(subset, sweep), files):
                needed = _needed_checkpoints(Attempt(self._store, folder))
                yield from (file for name, group in checkpoints.items() if name not in needed for file in group)

    def _leftovers(self) -> Iterator[FileInfo]:
        before = min(self._now - _LEFTOVER_SECONDS, self._in_use_since)
        unfinished = (file for file in self._files["fleets"] if f"/{UNFINISHED_PREFIX}" in file.path)
        yield from (file for file in unfinished if file.modified < before and "/checkpoints/" not in file.path)
        yield from (file for file in self._records("pins") if file.modified < self._pins_before)
        if not self._batches_running:
            yield from (file for file in self._files["leases"] if file.modified < before)

    def _records(self, kind: str) -> list[FileInfo]:
        files = (file for file in self._files["fleets"] if file.path.split("/")[2:3] == [kind])
        return [file for file in files if kind == "sweeps" or file.path.endswith(".json")]

    def _is_settled(self, lease: Lease, files: Sequence[FileInfo]) -> bool:
        """Say whether nobody is writing these files, and no running batch has written any of them."""
        if max(file.modified for file in files) >= self._in_use_since:
            return False
        last_beat = max((file.modified for file in self._leases.get(lease.folder, ())), default=self._now)
        return last_beat < self._now - SILENCE_SECONDS or lease.is_free()


def _needed_checkpoints(attempt: Attempt) -> set[str]:
    """Each conclusion's winner, the leader of the trials so far, and what unfinished trials go on from."""
    progress, opening, trials = attempt.progress(), attempt.opening(), attempt.trials()
    assert opening is not None
    leaders = [best_trial(each, opening.mode) for each in (trials, *(each.trials for each in attempt.conclusions()))]
    unfinished = [each for each in progress if each.number not in {trial.number for trial in trials}]
    checkpoints = [
        *(leader.checkpoint for leader in leaders if leader),
        *(checkpoint for each in unfinished for checkpoint in (each.best, each.latest)),
    ]
    return {checkpoint.folder for checkpoint in checkpoints if checkpoint}


def _grouped(files: Sequence[FileInfo], depth: int) -> dict[str, list[FileInfo]]:
    """Group files by their first `depth` folders. Files above that depth are left out."""
    groups = defaultdict(list)
    for file in files:
        if len(parts := file.path.split("/")) > depth:
            groups["/".join(parts[:depth])].append(file)
    return groups

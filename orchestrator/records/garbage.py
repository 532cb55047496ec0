"""Finds what the store no longer needs, at a cost that follows what is new since the last time.

It takes no lease, and is still safe beside a batch: files are listed first, then their lease is seen to be free, and
only then is it read what points to them. Whoever wrote a listed file has by then committed it or died.

Whoever writes an attempt leaves a lease behind, and only `gc` removes that. So the leases say which attempts are new.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Literal

from pydantic import Field

from sweepfleet.base.record import Record
from sweepfleet.cache import prepared
from sweepfleet.cache.backends import UNFINISHED_PREFIX, FileInfo
from sweepfleet.cache.leases import Lease
from sweepfleet.cache.rows.index import SNAPSHOTS, unused_snapshots
from sweepfleet.cache.store import DamagedRecordError, Store, is_url
from sweepfleet.orchestrator.records.attempts import Attempt
from sweepfleet.orchestrator.records.batches import SILENCE_SECONDS, BatchState
from sweepfleet.orchestrator.records.damage import damage_warning, lost
from sweepfleet.orchestrator.records.fleet_records import FleetRecords
from sweepfleet.orchestrator.records.models import best_trial
from sweepfleet.orchestrator.records.retention import KeptModels, Retirement, retirements

GarbageKind = Literal["snapshots", "prepared values", "checkpoints", "models", "leftovers"]

# An unfinished sweep that nobody has taken up for this long no longer keeps its snapshot.
_PIN_SECONDS = 30 * 86400
_LEFTOVER_SECONDS = 3600
_CLOCK_MARGIN_SECONDS = 60


@dataclass(frozen=True)
class Garbage:
    kind: GarbageKind
    file: FileInfo


class _Bookmark(Record, frozen=True):
    """Where the last `gc` of a fleet stopped. `unjudged` names sweeps as their leases do."""

    unjudged: tuple[str, ...] = ()
    models: dict[str, KeptModels] = Field(default_factory=dict)


@dataclass(frozen=True)
class _FleetFindings:
    records: FleetRecords
    bookmark: _Bookmark
    retirements: list[Retirement]


@dataclass
class Findings:
    garbage: list[Garbage] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    fleets: list[_FleetFindings] = field(default_factory=list)
    folders: set[str] = field(default_factory=set)
    """Those to remove if they end up empty."""

    def __iter__(self) -> Iterator[Garbage]:
        return iter(self.garbage)


def find_garbage(store: Store, *, older_than: float) -> Findings:
    """`older_than` is how long the newest snapshot of a query is kept after the source last confirmed it."""
    return _GarbageScan(store, older_than).findings()


def remove(store: Store, found: Findings) -> list[Garbage]:
    """Gives what was removed. That leaves out the models of a fleet whose batch has started since they were found."""
    removed = []
    models = _grouped([each.file for each in found if each.kind == "models"], 8)
    for fleet in found.fleets:
        retired = _mark_removed(fleet.records, fleet.retirements)
        files = [file for each in retired for folder in each.checkpoints for file in models.get(folder, ())]
        for file in files:
            store.delete(file.path)
        removed += [Garbage("models", file) for file in files]
        left = fleet.bookmark.models | {each.subset: each.left for each in retired}
        store.replace(_bookmark_path(fleet.records), fleet.bookmark.model_copy(update={"models": left}))
    # Leases come last, so that a gc that is killed leaves its work to the next.
    for each in sorted(found, key=lambda each: each.file.path.startswith("leases/")):
        if each.kind != "models":
            store.delete(each.file.path)
            removed.append(each)
    _remove_empty(store, found.folders)
    return removed


def _mark_removed(records: FleetRecords, wanted: Sequence[Retirement]) -> list[Retirement]:
    """Gives those that may now be deleted. retention.py says why the steps come in this order."""
    if not wanted or _running_since(records, []) is not None:
        return []
    wanted = [each for each in wanted if _still_holds(records, each)]
    for each in wanted:
        for folder in each.checkpoints:
            records.mark_removed(folder)
    if _running_since(records, []) is not None:
        return []
    return [each for each in wanted if _still_holds(records, each)]


def _still_holds(records: FleetRecords, retirement: Retirement) -> bool:
    return not retirement.checkpoints or records.last_sequence(retirement.subset) == retirement.left.sequence


def _remove_empty(store: Store, folders: Iterable[str]) -> None:
    """A bucket has no folders. On a disk, empty ones would have to be walked for ever."""
    root = store.url.removeprefix("file://")
    for folder in () if is_url(root) else sorted(folders, reverse=True):
        with suppress(OSError):
            Path(root, folder).rmdir()


def _running_since(records: FleetRecords, damaged: list[DamagedRecordError]) -> float | None:
    """When the oldest of a fleet's running batches began. One whose state cannot be read may have run for ever."""
    files, errors = records.store.walk(f"{records.folder}/batches"), list[DamagedRecordError]()
    recent = [file.path for file in _records(files) if file.modified > time.time() - 2 * SILENCE_SECONDS]
    starts = [
        state.started for state in records.store.read_all(recent, BatchState, errors).values() if state.is_running
    ]
    damaged += errors
    return 0 if errors else min(starts, default=None)


class _GarbageScan:
    def __init__(self, store: Store, older_than: float) -> None:
        self._store, self._now, self._found = store, time.time(), Findings()
        self._damaged: list[DamagedRecordError] = []
        self._fleets = [FleetRecords(store, name) for name in store.names("fleets") if not name.startswith(".")]
        self._files = {top: store.walk(top) for top in ("prepared", "leases")}
        self._pins = [file for each in self._fleets for file in store.walk(f"{each.folder}/pins")]
        self._leases = _grouped(self._files["leases"], -1)
        starts = {each.fleet: _running_since(each, self._damaged) for each in self._fleets}
        self._running = {fleet: start for fleet, start in starts.items() if start is not None}
        # A running batch may be using whatever was current at any time since it began.
        self._in_use_since = min(self._running.values(), default=float("inf")) - _CLOCK_MARGIN_SECONDS
        self._expired_before = float("-inf") if self._running else self._now - older_than
        self._idle_before = min(self._now - _LEFTOVER_SECONDS, self._in_use_since)
        self._pins_before = self._now - max(older_than, _PIN_SECONDS)
        self._kept_digests: set[str] = set()
        self._garbage: dict[str, Garbage] = {}

    def findings(self) -> Findings:
        self._snapshots()
        self._prepared()
        for records in self._fleets:
            self._fleet(records)
        self._add("leftovers", (file for file in _records(self._pins) if file.modified < self._pins_before))
        self._add_unfinished(self._pins)
        if not self._running:
            self._add("leftovers", (file for file in self._files["leases"] if file.modified < self._idle_before))
            parents = [SNAPSHOTS, "prepared", "leases/prepared"]
            self._found.folders |= {
                name
                for each in self._leases
                if each.startswith(f"leases/{SNAPSHOTS}/")
                for name in (each, each.rpartition("/")[0])
            }
            parents += [f"leases/sweeps/{each.fleet}" for each in self._fleets]
            self._found.folders |= {f"{parent}/{name}" for parent in parents for name in self._store.names(parent)}
        self._found.garbage = list(self._garbage.values())
        warnings = dict.fromkeys(damage_warning(self._store, error) for error in self._damaged)
        self._found.warnings = [f"{each} What gc cannot judge without it was left." for each in warnings]
        return self._found

    def _add(self, kind: GarbageKind, files: Iterable[FileInfo]) -> None:
        for file in files:
            self._garbage.setdefault(file.path, Garbage(kind, file))
            if kind in ("checkpoints", "models"):
                parents = PurePosixPath(file.path).parents
                self._found.folders |= {str(folder) for folder in parents if len(folder.parts) >= 8}

    def _add_unfinished(self, files: Iterable[FileInfo]) -> None:
        parts = (file for file in files if f"/{UNFINISHED_PREFIX}" in file.path and "/checkpoints/" not in file.path)
        self._add("leftovers", (file for file in parts if file.modified < self._idle_before))

    def _snapshots(self) -> None:
        limits = {"expired_before": self._expired_before, "in_use_since": min(self._in_use_since, self._now)}
        files, self._kept_digests = unused_snapshots(self._store, **limits)
        self._add("snapshots", (file for file in files if not file.path.endswith(".json")))
        self._add("leftovers", files)

    def _prepared(self) -> None:
        for folder, files in _grouped(self._files["prepared"], 2).items():
            key = folder.partition("/")[2]
            if self._is_settled(prepared.prepared_lease(self._store, key), files):
                manifest = prepared.manifest(self._store, key)
                recent = max(file.modified for file in files) >= self._expired_before
                if manifest and (self._running or (recent and manifest.snapshot in self._kept_digests)):
                    needed = {blob.path for blob in (manifest.file, manifest.saved) if blob}
                    files = [file for file in files if file.path not in needed and file.path[-5:] != ".json"]
                self._add("prepared values", files)

    def _fleet(self, records: FleetRecords) -> None:
        store, path = self._store, _bookmark_path(records)
        # The bookmark only saves work, so a damaged one counts as none.
        bookmark = store.read_all([path], _Bookmark, []).get(path)
        files = self._new_files(records, bookmark) if bookmark else store.walk(records.folder)
        self._add_unfinished(files)
        outcomes = records.outcomes(self._damaged)
        current = {folder for each in outcomes.values() for folder in each.protected}
        attempts = _grouped([file for file in files if file.path.startswith(f"{records.folder}/sweeps/")], 6)
        unjudged = set()
        for folder, its_files in attempts.items():
            subset, sweep = folder.split("/")[3], _sweep_key(folder.split("/")[4])
            if not self._attempt(Attempt(store, folder), its_files, records.sweep_lease(subset, sweep), current):
                unjudged.add(f"{subset}-{sweep}")

        known, keep, retired = bookmark.models if bookmark else {}, records.summary(self._damaged).keep, []
        if keep and records.fleet not in self._running:
            retired = list(retirements(records, outcomes, known, keep, self._damaged))
        self._add("models", (file for each in retired for folder in each.checkpoints for file in store.walk(folder)))
        bookmark = _Bookmark(unjudged=tuple(sorted(unjudged)), models=known)
        self._found.fleets.append(_FleetFindings(records, bookmark, retired))

    def _new_files(self, records: FleetRecords, bookmark: _Bookmark) -> list[FileInfo]:
        leases = [PurePosixPath(folder) for folder in self._leases]
        leased = [each.name for each in leases if each.parts[:-1] == ("leases", "sweeps", records.fleet)]
        sweeps = defaultdict(set)
        for name in (*leased, *bookmark.unjudged):
            subset, _, sweep = name.partition("-")
            sweeps[f"{records.folder}/sweeps/{subset}"].add(sweep)
        folders = [
            f"{parent}/{name}"
            for parent, keys in sweeps.items()
            for name in self._store.names(parent)
            if _sweep_key(name) in keys
        ]
        return [file for folder in (*folders, f"{records.folder}/current") for file in self._store.walk(folder)]

    def _attempt(self, attempt: Attempt, files: Sequence[FileInfo], lease: Lease, current: set[str]) -> bool:
        """Find its checkpoints that nothing needs. False means that they cannot be judged yet."""
        checkpoints = _grouped([file for file in files if file.path.startswith(f"{attempt.folder}/checkpoints/")], 8)
        if not checkpoints:
            return True
        if not self._is_settled(lease, files):
            return False
        try:
            needed = _needed_checkpoints(attempt) | current
        except DamagedRecordError as error:
            self._damaged.append(error)
            return False
        self._add("checkpoints", (file for name, group in checkpoints.items() if name not in needed for file in group))
        return True

    def _is_settled(self, lease: Lease, files: Sequence[FileInfo]) -> bool:
        """Say whether nobody is writing these files, and no running batch has written any of them."""
        if max(file.modified for file in files) >= self._in_use_since:
            return False
        last_beat = max((file.modified for file in self._leases.get(lease.folder, ())), default=self._now)
        return last_beat < self._now - SILENCE_SECONDS or lease.is_free()


def _needed_checkpoints(attempt: Attempt) -> set[str]:
    """Each conclusion's winner, the leader of the trials so far, and what unfinished trials go on from."""
    progress, opening, trials = attempt.progress(), attempt.opening(), attempt.trials()
    if opening is None:
        raise lost(attempt.store, f"{attempt.folder}/opening.json")
    leaders = [best_trial(each, opening.mode) for each in (trials, *(each.trials for each in attempt.conclusions()))]
    unfinished = [each for each in progress if each.number not in {trial.number for trial in trials}]
    checkpoints = [
        *(checkpoint for leader in leaders if leader for checkpoint in (leader.checkpoint, leader.saved)),
        *(checkpoint for each in unfinished for checkpoint in (each.best, each.latest)),
    ]
    return {checkpoint.folder for checkpoint in checkpoints if checkpoint}


def _sweep_key(folder_name: str) -> str:
    """The folders of refits and final fits begin with the key of the sweep whose lease covers them."""
    return folder_name.partition("-")[0]


def _bookmark_path(records: FleetRecords) -> str:
    return f"{records.folder}/gc.json"


def _records(files: Iterable[FileInfo]) -> list[FileInfo]:
    return [file for file in files if file.path.endswith(".json")]


def _grouped(files: Sequence[FileInfo], depth: int) -> dict[str, list[FileInfo]]:
    """Group files by their first `depth` folders. Files above that depth are left out."""
    groups = defaultdict(list)
    for file in files:
        if len(parts := file.path.split("/")) > depth:
            groups["/".join(parts[:depth])].append(file)
    return groups

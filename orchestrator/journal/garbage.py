"""Finds what the store no longer needs, at a cost that follows what is new since the last time.

It takes no lease, and is still safe beside a batch: files are listed first, then their writer is seen to be gone, and
only then is it read what points to them. Whoever wrote a listed file has by then committed it or died.

Whoever writes an attempt leaves a lease behind, and only `gc` removes that. So the leases say which attempts are new.
"""

import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Literal

from sweepfleet.base.record import Record
from sweepfleet.cache import prepared
from sweepfleet.cache.rows.index import SNAPSHOTS, unused_snapshots
from sweepfleet.cache.store import DamagedRecordError, Store, is_url
from sweepfleet.cache.store.backends import UNFINISHED_PREFIX, FileInfo
from sweepfleet.cache.store.leases import Lease
from sweepfleet.orchestrator.journal.attempts import Attempt
from sweepfleet.orchestrator.journal.batches import SILENCE_SECONDS
from sweepfleet.orchestrator.journal.damage import damage_warning, lost
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.journal.models import best_trial
from sweepfleet.orchestrator.journal.retention import Inventory, Retirement, find_retirement, retire

GarbageKind = Literal["snapshots", "prepared values", "checkpoints", "models", "leftovers"]

_LEFTOVER_SECONDS = 3600
_CLOCK_MARGIN_SECONDS = 60
# How many folders lead to fleets/<name>/models/<place>, to an attempt, and to one of its checkpoints.
_PLACE_DEPTH, _ATTEMPT_DEPTH, _CHECKPOINT_DEPTH = 4, 6, 8


@dataclass(frozen=True)
class Garbage:
    kind: GarbageKind
    file: FileInfo


class _Bookmark(Record, frozen=True):
    """Where the last `gc` of a fleet stopped. `unjudged` names sweeps as their leases do."""

    unjudged: tuple[str, ...] = ()
    inventory: Inventory = Inventory()


@dataclass(frozen=True)
class _FleetFindings:
    records: FleetRecords
    bookmark: _Bookmark
    retirement: Retirement | None
    files: dict[str, list[FileInfo]]
    """Those of each place that is to go."""
    abandoned: dict[Attempt, list[FileInfo]]
    """The checkpoints of sweeps that will not be resumed."""


@dataclass
class Findings:
    garbage: list[Garbage] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    fleets: list[_FleetFindings] = field(default_factory=list)
    folders: set[str] = field(default_factory=set)
    """Those to remove if they end up empty."""

    def __iter__(self) -> Iterator[Garbage]:
        return iter(self.garbage)


def migrate(store: Store) -> None:
    """Bring every fleet to today's format. One that is damaged is left, and `find_garbage` says so."""
    for records in _fleets(store):
        with suppress(DamagedRecordError):
            records.journal.prepare_to_write()


def find_garbage(store: Store, *, older_than: float) -> Findings:
    """`older_than` is how long the newest snapshot of a query is kept after the source last confirmed it.

    An unfinished sweep keeps its checkpoints for as long, and until its subset has a later model.
    """
    return _GarbageScan(store, older_than).findings()


def remove(store: Store, found: Findings) -> list[Garbage]:
    """Gives what was removed. That leaves out the models of a fleet whose batch has started since they were found."""
    removed = [Garbage("models", file) for fleet in found.fleets for file in _remove_models(fleet)]
    spared = {file for fleet in found.fleets for file in _close_abandoned(fleet)}
    rest = [each for each in found if each.kind != "models" and each.file not in spared]
    # Leases come last, so that a gc that is killed leaves its work to the next.
    for are_leases in (False, True):
        store.delete_all([each.file.path for each in rest if each.file.path.startswith("leases/") == are_leases])
    _remove_empty(store, found.folders)
    return removed + rest


def _remove_models(fleet: _FleetFindings) -> list[FileInfo]:
    records, bookmark, removed = fleet.records, fleet.bookmark, list[FileInfo]()

    def delete(places: Collection[str]) -> None:
        removed.extend(file for place in sorted(places) for file in fleet.files[place])
        records.store.delete_all([file.path for file in removed])

    records.journal.prepare_to_write()
    if fleet.retirement and _running_since(records, []) is None:
        retire(records, fleet.retirement, delete)
        bookmark = bookmark.model_copy(update={"inventory": fleet.retirement.left})
    records.store.replace(_bookmark_path(records), bookmark)
    return removed


def _close_abandoned(fleet: _FleetFindings) -> Iterator[FileInfo]:
    """Give the checkpoints of those sweeps that a batch may have resumed since they were found."""
    for attempt, files in fleet.abandoned.items():
        # A batch goes on only with the highest attempt, so one that starts from now on begins this sweep anew.
        sweep, _, number = attempt.folder.rpartition("/")
        attempt.store.replace(f"{sweep}/{int(number) + 1}/earlier-attempt-closed", b"")
        if _running_since(fleet.records, []) is not None or attempt.result():
            yield from files


def _fleets(store: Store) -> list[FleetRecords]:
    return [FleetRecords(store, name) for name in store.names("fleets") if not name.startswith(".")]


def _remove_empty(store: Store, folders: Iterable[str]) -> None:
    """A bucket has no folders. On a disk, empty ones would have to be walked for ever."""
    root = store.url.removeprefix("file://")
    for folder in () if is_url(root) else sorted(folders, reverse=True):
        with suppress(OSError):
            Path(root, folder).rmdir()


def _running_since(records: FleetRecords, damaged: list[DamagedRecordError]) -> float | None:
    """When the oldest of a fleet's running batches began. One whose mark cannot be read may have run for ever."""
    errors = list[DamagedRecordError]()
    starts = [state.started for state in records.running_batches(errors)]
    damaged += errors
    return 0 if errors else min(starts, default=None)


class _GarbageScan:
    def __init__(self, store: Store, older_than: float) -> None:
        self._store, self._now, self._found = store, time.time(), Findings()
        self._damaged: list[DamagedRecordError] = []
        self._fleets = _fleets(store)
        self._files = {top: store.walk(top) for top in ("prepared", "leases")}
        self._models = {each.fleet: _places(store.walk(each.models_folder)) for each in self._fleets}
        self._leases = _grouped(self._files["leases"], -1)
        starts = {each.fleet: _running_since(each, self._damaged) for each in self._fleets}
        self._running = {fleet: start for fleet, start in starts.items() if start is not None}
        # A running batch may be using whatever was current at any time since it began.
        self._in_use_since = min(self._running.values(), default=float("inf")) - _CLOCK_MARGIN_SECONDS
        self._expired_before = float("-inf") if self._running else self._now - older_than
        self._idle_before = min(self._now - _LEFTOVER_SECONDS, self._in_use_since)
        self._garbage: dict[str, Garbage] = {}

    def findings(self) -> Findings:
        self._prepared(self._snapshots())
        warnings = []
        for records in self._fleets:
            try:
                self._fleet(records)
            except DamagedRecordError as error:
                warnings.append(str(error))
        if not self._running:
            self._add("leftovers", (file for file in self._files["leases"] if file.modified < self._idle_before))
            leases = (PurePosixPath(folder) for folder in self._leases)
            self._found.folders |= {str(each) for lease in leases for each in (lease, *lease.parents[:-3])}
            self._found.folders |= {
                f"{top}/{name}" for top in (SNAPSHOTS, "prepared") for name in self._store.names(top)
            }
        self._found.garbage = list(self._garbage.values())
        warnings += dict.fromkeys(damage_warning(self._store, error) for error in self._damaged)
        self._found.warnings = [f"{each} What gc cannot judge without it was left." for each in warnings]
        return self._found

    def _add(self, kind: GarbageKind, files: Iterable[FileInfo]) -> None:
        for file in files:
            self._garbage.setdefault(file.path, Garbage(kind, file))
            if kind in ("checkpoints", "models"):
                depth = _CHECKPOINT_DEPTH if file.path.split("/")[2] == "sweeps" else _PLACE_DEPTH
                parents = PurePosixPath(file.path).parents
                self._found.folders |= {str(folder) for folder in parents if len(folder.parts) >= depth}

    def _snapshots(self) -> set[str]:
        """Gives the digests of those that stay."""
        limits = {"expired_before": self._expired_before, "in_use_since": min(self._in_use_since, self._now)}
        files, kept = unused_snapshots(self._store, **limits)
        self._add("snapshots", (file for file in files if not file.path.endswith(".json")))
        self._add("leftovers", files)
        return kept

    def _prepared(self, snapshots: Collection[str]) -> None:
        for folder, files in _grouped(self._files["prepared"], 2).items():
            key = folder.partition("/")[2]
            if self._is_settled(prepared.prepared_lease(self._store, key), files):
                manifest = prepared.manifest(self._store, key)
                recent = max(file.modified for file in files) >= self._expired_before
                if manifest and (self._running or (recent and manifest.snapshot in snapshots)):
                    needed = {blob.path for blob in (manifest.file, manifest.saved) if blob}
                    files = [file for file in files if file.path not in needed and file.path[-5:] != ".json"]
                self._add("prepared values", files)

    def _fleet(self, records: FleetRecords) -> None:
        store, path = self._store, _bookmark_path(records)
        records.catch_up()
        # The bookmark only saves work, so a damaged one counts as none.
        bookmark = store.read_all([path], _Bookmark, []).get(path)
        files = self._new_files(records, bookmark) if bookmark else store.walk(f"{records.folder}/sweeps")
        unjudged, abandoned = set(), {}
        for folder, its_files in _grouped(files, _ATTEMPT_DEPTH).items():
            subset, _, name = folder.removeprefix(f"{records.folder}/sweeps/").partition("/")
            attempt = Attempt(store, folder)
            checkpoints = [file for file in its_files if file.path.startswith(f"{folder}/checkpoints/")]
            state = self._judge(records, subset, attempt, its_files, checkpoints) if checkpoints else "finished"
            if state != "finished":
                unjudged.add(f"{subset}-{_sweep_of(name.partition('/')[0])}")
            if state == "abandoned":
                abandoned[attempt] = checkpoints
                self._add("checkpoints", checkpoints)
        # A killed writer leaves a part of a file, and a killed batch its mark.
        parts = [file for file in (*files, *store.walk(f"{records.folder}/journal")) if _is_unfinished(file)]
        leftovers = (*parts, *store.walk(f"{records.folder}/running"))
        self._add("leftovers", (file for file in leftovers if file.modified < self._idle_before))

        known, stored = bookmark.inventory if bookmark else Inventory(), self._models[records.fleet]
        retirement = None if records.fleet in self._running else find_retirement(records, known, stored)
        places = retirement.places if retirement else ()
        unwanted = {place: stored.get(place) or store.walk(place) for place in places}
        self._add("models", (file for place in sorted(unwanted) for file in unwanted[place]))
        bookmark = _Bookmark(unjudged=tuple(sorted(unjudged)), inventory=known)
        self._found.fleets.append(_FleetFindings(records, bookmark, retirement, unwanted, abandoned))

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
            if _sweep_of(name) in keys
        ]
        return [file for folder in folders for file in self._store.walk(folder)]

    def _judge(
        self, records: FleetRecords, subset: str, attempt: Attempt, files: list[FileInfo], checkpoints: list[FileInfo]
    ) -> Literal["finished", "open", "abandoned"]:
        """Find an attempt's checkpoints that nothing needs. The next `gc` looks again unless it is finished."""
        if not self._is_settled(records.sweep_lease(subset, _sweep_of(attempt.folder.split("/")[-2])), files):
            return "open"
        current = outcome.models if (outcome := records.latest(subset)) else ()
        try:
            needed, results = _needed_checkpoints(attempt), attempt.results()
        except DamagedRecordError as error:
            self._damaged.append(error)
            return "open"
        in_models = {place for model in current for place in model.places}
        for name, group in _grouped(checkpoints, _CHECKPOINT_DEPTH).items():
            if name not in needed and name not in in_models:
                self._add("checkpoints", group)
        if results or _is_in_history(records, subset, attempt):
            return "finished"
        touched = max(file.modified for file in files)
        has_moved_on = any(model.time > touched for model in current)
        return "abandoned" if has_moved_on and touched < self._expired_before else "open"

    def _is_settled(self, lease: Lease, files: Sequence[FileInfo]) -> bool:
        """Say whether nobody is writing these files, and no running batch has written any of them."""
        if max(file.modified for file in files) >= self._in_use_since:
            return False
        last_beat = max((file.modified for file in self._leases.get(lease.folder, ())), default=self._now)
        return last_beat < self._now - SILENCE_SECONDS or lease.is_free()


def _needed_checkpoints(attempt: Attempt) -> set[str]:
    """Each result's winner, the leader of the trials so far, and what unfinished trials go on from."""
    progress, start, trials = attempt.progress(), attempt.start(), attempt.trials()
    if start is None:
        raise lost(attempt.store, f"{attempt.folder}/opening.json")
    leaders = [best_trial(each, start.mode) for each in (trials, *(each.trials for each in attempt.results()))]
    unfinished = [each for each in progress if each.number not in {trial.number for trial in trials}]
    checkpoints = [
        *(checkpoint for leader in leaders if leader for checkpoint in (leader.checkpoint, leader.saved)),
        *(checkpoint for each in unfinished for checkpoint in (each.best, each.latest)),
    ]
    return {checkpoint.folder for checkpoint in checkpoints if checkpoint}


def _is_in_history(records: FleetRecords, subset: str, attempt: Attempt) -> bool:
    """An attempt that has lost its result looks unfinished, but its model must stay."""
    models = (model for entry in records.journal.backwards([subset]) for model in entry.outcome().models)
    return any(attempt.folder in (model.attempt, model.final_attempt) for model in models)


def _sweep_of(folder_name: str) -> str:
    """The folders of refits and final fits are named after the sweep whose lease covers them."""
    return re.split("-refit-|-final-", folder_name)[0]


def _is_unfinished(file: FileInfo) -> bool:
    """A user's checkpoint may have a file of any name."""
    return f"/{UNFINISHED_PREFIX}" in file.path and "/checkpoints/" not in file.path


def _bookmark_path(records: FleetRecords) -> str:
    return f"{records.folder}/gc.json"


def _grouped(files: Sequence[FileInfo], depth: int) -> dict[str, list[FileInfo]]:
    """Group files by their first `depth` folders. Files above that depth are left out."""
    groups = defaultdict(list)
    for file in files:
        if len(parts := file.path.split("/")) > depth:
            groups["/".join(parts[:depth])].append(file)
    return groups


def _places(files: Sequence[FileInfo]) -> dict[str, list[FileInfo]]:
    packs = {file.path: [file] for file in files if file.path.count("/") < _PLACE_DEPTH}
    return packs | _grouped(files, _PLACE_DEPTH)

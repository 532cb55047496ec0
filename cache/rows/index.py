"""The index of one query's snapshots: for each subset, the last rows that were pulled, and what the source said then.

A query's folder holds its packs, its large snapshots and its records. Each entry of a record is true by itself, and of
two for one subset the later counts. So writers need not agree on anything: each adds a record under a new name, and
any of them may replace the records that it has read by one. An entry that gets lost costs a pull.
"""

import threading
import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from pydantic import Field

from sweepfleet.base.record import Record
from sweepfleet.cache.rows.profile import Profile
from sweepfleet.cache.store import Blob, DamagedRecordError, Store
from sweepfleet.cache.store.backends import FileInfo

SNAPSHOTS = "snapshots"
SCANS = f"{SNAPSHOTS}/scans"
REFUTED = ".refuted"


class Snapshot(Record, frozen=True):
    digest: str
    rows: int
    memory: int
    file: Blob
    profile: Profile = Field(default_factory=Profile)


@dataclass(frozen=True, slots=True)
class Pull:
    snapshot: Snapshot
    checked: float
    """The time just before the source gave these rows, or last said that they had not changed."""
    stamp: str | None = None
    """What can be seen without a query: the state of local files, and the date if the query reads the clock."""
    version: str | None = None
    """What the source said before the pull, if it could say."""
    zone: str | None = None
    """What the connection declared as its time zone."""
    views: str | None = None
    """A digest of the views behind the query, if there are any."""
    scan: str | None = None
    """The scan that gave the rows, unless the query did."""


class _Entries(Record, frozen=True):
    pulls: dict[str, Pull]


class Index:
    """`pulls` has the entries whose files existed when they were read."""

    def __init__(self, store: Store, folder: str) -> None:
        self._store, self.folder = store, folder
        self.pulls: dict[str, Pull] = {}
        self._records: set[str] = set()
        self._lock = threading.Lock()

    def read(self) -> dict[str, Pull]:
        """Read the records that are new, and give the entries that they have changed."""
        changed = {}
        with self._lock:
            while True:
                files = {f"{self.folder}/{name}" for name in self._store.names(self.folder)}
                new = [path for path in files - self._records if path.endswith(".json")]
                damaged: list[DamagedRecordError] = []
                records = self._store.read_all(new, _Entries, damaged)
                self._records.update(records, (error.path for error in damaged))
                for record in records.values():
                    for key, pull in record.pulls.items():
                        known = self.pulls.get(key)
                        if pull.snapshot.file.path in files and (known is None or known.checked < pull.checked):
                            self.pulls[key] = changed[key] = pull
                # A record that has gone since the listing is now part of another.
                if self._records.issuperset(new):
                    return changed

    def add(self, pulls: Mapping[str, Pull]) -> None:
        """The files of these snapshots must be in the store already."""
        path = self._write(pulls)
        with self._lock:
            self.pulls.update(pulls)
            self._records.add(path)

    def fold(self, pulls: Mapping[str, Pull]) -> None:
        """Add entries, and leave one record in the place of all that are known."""
        with self._lock:
            if pulls or len(self._records) > 1:
                self.pulls.update(pulls)
                spent, self._records = self._records, {self._write(self.pulls)}
                self._store.delete_all(sorted(spent))

    def _write(self, pulls: Mapping[str, Pull]) -> str:
        path = f"{self.folder}/{uuid.uuid4().hex}.json"
        self._store.replace(path, _Entries.model_construct(pulls=dict(pulls)))
        return path


def unused_snapshots(store: Store, *, expired_before: float, in_use_since: float) -> tuple[list[FileInfo], set[str]]:
    """Give the files that `gc` may delete, in any order, and the digests of the snapshots that stay.

    A snapshot goes once another has replaced it, or if it was last checked before `expired_before`. A pack goes with
    its last snapshot. A folder that was written to after `in_use_since` stays whole, since a batch may be using it.
    """
    folders = defaultdict[str, list[FileInfo]](list)
    for file in store.walk(SNAPSHOTS):
        folders[file.path.rpartition("/")[0]].append(file)
    agreements = (file for file in folders.pop(SCANS, []) if not file.path.endswith(REFUTED))
    unused, digests = [file for file in agreements if file.modified < expired_before], set[str]()
    for folder, files in folders.items():
        pulls = Index(store, folder).read().values()
        if in_use := max(file.modified for file in files) >= in_use_since:
            kept = [pull.snapshot for pull in pulls]
        else:
            kept = [pull.snapshot for pull in pulls if pull.checked >= expired_before]
        digests.update(snapshot.digest for snapshot in kept)
        unused += () if in_use else _not_needed_by(kept, files)
    return unused, digests


def _not_needed_by(kept: list[Snapshot], files: list[FileInfo]) -> Iterable[FileInfo]:
    needed = {snapshot.file.path for snapshot in kept}
    return (file for file in files if not (file.path in needed or (kept and file.path.endswith(".json"))))

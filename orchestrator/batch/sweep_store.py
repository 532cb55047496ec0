"""Reads from the store what `decide` needs to know of a subset."""

import time

from sweepfleet.base.values import key_of
from sweepfleet.cache.leases import Lease
from sweepfleet.cache.snapshots import Snapshots
from sweepfleet.orchestrator.batch.decisions import ChosenRows, StoredSweep
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.records.attempts import Attempt


class SweepStore:
    def __init__(self, spec: BatchSpec, snapshots: Snapshots) -> None:
        self.spec, self.snapshots = spec, snapshots
        # A lease remembers how long its holder has been silent, so those that others hold are kept.
        self._watched: dict[str, Lease] = {}

    def rows_at_hand(self, subset: Subset) -> ChosenRows | None:
        """Give the snapshot of an unfinished attempt, whatever its age, or else a fresh one, without any query."""
        spec, need, now = self.spec, self.spec.need(subset), time.time()
        pin = None if spec.request.refresh or spec.request.force else spec.records.pinned(self.pin_key(subset))
        if pin and spec.store.exists(pin.snapshot.file.path):
            latest = self.snapshots.latest(need.query)
            is_outdated = latest and latest.snapshot.digest != pin.snapshot.digest
            return ChosenRows(pin.snapshot, pin.time if is_outdated else now)
        return ChosenRows(snapshot, now) if (snapshot := self.snapshots.fresh(need)) else None

    def read(self, subset: Subset, rows: ChosenRows, *, holding: bool = False) -> StoredSweep:
        """`holding` says that the caller has the sweep's lease."""
        store, key = self.spec.store, self.spec.identity.sweep_key(rows.snapshot.digest)
        folder, lease = self.spec.records.sweep_folder(subset.id, key), self.lease(subset, rows)
        if held := not holding and not lease.is_free():
            self._watched[lease.folder] = lease
        attempts = max(store.numbers(folder), default=0)
        conclusion = Attempt(store, f"{folder}/{attempts}").conclusion() if attempts else None
        return StoredSweep(rows, folder, attempts, conclusion, held)

    def lease(self, subset: Subset, rows: ChosenRows) -> Lease:
        lease = self.spec.records.sweep_lease(subset.id, self.spec.identity.sweep_key(rows.snapshot.digest))
        return self._watched.get(lease.folder, lease)

    def pin_key(self, subset: Subset) -> str:
        return key_of(subset.id, self.snapshots.key(self.spec.need(subset).query), self.spec.identity.parts)

"""Reads from the store what `decide` needs to know of a subset."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from sweepfleet.base.values import key_of
from sweepfleet.cache.leases import Lease
from sweepfleet.cache.snapshots import Snapshots
from sweepfleet.cache.store import DamagedRecordError
from sweepfleet.orchestrator.batch.costs import largest_first
from sweepfleet.orchestrator.batch.decisions import NIGHTLY_PARTS, Attempts, ChosenRows, StoredSubset, changes
from sweepfleet.orchestrator.batch.rows import RowsFinder
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.records.attempts import Attempt
from sweepfleet.orchestrator.records.models import Pin, RefitBasis, Serving, WinnerRecord, best_trial


class SubsetReader:
    """Subsets' outcomes are read as it is made, and again only by `refresh`. `subsets` are those of a scan."""

    def __init__(self, spec: BatchSpec, snapshots: Snapshots, subsets: Sequence[Subset] = ()) -> None:
        self.spec, self.snapshots = spec, snapshots
        damaged: list[DamagedRecordError] = []
        self._outcomes = spec.records.outcomes(damaged)
        spec.warnings += [f"{error.path} in the store is damaged. Running its subset mends it." for error in damaged]
        self.winners = {subset: outcome.winner for subset, outcome in self._outcomes.items() if outcome.winner}
        self.rows = RowsFinder(spec, snapshots, sorted(subsets, key=largest_first(self.winners)))
        # A lease remembers how long its holder has been silent, so those that others hold are kept.
        self._watched: dict[str, Lease] = {}

    def rows_at_hand(self, subset: Subset) -> ChosenRows | None:
        """Give the snapshot of an unfinished attempt, whatever its age, or else a fresh one, without any query."""
        spec, now = self.spec, time.time()
        pin = None if spec.request.refresh or spec.request.force else spec.records.pinned(self.pin_key(subset))
        if pin and all(spec.store.exists(each.file.path) for each in (pin.snapshot, *pin.tables.values())):
            latest = self.snapshots.latest(spec.need(subset).query)
            is_outdated = latest and latest.snapshot.digest != pin.snapshot.digest
            return ChosenRows(pin.snapshot, pin.time if is_outdated else now, pin.tables)
        return self.rows.at_hand(subset)

    def serving(self, subset: Subset) -> Serving | None:
        return outcome.serving if (outcome := self._outcomes.get(subset.id)) else None

    def refresh(self, subset: Subset) -> None:
        outcome = self.spec.records.latest(subset.id)
        self._outcomes.update({subset.id: outcome}) if outcome else self._outcomes.pop(subset.id, None)

    def pin(self, subset: Subset, rows: ChosenRows) -> None:
        self.spec.records.pin(
            self.pin_key(subset), Pin(snapshot=rows.snapshot, time=rows.as_of, tables=dict(rows.tables))
        )

    def read(self, subset: Subset, rows: ChosenRows, *, holding: bool = False) -> StoredSubset:
        """`holding` says that the caller has the subset's lease."""
        spec, lease, outcome = self.spec, self.lease(subset, rows), self._outcomes.get(subset.id)
        winner = outcome.winner if outcome else None
        if held := not holding and not lease.is_free():
            self._watched[lease.folder] = lease
        parts = spec.identity.parts_for(rows.digest)
        folder = spec.records.sweep_folder(subset.id, spec.identity.sweep_key(rows.digest))
        changed = set(changes(winner, parts)) if winner else {"all"}
        if winner and not changed and winner.work == "sweep":
            # It is the same folder, unless the winner is from before params counted.
            folder = winner.attempt.rpartition("/")[0]
        stored = StoredSubset(subset.id, rows, parts, self._attempts(folder), outcome, held_elsewhere=held)
        # A refit stays valid for its own rows when `retune` is taken out.
        may_refit = changed <= set(NIGHTLY_PARTS) if spec.fleet.retune is not None else not changed
        if winner and may_refit and not stored.sweep.count and (basis := winner.basis or self._basis_of(winner)):
            basis = self._with_serving_config(basis, stored.serving, parts) if changed else basis
            return replace(stored, basis=basis, refit=self._attempts(f"{folder}-refit-{key_of(basis.point)[:8]}"))
        return stored

    def lease(self, subset: Subset, rows: ChosenRows) -> Lease:
        """One lease covers the sweep, the refit and the final fits on these rows."""
        lease = self.spec.records.sweep_lease(subset.id, self.spec.identity.sweep_key(rows.digest))
        return self._watched.get(lease.folder, lease)

    def pin_key(self, subset: Subset) -> str:
        spec, key = self.spec, self.snapshots.key
        tables = sorted((name, key(spec.need(subset, sql).query)) for name, sql in (spec.fleet.tables or {}).items())
        return key_of(subset.id, key(spec.need(subset).query), spec.identity.parts, *tables)

    def _attempts(self, folder: str, *, is_final: bool = False) -> Attempts:
        store, fleet = self.spec.store, self.spec.fleet
        attempts = Attempts(folder, max(store.numbers(folder), default=0))
        try:
            attempts = replace(
                attempts, conclusion=Attempt(store, attempts.last).conclusion() if attempts.count else None
            )
        except DamagedRecordError:
            if not self.spec.request.force:
                raise
        best = attempts.conclusion and best_trial(attempts.conclusion.trials, fleet.mode)
        if best and any(each and self.spec.records.is_removed(each.folder) for each in (best.checkpoint, best.saved)):
            # These rows have come back after gc removed their model, so the next attempt is due.
            return Attempts(folder, attempts.count + 1)
        if is_final or not fleet.final_fit or not best:
            return attempts
        parent, _, name = folder.rpartition("/")
        final = f"{parent}/{name.partition('-')[0]}-final-{key_of(attempts.last, best.number)[:8]}"
        return replace(attempts, final=self._attempts(final, is_final=True))

    def _with_serving_config(self, latest: RefitBasis, serving: Serving | None, parts: Mapping[str, str]) -> RefitBasis:
        """A refit takes the serving model's config, if that is of this code. The latest sweep sets the due date."""
        if serving is None or not set(changes(serving.model, parts)) <= set(NIGHTLY_PARTS):
            return latest
        own = serving.model.basis or self._basis_of(serving.model)
        return latest.model_copy(update={"point": own.point}) if own else latest

    def _basis_of(self, winner: WinnerRecord) -> RefitBasis | None:
        """A winner of format 1 has its point only in its sweep's trials."""
        conclusion = self.spec.records.conclusions([winner]).get(winner.attempt)
        best = conclusion and best_trial(conclusion.trials, winner.mode)
        return RefitBasis.of(winner.attempt, conclusion, best) if conclusion and best else None

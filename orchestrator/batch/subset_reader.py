"""Reads from the store what `decide` needs to know of a subset, and no more."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from sweepfleet.base.values import key_of
from sweepfleet.cache.leases import Lease
from sweepfleet.cache.snapshots import Snapshots
from sweepfleet.cache.store import DamagedRecordError
from sweepfleet.orchestrator.batch.costs import largest_first
from sweepfleet.orchestrator.batch.rows import RowsFinder
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.policy.stored import NIGHTLY_PARTS, Attempts, ChosenRows, StoredSubset, changes
from sweepfleet.orchestrator.policy.training import Run, decide, first_attempt, with_attempts
from sweepfleet.orchestrator.records.attempts import Attempt
from sweepfleet.orchestrator.records.models import RefitBasis, Serving, SubsetOutcome, WinnerRecord, best_trial
from sweepfleet.orchestrator.records.unfinished import UnfinishedSweeps

# A side run's work lies apart, so that no other batch resumes it or takes its result.
_SIDE = "-side"


class SubsetReader:
    """Subsets' outcomes are read as it is made, and again only by `refresh`. `subsets` are the batch's."""

    def __init__(self, spec: BatchSpec, snapshots: Snapshots, subsets: Sequence[Subset] = ()) -> None:
        self.spec = spec
        self._outcomes = spec.records.outcomes()
        self.winners = {subset: outcome.winner for subset, outcome in self._outcomes.items() if outcome.winner}
        subsets = sorted(subsets, key=largest_first(self.winners))
        sizes = [winner.data_bytes if (winner := self.winners.get(subset.id)) else None for subset in subsets]
        self.rows = RowsFinder(spec, snapshots, subsets, sizes)
        self.unfinished = UnfinishedSweeps(spec.store, spec.records.folder)
        # A lease remembers how long its holder has been silent, so those that others hold are kept.
        self._watched: dict[str, Lease] = {}

    def refresh(self, subset: Subset) -> None:
        outcome = self.spec.records.latest(subset.id)
        self._outcomes.update({subset.id: outcome}) if outcome else self._outcomes.pop(subset.id, None)

    def forget(self, subset: Subset) -> None:
        """Free the memory of a subset whose result has been published."""
        self._outcomes.pop(subset.id, None)

    def read(
        self, subset: Subset, rows: ChosenRows, *, among_worst: bool | None = None, holding: bool = False
    ) -> StoredSubset:
        """Look into a folder only if its work would otherwise be run. `holding` says that the caller has the lease."""
        policy, stored, seen = self.spec.policy, self._from_history(subset, rows), set[str]()
        if self.unfinished.attempts.get(subset.id, "").rpartition("/")[0] == stored.sweep.folder:
            stored, seen = replace(stored, sweep=self._attempts(stored.sweep.folder)), {stored.sweep.folder}
        while isinstance(run := decide(policy, stored, 1, among_worst), Run) and run.task != "evaluate":
            if run.folder in seen:
                break
            seen.add(run.folder)
            stored = with_attempts(stored, run, self._attempts(run.folder))
        if holding or not isinstance(decide(policy, stored, first_attempt(policy, stored), among_worst), Run):
            return stored
        if (lease := self.lease(stored)).is_free():
            return stored
        self._watched[lease.folder] = lease
        return replace(stored, held_elsewhere=True)

    def lease(self, stored: StoredSubset) -> Lease:
        """One lease covers the sweep, the refit and the final fits on these rows."""
        lease = self.spec.records.sweep_lease(stored.id, stored.sweep.folder.rpartition("/")[2])
        return self._watched.get(lease.folder, lease)

    def _from_history(self, subset: Subset, rows: ChosenRows) -> StoredSubset:
        spec, policy, outcome = self.spec, self.spec.policy, self._outcomes.get(subset.id)
        parts = spec.identity.parts_for(rows.digest)
        folder = spec.records.sweep_folder(subset.id, key_of(parts)) + _SIDE * policy.no_promote
        stored = StoredSubset(subset.id, rows, parts, Attempts(folder), outcome)
        if known := next((model for model in self._usable(outcome) if not changes(model, parts)), None):
            if known.work == "sweep" and known.side == policy.no_promote:
                # More trials go where the others are. That is another folder if the model is from before params.
                stored = replace(stored, sweep=Attempts(known.attempt.rpartition("/")[0]))
            return replace(stored, known=known, basis=known.basis)
        winner = stored.winner
        if not policy.refits or not winner or not _differs_only_in_rows(winner, parts):
            return stored
        if (basis := winner.basis) is None or policy.date.is_void(basis.swept_on):
            return stored
        basis = self._with_serving_config(basis, stored.serving, parts)
        return replace(stored, basis=basis, refit=Attempts(f"{folder}-refit-{key_of(basis.point)[:8]}"))

    def _usable(self, outcome: SubsetOutcome | None) -> list[WinnerRecord]:
        """Give the subset's current models that this batch may take for its own."""
        if outcome is None:
            return []
        policy, aside = self.spec.policy, outcome.backtest
        models = [outcome.winner, outcome.serving.model if outcome.serving else None]
        if aside and aside.side == policy.no_promote:
            models.insert(0 if policy.is_aside(outcome) else len(models), aside)
        return [model for model in models if model and not policy.date.is_void(model.day)]

    def _attempts(self, folder: str) -> Attempts:
        store, records, policy = self.spec.store, self.spec.records, self.spec.policy
        count, conclusion = max(store.numbers(folder), default=0), None
        try:
            conclusion = Attempt(store, f"{folder}/{count}").conclusion() if count else None
        except DamagedRecordError:
            if not policy.force:
                raise
        best = conclusion and best_trial(conclusion.trials, policy.mode)
        is_removed = best and any(each and records.is_removed(each) for each in (best.checkpoint, best.saved))
        if is_removed or (conclusion and conclusion.run_date and policy.date.is_void(conclusion.run_date)):
            # These rows have come back, but their model is gone or is dated in the future. The next attempt is due.
            return Attempts(folder, count + 1)
        return Attempts(folder, count, conclusion)

    def _with_serving_config(self, latest: RefitBasis, serving: Serving | None, parts: Mapping[str, str]) -> RefitBasis:
        """A refit takes the serving model's config, if that is of this code. The latest sweep sets the due date."""
        if serving is None or not _differs_only_in_rows(serving.model, parts):
            return latest
        own = serving.model.basis
        return latest.model_copy(update={"point": own.point}) if own and own.point != latest.point else latest


def _differs_only_in_rows(model: WinnerRecord, parts: Mapping[str, str]) -> bool:
    return set(changes(model, parts)) <= set(NIGHTLY_PARTS)

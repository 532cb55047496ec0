"""Reads from the store what `decide` needs to know of a subset, and no more."""

import uuid
from collections.abc import Collection, Mapping, Sequence

from sweepfleet.base.frozen import replace
from sweepfleet.base.values import key_of
from sweepfleet.cache.rows.snapshots import Snapshots
from sweepfleet.cache.store import DamagedRecordError
from sweepfleet.cache.store.leases import Lease
from sweepfleet.orchestrator.batch.executors.rows import RowsFinder
from sweepfleet.orchestrator.batch.loop.usage import Usage, largest_first
from sweepfleet.orchestrator.batch.loop.work import Work
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.attempts import Attempt
from sweepfleet.orchestrator.journal.models import RefitBasis, Serving, SubsetOutcome, WinnerRecord, best_trial
from sweepfleet.orchestrator.journal.unfinished import UnfinishedSweeps
from sweepfleet.orchestrator.policy.stored import (
    NIGHTLY_PARTS,
    SMALL_BYTES,
    SMALL_SECONDS,
    Attempts,
    ChosenRows,
    StoredSubset,
    changes,
)
from sweepfleet.orchestrator.policy.training import Run, Training, first_attempt, with_attempts

# A side run's work lies apart, so that no other batch resumes it or takes its result.
_SIDE = "-side"
# After so many faults a refit gets a block of its own and an attempt in the store, which counts its host's deaths.
_FAULTS_IN_BLOCKS = 2


class SubsetReader:
    """`subsets` are the batch's. `usage` is that of the fleet's winners as it began, by subset id."""

    def __init__(self, spec: BatchSpec, snapshots: Snapshots, subsets: Sequence[Subset] = ()) -> None:
        self.spec, self._token = spec, uuid.uuid4().hex[:12]
        spec.records.catch_up()
        winners = ((subset, self.winner(subset)) for subset in list(spec.records.journal.latest))
        self.usage = {subset: Usage.of(winner) for subset, winner in winners if winner}
        subsets = sorted(subsets, key=largest_first(self.usage))
        sizes = [used.data_bytes if (used := self.usage.get(subset.id)) else None for subset in subsets]
        self.rows = RowsFinder(spec, snapshots, subsets, sizes)
        self.unfinished = UnfinishedSweeps(spec.store, spec.records.folder)
        # A lease remembers how long its holder has been silent, so those that others hold are kept.
        self._watched: dict[str, Lease] = {}

    def winner(self, subset: str) -> WinnerRecord | None:
        return outcome.winner if (outcome := self.spec.records.latest(subset)) else None

    def read(self, subset: Subset, rows: ChosenRows, *, among_worst: bool | None = None) -> StoredSubset:
        return self._with_folders(Training(self._from_history(subset, rows, may_be_small=True), 1, among_worst))

    def read_again(self, work: Work, rows: ChosenRows, *, holding: bool = False) -> StoredSubset:
        """Keep what the batch knows of a small refit, which is nowhere else. `holding` says that it has the lease."""
        stored = self._from_history(work.subset, rows, may_be_small=work.faults < _FAULTS_IN_BLOCKS)
        training = work.training or Training(stored, defers=self.spec.request.finish_by is not None)
        training, known = replace(training, stored=stored), set[str]()
        earlier = work.training.stored if work.training else stored
        if stored.refit and earlier.refit and earlier.refit.result and earlier.rows == rows:
            final = earlier.final if earlier.final and earlier.final.result else None
            training = replace(training, stored=replace(stored, basis=earlier.basis, refit=earlier.refit, final=final))
            known = {each.folder for each in (earlier.refit, final) if each}
        # A sweep that is put off is read too, since its trials may stand in for it.
        stored = self._with_folders(replace(training, defers=False), known)
        if training.defers:
            stored = self._with_folders(replace(training, stored=stored), known)
        training = replace(training, stored=stored)
        if work.training is None:
            training = replace(training, first_attempt=first_attempt(self.spec.policy, stored))
        run = training.next(self.spec.policy)
        if holding or not isinstance(run, Run) or training.is_packed(run) or (lease := self.lease(stored)).is_free():
            return stored
        self._watched[lease.folder] = lease
        return replace(stored, held_elsewhere=True)

    def lease(self, stored: StoredSubset) -> Lease:
        """One lease covers the sweep, the refit and the final fits on these rows."""
        lease = self.spec.records.sweep_lease(stored.id, stored.sweep.folder.rpartition("/")[2])
        return self._watched.get(lease.folder, lease)

    def _with_folders(self, training: Training, known: Collection[str] = ()) -> StoredSubset:
        """Look into a folder only if a sweep was left there, or if its work would otherwise be run."""
        stored, seen = training.stored, set(known)
        if self.unfinished.attempts.get(stored.id, "").rpartition("/")[0] == stored.sweep.folder:
            stored = replace(stored, sweep=self._attempts(stored.sweep.folder))
            seen.add(stored.sweep.folder)
        while isinstance(run := replace(training, stored=stored).next(self.spec.policy), Run):
            if run.task == "evaluate" or run.folder in seen or training.is_packed(run):
                break
            seen.add(run.folder)
            stored = with_attempts(stored, run, self._attempts(run.folder))
        return stored

    def _from_history(self, subset: Subset, rows: ChosenRows, *, may_be_small: bool) -> StoredSubset:
        spec, policy, outcome = self.spec, self.spec.policy, self.spec.records.latest(subset.id)
        parts = spec.identity.parts_for(rows.digest)
        folder = spec.records.sweep_folder(subset.id, key_of(parts)) + _SIDE * policy.no_promote
        stored = StoredSubset(subset.id, rows, parts, Attempts(folder), outcome)
        if known := next((model for model in self._usable(outcome) if not changes(model, parts)), None):
            if known.work == "sweep" and known.side == policy.no_promote:
                # More trials go where the others are. With `unread_parts`, that is not the folder of tonight's key.
                stored = replace(stored, sweep=Attempts(known.attempt.rpartition("/")[0]))
            return replace(stored, known=known, basis=known.basis)
        winner = stored.winner
        if not policy.refits or not winner or not _differs_only_in_rows(winner, parts):
            return stored
        if (basis := winner.basis) is None or policy.date.is_void(basis.swept_on):
            return stored
        basis = self._with_serving_config(basis, stored.serving, parts)
        is_quick = Usage.of(winner).seconds_per_trial <= SMALL_SECONDS and not policy.resources.workers_per_trial
        is_small = may_be_small and is_quick and rows.memory <= SMALL_BYTES
        # Two batches may each run a small refit, and their models must not get one id.
        refit = f"{folder}-refit-{self._token if is_small else key_of(basis.point)[:8]}"
        return replace(stored, basis=basis, refit=Attempts(refit), is_small=is_small)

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
        count, result = max(store.numbers(folder), default=0), None
        try:
            result = Attempt(store, f"{folder}/{count}").result() if count else None
        except DamagedRecordError:
            if not policy.force:
                raise
        best = result and best_trial(result.trials, policy.mode)
        is_removed = best and any(each and records.is_removed(each) for each in (best.checkpoint, best.saved))
        if is_removed or (result and result.run_date and policy.date.is_void(result.run_date)):
            # These rows have come back, but their model is gone or is dated in the future. The next attempt is due.
            return Attempts(folder, count + 1)
        return Attempts(folder, count, result)

    def _with_serving_config(self, latest: RefitBasis, serving: Serving | None, parts: Mapping[str, str]) -> RefitBasis:
        """A refit takes the serving model's config, if that is of this code. The latest sweep sets the due date."""
        if serving is None or not _differs_only_in_rows(serving.model, parts):
            return latest
        own = serving.model.basis
        return latest.model_copy(update={"point": own.point}) if own and own.point != latest.point else latest


def _differs_only_in_rows(model: WinnerRecord, parts: Mapping[str, str]) -> bool:
    return set(changes(model, parts)) <= set(NIGHTLY_PARTS)

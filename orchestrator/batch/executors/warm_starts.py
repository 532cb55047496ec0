"""The fleet's earlier sweeps, from which a new one takes its warm starts."""

import threading
from collections.abc import Sequence
from contextlib import suppress

from sweepfleet.cache.store import DamagedRecordError
from sweepfleet.orchestrator import search
from sweepfleet.orchestrator.batch.executors.subset_reader import SubsetReader
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.attempts import Attempt
from sweepfleet.orchestrator.journal.models import AttemptResult, StoredProposal, Trial, WinnerRecord

_SIBLINGS = 64


class WarmStarts:
    """Lanes use it side by side."""

    def __init__(self, reader: SubsetReader) -> None:
        self._reader, self._spec, self._lock = reader, reader.spec, threading.Lock()
        self._siblings: dict[str, search.PastSweep] | None = None

    def add(self, subset: Subset, result: AttemptResult) -> None:
        if self._spec.fleet.warm_start and any(trial.score is not None for trial in result.trials):
            with self._lock:
                siblings = self._recent()
                siblings.pop(subset.id, None)
                siblings[subset.id] = _past_sweep(result.trials)
                if len(siblings) > _SIBLINGS:
                    del siblings[next(iter(siblings))]

    def starts(self, subset: Subset, seed: int, unfinished: str | None) -> list[StoredProposal]:
        """`unfinished` is an attempt of this subset that was left on other rows. Its trials are the newest advice."""
        spec, fleet = self._spec, self._spec.fleet
        if not fleet.warm_start:
            return []
        own = list(self._sweeps_of([subset.id]).values())
        with self._lock:
            siblings = [sweep for other, sweep in reversed(self._recent().items()) if other != subset.id]
        earlier = [_past_sweep(each.trials) for each in spec.records.results(own).values()]
        earlier = [*self._left_behind(unfinished), *earlier]
        proposals = search.warm_starts(
            spec.space,
            search=fleet.search,
            mode=fleet.mode,
            trials=fleet.trials,
            patience=fleet.patience,
            seed=seed,
            own=earlier[0] if earlier else None,
            siblings=[*earlier[1:], *siblings],
        )
        return [StoredProposal(point=proposal.point, origin=proposal.origin) for proposal in proposals]

    def _sweeps_of(self, subsets: Sequence[str]) -> dict[str, WinnerRecord]:
        """Give the sweeps behind these subsets' winners, if they were scored as the fleet now scores."""
        scoring, winners = (self._spec.fleet.metric, self._spec.fleet.mode), map(self._reader.winner, subsets)
        found = zip(subsets, winners, strict=True)
        return {subset: each.sweep for subset, each in found if each and (each.metric, each.mode) == scoring}

    def _left_behind(self, folder: str | None) -> list[search.PastSweep]:
        attempt, fleet = Attempt(self._spec.store, folder or ""), self._spec.fleet
        with suppress(DamagedRecordError):
            if folder and (began := attempt.start()) and (began.metric, began.mode) == (fleet.metric, fleet.mode):
                trials = attempt.trials()
                return [_past_sweep(trials)] if any(trial.score is not None for trial in trials) else []
        return []

    def _recent(self) -> dict[str, search.PastSweep]:
        """Oldest first. They are read only once a sweep runs, so a batch with nothing to do does not pay for them."""
        if self._siblings is None:
            usage = self._reader.usage
            sweeps = self._sweeps_of(list(usage)).items()
            # A deadline may leave hundreds of subsets with one trial, and those must not crowd out the real sweeps.
            recent = sorted(sweeps, key=lambda each: (each[1].trials > 1, usage[each[0]].time))[-_SIBLINGS:]
            found = self._spec.records.results([winner for _, winner in recent])
            self._siblings = {
                subset: _past_sweep(found[winner.attempt].trials)
                for subset, winner in recent
                if winner.attempt in found
            }
        return self._siblings


def _past_sweep(trials: Sequence[Trial]) -> search.PastSweep:
    return [search.Observation(trial.point, trial.score, trial.origin) for trial in trials]

"""What a fleet's earlier sweeps tell a new one: where to start, and how much memory and time it will take."""

import bisect
import statistics
import threading
from dataclasses import dataclass

from sweepfleet.orchestrator import search
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.records.models import Conclusion, StoredProposal, WinnerRecord

_SIBLINGS = 64
_NEIGHBOURS = 3
_MOSTLY_LIBRARIES = 500_000_000


@dataclass(frozen=True, order=True)
class _Cost:
    data_bytes: int
    peak_memory: int
    seconds_per_trial: float


class SweepHistory:
    def __init__(self, spec: BatchSpec) -> None:
        self._spec = spec
        self._lock = threading.Lock()
        outcomes = spec.records.outcomes()
        self.winners = {subset: each.winner for subset, each in outcomes.items() if each.winner}
        self._costs = sorted(map(_cost_of, self.winners.values()))
        self.largest_peak = 0
        self._siblings: dict[str, search.PastSweep] | None = None

    def add(self, subset: Subset, winner: WinnerRecord, conclusion: Conclusion) -> None:
        with self._lock:
            bisect.insort(self._costs, _cost_of(winner))
            self.largest_peak = max(self.largest_peak, winner.peak_memory)
            if self._spec.fleet.warm_start:
                siblings = self._recent()
                siblings.pop(subset.id, None)
                siblings[subset.id] = _history_of(conclusion)
                if len(siblings) > _SIBLINGS:
                    del siblings[next(iter(siblings))]

    def starts(self, subset: Subset) -> list[StoredProposal]:
        spec, fleet = self._spec, self._spec.fleet
        if not fleet.warm_start:
            return []
        own = [winner] if (winner := self.winners.get(subset.id)) and self._is_comparable(winner) else []
        with self._lock:
            siblings = [history for other, history in reversed(self._recent().items()) if other != subset.id]
        proposals = search.warm_starts(
            spec.space,
            search=fleet.search,
            mode=fleet.mode,
            trials=fleet.trials,
            patience=fleet.patience,
            seed=spec.seed(subset),
            own=next(map(_history_of, spec.records.conclusions(own).values()), None),
            siblings=siblings,
        )
        return [StoredProposal(point=proposal.point, origin=proposal.origin) for proposal in proposals]

    def peak_memory(self, data_bytes: int) -> int | None:
        """The most that a trial used on data of about this size, scaled up where this data is larger."""
        estimates = []
        for cost in self._nearest(data_bytes):
            extra = max(0, data_bytes - cost.data_bytes)
            # On small data the peak is the libraries, and says nothing of how memory grows with the rows.
            per_byte = max(0, cost.peak_memory - _MOSTLY_LIBRARIES) / max(cost.data_bytes, 1)
            estimates.append(cost.peak_memory + int(extra * min(max(per_byte, 1), 8)))
        return max(estimates, default=None)

    def seconds_per_trial(self, subset: Subset, data_bytes: int | None) -> float | None:
        if winner := self.winners.get(subset.id):
            return _cost_of(winner).seconds_per_trial
        costs = self._costs if data_bytes is None else self._nearest(data_bytes)
        return statistics.median(cost.seconds_per_trial for cost in costs) if costs else None

    def _nearest(self, data_bytes: int) -> list[_Cost]:
        with self._lock:
            position = bisect.bisect_left(self._costs, data_bytes, key=lambda cost: cost.data_bytes)
            start = max(0, min(position - 1, len(self._costs) - _NEIGHBOURS))
            return self._costs[start : start + _NEIGHBOURS]

    def _recent(self) -> dict[str, search.PastSweep]:
        """Oldest first. They are read only once a sweep runs, so a batch with nothing to do does not pay for them."""
        if self._siblings is None:
            comparable = [entry for entry in self.winners.items() if self._is_comparable(entry[1])]
            recent = sorted(comparable, key=lambda entry: entry[1].time)[-_SIBLINGS:]
            found = self._spec.records.conclusions([winner for _, winner in recent])
            self._siblings = {
                subset: _history_of(found[winner.attempt]) for subset, winner in recent if winner.attempt in found
            }
        return self._siblings

    def _is_comparable(self, winner: WinnerRecord) -> bool:
        return (winner.metric, winner.mode) == (self._spec.fleet.metric, self._spec.fleet.mode)


def _cost_of(winner: WinnerRecord) -> _Cost:
    return _Cost(winner.data_bytes, winner.peak_memory, winner.trial_seconds / winner.trials)


def _history_of(conclusion: Conclusion) -> search.PastSweep:
    return search.PastSweep([search.Observation(trial.point, trial.score) for trial in conclusion.trials])

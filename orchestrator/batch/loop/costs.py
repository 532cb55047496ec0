"""How much memory and time a subset will take, going by the fleet's winners on data of a like size."""

import bisect
import statistics
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.models import WinnerRecord

_NEIGHBOURS = 3
_MOSTLY_LIBRARIES = 500_000_000


class Cost(NamedTuple):
    """What a subset's winner took, and when."""

    data_bytes: int
    peak_memory: int
    seconds_per_trial: float
    time: float

    @classmethod
    def of(cls, winner: WinnerRecord) -> "Cost":
        return cls(winner.data_bytes, winner.peak_memory, winner.trial_seconds / winner.trials, winner.time)


def largest_first(costs: Mapping[str, Cost]) -> Callable[[Subset], int]:
    """Give the order of pulls: those that were large last time come first, since they are to start first."""
    return lambda subset: -cost.data_bytes if (cost := costs.get(subset.id)) else 0


@dataclass(frozen=True)
class Costs:
    by_size: tuple[Cost, ...] = ()

    @classmethod
    def of(cls, costs: Iterable[Cost]) -> "Costs":
        return cls(tuple(sorted(costs)))

    def plus(self, winner: WinnerRecord) -> "Costs":
        at = bisect.bisect(self.by_size, cost := Cost.of(winner))
        return Costs((*self.by_size[:at], cost, *self.by_size[at:]))

    def peak_memory(self, data_bytes: int) -> int | None:
        """The most that a trial used on data of about this size, scaled up where this data is larger."""
        estimates = []
        for cost in self._nearest(data_bytes):
            extra = max(0, data_bytes - cost.data_bytes)
            # On small data the peak is the libraries, and says nothing of how memory grows with the rows.
            per_byte = max(0, cost.peak_memory - _MOSTLY_LIBRARIES) / max(cost.data_bytes, 1)
            estimates.append(cost.peak_memory + int(extra * min(max(per_byte, 1), 8)))
        return max(estimates, default=None)

    def seconds_per_trial(self, data_bytes: int | None) -> float | None:
        costs = self.by_size if data_bytes is None else self._nearest(data_bytes)
        return statistics.median(cost.seconds_per_trial for cost in costs) if costs else None

    def _nearest(self, data_bytes: int) -> tuple[Cost, ...]:
        position = bisect.bisect_left(self.by_size, (data_bytes,))
        start = max(0, min(position - 1, len(self.by_size) - _NEIGHBOURS))
        return self.by_size[start : start + _NEIGHBOURS]

"""How much memory and time a subset will take, going by its own winner, or by others on data of a like size."""

import bisect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.models import WinnerRecord
from sweepfleet.orchestrator.journal.timings import Step, Timings

_NEIGHBOURS = 3
_SPREAD = 50
# The seconds that it takes to start and record a small trial, until a batch has measured them.
_AROUND_A_TRIAL = 0.01
_MOSTLY_LIBRARIES = 500_000_000


class Usage(NamedTuple):
    """What a subset's winner took, and when."""

    data_bytes: int
    peak_memory: int
    seconds_per_trial: float
    time: float
    sweep_trial: float
    """The mean seconds of a trial in its last sweep."""
    best_trial: float
    """The seconds of a trial with its config. Under a scheduler that is many times the mean."""

    @classmethod
    def of(cls, winner: WinnerRecord) -> "Usage":
        mean, basis = winner.trial_seconds / winner.trials, winner.basis
        sweep = (basis and basis.mean_seconds) or mean
        best = (winner.work == "sweep" and basis and basis.best_seconds) or mean
        return cls(winner.data_bytes, winner.peak_memory, mean, winner.time, sweep, best)


def largest_first(usages: Mapping[str, Usage]) -> Callable[[Subset], int]:
    """Give the order of pulls: those that were large last time come first, since they are to start first."""
    return lambda subset: -usage.data_bytes if (usage := usages.get(subset.id)) else 0


@dataclass(frozen=True)
class Estimates:
    by_size: tuple[Usage, ...] = ()
    earlier: Timings = field(default_factory=Timings)
    tonight: Timings = field(default_factory=Timings)

    @classmethod
    def of(cls, usages: Iterable[Usage], timings: Timings | None = None) -> "Estimates":
        return cls(tuple(sorted(usages)), timings or Timings())

    @cached_property
    def timings(self) -> Timings:
        return self.earlier.updated_by(self.tonight)

    def measured(self, steps: Iterable[tuple[Step, int, float]]) -> "Estimates":
        return replace(self, tonight=self.tonight.plus(steps))

    def plus(self, winner: WinnerRecord) -> "Estimates":
        at = bisect.bisect(self.by_size, usage := Usage.of(winner))
        return replace(self, by_size=(*self.by_size[:at], usage, *self.by_size[at:]))

    def peak_memory(self, data_bytes: int) -> int | None:
        """The most that a trial used on data of about this size, scaled up where this data is larger."""
        estimates = []
        for usage in self._nearest(data_bytes):
            extra = max(0, data_bytes - usage.data_bytes)
            # On small data the peak is the libraries, and says nothing of how memory grows with the rows.
            per_byte = max(0, usage.peak_memory - _MOSTLY_LIBRARIES) / max(usage.data_bytes, 1)
            estimates.append(usage.peak_memory + int(extra * min(max(per_byte, 1), 8)))
        return max(estimates, default=None)

    def seconds(self, step: Step, data_bytes: int | None, own: Usage | None = None) -> float | None:
        """Say how long a step holds its lane, or None if nothing tells. For "sweep" that is one round of trials."""
        measured = self.timings.of(step, data_bytes)
        if step in ("sweep", "refit", "final fit"):
            usages = (own,) if own else self._spread if data_bytes is None else self._nearest(data_bytes)
            trials = [usage.sweep_trial if step == "sweep" else usage.best_trial for usage in usages]
            return (
                max(0, sum(trials) / len(trials) + (_AROUND_A_TRIAL if measured is None else measured))
                if trials
                else None
            )
        if step == "evaluate" and measured is None:
            # A first night has no serving model to compare with. Scoring two models is much like two forecasts.
            like = self.timings.of("forecast", data_bytes) or self.timings.of("staging", data_bytes)
            return like and 2 * like
        return measured

    @cached_property
    def _spread(self) -> tuple[Usage, ...]:
        """Winners of all sizes, which stand for a subset that has never been pulled."""
        return self.by_size[:: len(self.by_size) // _SPREAD + 1]

    def _nearest(self, data_bytes: int) -> tuple[Usage, ...]:
        position = bisect.bisect_left(self.by_size, (data_bytes,))
        start = max(0, min(position - 1, len(self.by_size) - _NEIGHBOURS))
        return self.by_size[start : start + _NEIGHBOURS]

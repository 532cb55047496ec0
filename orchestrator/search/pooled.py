"""One model over the trials of many sweeps, which estimates how a point would rank in each of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sweepfleet.orchestrator.search.gaussian import squared_distances
from sweepfleet.orchestrator.search.points import Array, PastSweep, Point
from sweepfleet.orchestrator.search.scores import loss, normal_ranks
from sweepfleet.orchestrator.search.space import Space

# Ranks have a variance of about 1. A quarter is taken to be common to the fleet, and the rest each subset's own.
_COMMON = 0.25
_NOISE = 0.1
# A rank is a broad trend plus a quirk of that very point. Their reach is in units of the spread of the space.
_TREND_REACH = 1
_QUIRK_REACH = 0.1
_QUIRK = 0.4


@dataclass(frozen=True)
class RankedSweep:
    """An earlier sweep. Its `features` and `ranks` go from the best trial to the worst; the rest is in trial order."""

    winner: Point
    features: Array
    ranks: Array
    losses: Sequence[float]
    origins: Sequence[str]


def ranked(space: Space, history: PastSweep, mode: str, most: int) -> RankedSweep | None:
    """Rank the trials that lie in today's space, and keep an even spread of at `most` so many."""
    trials = [each for each in history if each.point in space]
    losses = [loss(each, mode) for each in trials]
    if math.isinf(min(losses, default=math.inf)):
        return None
    order = np.argsort(losses, kind="stable")
    kept = order[np.linspace(0, len(trials) - 1, min(most, len(trials))).round().astype(int)]
    features = space.features([trials[at].point for at in kept])
    origins = [each.origin for each in trials]
    return RankedSweep(trials[order[0]].point, features, normal_ranks(losses)[kept], losses, origins)


class PooledModel:
    """A Gaussian process over ranks. `random_points` are features from all over the space, and set its scale."""

    def __init__(self, sweeps: Sequence[RankedSweep], random_points: Array, reach: float = _TREND_REACH) -> None:
        self._reach = reach
        self._spread = math.sqrt(random_points.var(axis=0).sum()) or 1.0
        self.tried = np.vstack([sweep.features for sweep in sweeps])
        owner = np.repeat(np.arange(len(sweeps)), [len(sweep.ranks) for sweep in sweeps])
        same = owner[:, None] == owner
        # Each sweep has a level of its own, since a warm one ranks among better points than a cold one.
        covariance = self._kernel(self.tried) * np.where(same, 1, _COMMON) + same + _NOISE * np.eye(len(owner))
        weights = np.linalg.solve(covariance, np.concatenate([sweep.ranks for sweep in sweeps]))
        self._weights = np.where(np.arange(len(sweeps))[:, None] == owner, 1, _COMMON) * weights

    def ranks(self, targets: Array) -> Array:
        """Give a row for each sweep and a column for each target. A row is right up to a constant."""
        return np.asarray(self._weights @ self._kernel(targets))

    def _kernel(self, targets: Array) -> Array:
        squares = squared_distances(self.tried / self._spread, targets / self._spread)
        return np.exp(squares * (-0.5 / self._reach**2)) + _QUIRK * np.exp(squares * (-0.5 / _QUIRK_REACH**2))

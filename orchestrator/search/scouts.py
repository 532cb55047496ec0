"""Trials that look where no sweep of the fleet has looked.

A searcher that begins at good points stays near them, so a fleet that only hands on its winners never leaves the region
that its first sweeps found. A scout that wins is handed on like any other winner.
"""

import statistics
from collections.abc import Sequence

import numpy as np

from sweepfleet.orchestrator.search.gaussian import squared_distances
from sweepfleet.orchestrator.search.points import Point
from sweepfleet.orchestrator.search.pooled import PooledModel, RankedSweep
from sweepfleet.orchestrator.search.space import Space

# A searcher that is still gaining sets its last record about two trials before the end.
_RESERVE = 3
_LARGEST_SHARE = 0.4
_CANDIDATES = 256
# So long a stride often ends at a bound, where a range that was set too narrow has its best value.
_STRIDE = 0.5
# The share of the candidates that counts as too near to what has been tried.
_FAMILIAR = 0.75


def spare_trials(sweeps: Sequence[RankedSweep], trials: int) -> int:
    """Say how many trials the searcher can do without, going by those that earlier sweeps ran after their winner.

    On a smooth objective a searcher gains up to its last trial, and scouts would only take trials from it.
    """
    fruitless = statistics.mean(min(sweep.trials, trials) - sweep.trials_to_win for sweep in sweeps)
    return max(0, round(min(fruitless - _RESERVE, _LARGEST_SHARE * trials)))


def scouts(
    space: Space, model: PooledModel, winners: Sequence[Point], count: int, rng: np.random.Generator
) -> list[Point]:
    """Choose up to `count` points that the model ranks well, far from every earlier trial and from each other."""
    if not count or space.drawn:
        return []
    parents = rng.choice(space.positions(winners), _CANDIDATES)
    positions = np.clip(parents + rng.normal(0, _STRIDE, parents.shape), 0, 1)
    features = space.features_at(positions)
    distances = squared_distances(features, model.tried).min(axis=1)
    # In a small space all candidates may have been tried, and then their distances are rounding errors.
    far = max(np.quantile(distances, _FAMILIAR), 1e-9)
    chosen: list[int] = []
    for at in np.argsort(model.ranks(features).mean(axis=0)):
        if len(chosen) < count and distances[at] >= far:
            chosen.append(at)
            distances = np.minimum(distances, squared_distances(features, features[[at]])[:, 0])
    return [space.from_unit(positions[at]) for at in chosen]

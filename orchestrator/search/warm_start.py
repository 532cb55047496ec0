"""A sweep's first trials, chosen from what earlier sweeps found.

Earlier sweeps tried different points, so a Gaussian process over all their ranks estimates how each winner would have
done on each subset. The first starts are the winners that, taken together, would have served those subsets best. The
rest are the latest winners: each beat the starts of its own sweep, but the model has seen too little of it to pick it.
"""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from threadpoolctl import ThreadpoolController

from sweepfleet.orchestrator.search.engine import INITIAL_TRIALS
from sweepfleet.orchestrator.search.gaussian import similarity
from sweepfleet.orchestrator.search.points import Array, History, Point, Proposal, Search, fingerprint
from sweepfleet.orchestrator.search.scores import loss, normal_ranks
from sweepfleet.orchestrator.search.space import Space, generator

# On LCBench, the model's later picks do worse than the latest winners.
_PICKS = 2
# Ranks have a variance of about 1. Half is taken to be common to the fleet, and half each subset's own.
_COMMON = 0.5
_NOISE = 0.1
# A rank is a broad trend plus a quirk of that very point. Their reach is in units of the spread of the space.
_TREND_REACH = 3
_QUIRK_REACH = 0.1
_QUIRK = 0.3
# The model's cost grows with the cube of this.
_MOST_TRIALS = 768
_RANDOM_POINTS = 256
# The share of random points that siblings' winners must beat to be worth trying. On LCBench they beat about 70%.
_ALIKE = 0.5
_ENOUGH_TO_JUDGE = 8

_BLAS = ThreadpoolController().select(user_api="blas")
_limiting = threading.Lock()


@dataclass(frozen=True)
class _Sweep:
    winner: Point
    features: Array
    ranks: Array


def warm_starts(
    space: Space, *, search: Search, mode: str, trials: int, seed: int, own: History | None, siblings: Sequence[History]
) -> list[Proposal]:
    """Choose the subset's own last winner, then its siblings' winners. `siblings` are newest first."""
    if not isinstance(search, str) or search == "grid" or space.grid:
        return []
    quota = max(_MOST_TRIALS // (len(siblings) + 1), 2)
    mine = _read(space, own, mode, quota) if own else None
    others = [sweep for history in siblings if (sweep := _read(space, history, mode, quota))]
    sweeps = [mine, *others] if mine else others
    if not sweeps:
        return []

    random_points = space.features_at(generator(seed).random((_RANDOM_POINTS, len(space.axes))))
    winners = list({fingerprint(sweep.winner): sweep.winner for sweep in sweeps}.values())
    # BLAS's threads would spin on the cores that trials are using. Its limit is the whole process's, hence the lock.
    with _limiting, _BLAS.limit(limits=1):
        if not _alike(others, random_points):
            return [Proposal(mine.winner, "own winner")] if mine else []
        ranks = _predict(sweeps, space.features(winners), random_points)
    first = [0] if mine else []
    picks = _portfolio(ranks, first, min(len(first) + _PICKS, len(winners)))
    chosen = [*picks, *(at for at in range(len(winners)) if at not in picks)][: min(INITIAL_TRIALS, trials)]
    return [Proposal(winners[at], "own winner" if at in first else "siblings") for at in chosen]


def _read(space: Space, history: History, mode: str, quota: int) -> _Sweep | None:
    """Rank the trials that lie in today's space, and keep an even spread of them from best to worst."""
    trials = sorted((each for each in history.observations if each.point in space), key=lambda each: loss(each, mode))
    if not trials or math.isinf(loss(trials[0], mode)):
        return None
    ranks = normal_ranks([loss(each, mode) for each in trials])
    kept = np.linspace(0, len(trials) - 1, min(quota, len(trials))).round().astype(int)
    return _Sweep(trials[0].point, space.features([trials[at].point for at in kept]), ranks[kept])


def _alike(sweeps: Sequence[_Sweep], random_points: Array) -> bool:
    """Say whether, going by each subset's own trials alone, the other subsets' winners beat random points."""
    if len(sweeps) < _ENOUGH_TO_JUDGE or not random_points.size:
        return True
    targets = np.vstack([*(sweep.features[0] for sweep in sweeps), random_points])
    beaten = []
    for at, sweep in enumerate(sweeps):
        winners, randoms = np.split(_predict([sweep], targets, random_points)[0], [len(sweeps)])
        beaten.append(np.mean(np.sign(randoms - np.delete(winners, at)[:, None]) + 1) / 2)
    return bool(np.mean(beaten) > _ALIKE)


def _predict(sweeps: Sequence[_Sweep], targets: Array, random_points: Array) -> Array:
    """Estimate the rank of each target in each sweep, up to a constant per sweep."""
    spread = math.sqrt(random_points.var(axis=0).sum()) or 1.0

    def kernel(a: Array, b: Array) -> Array:
        return similarity(a, b, _TREND_REACH * spread) + _QUIRK * similarity(a, b, _QUIRK_REACH * spread)

    tried = np.vstack([sweep.features for sweep in sweeps])
    owner = np.repeat(np.arange(len(sweeps)), [len(sweep.ranks) for sweep in sweeps])
    same = owner[:, None] == owner
    # Each sweep has a level of its own, since a warm one ranks among better points than a cold one.
    covariance = kernel(tried, tried) * np.where(same, 1, _COMMON) + same + _NOISE * np.eye(len(tried))
    weights = np.linalg.solve(covariance, np.concatenate([sweep.ranks for sweep in sweeps]))
    shares = np.where(np.arange(len(sweeps))[:, None] == owner, 1, _COMMON)
    return np.asarray((shares * weights) @ kernel(tried, targets))


def _portfolio(ranks: Array, first: list[int], size: int) -> list[int]:
    """Add, one by one, the column that most lowers the rows' best rank."""
    chosen = list(first)
    while len(chosen) < size:
        best = ranks[:, chosen].min(axis=1, keepdims=True, initial=np.inf)
        # Once no column helps any row, the mean rank decides.
        cost = np.minimum(ranks, best).mean(axis=0) + 1e-3 * ranks.mean(axis=0)
        cost[chosen] = np.inf
        chosen.append(int(cost.argmin()))
    return chosen

"""A sweep's first trials, chosen from what earlier sweeps found.

Earlier sweeps tried different points, so a model over all their ranks estimates how each winner would have done on each
subset. The first starts are the winners that, taken together, would have served those subsets best. Next come the
latest winners: each beat the starts of its own sweep, but the model has seen too little of it to pick it. Scouts bring
new winners to the fleet. They begin by the middle of a sweep, or a fleet of short sweeps would only ever inherit.
"""

import math
import threading
from collections.abc import Sequence

import numpy as np
from threadpoolctl import ThreadpoolController

from sweepfleet.orchestrator.search.engine import INITIAL_TRIALS
from sweepfleet.orchestrator.search.points import Array, PastSweep, Proposal, Search, fingerprint
from sweepfleet.orchestrator.search.pooled import PooledModel, RankedSweep, ranked
from sweepfleet.orchestrator.search.scouts import SCOUT, scout_count, scouts
from sweepfleet.orchestrator.search.space import Space, generator

# On LCBench, the model's later picks do worse than the latest winners.
_PICKS = 3
# The model's cost grows with the cube of this.
_MOST_TRIALS = 768
_RANDOM_POINTS = 256
# The share of random points that siblings' winners must beat to be worth trying. On LCBench they beat about 70%, and on
# unrelated subsets up to 50%. Few siblings give a rough share, and get the benefit of the doubt.
_ALIKE = 0.57
_DOUBT = 0.18
_ENOUGH_TO_JUDGE = 6
# One sweep has too few trials to show more than a slope.
_SLOPE_REACH = 3

_BLAS = ThreadpoolController().select(user_api="blas")
_limiting = threading.Lock()


def warm_starts(
    space: Space,
    *,
    search: Search,
    mode: str,
    trials: int,
    patience: int | None,
    seed: int,
    own: PastSweep | None,
    siblings: Sequence[PastSweep],
) -> list[Proposal]:
    """Choose the subset's own last winner, then its siblings' winners, then scouts. `siblings` are newest first."""
    if not isinstance(search, str) or search == "grid" or space.grid:
        return []
    quota = max(_MOST_TRIALS // (len(siblings) + 1), 2)
    mine = ranked(space, own, mode, quota) if own else None
    others = [sweep for history in siblings if (sweep := ranked(space, history, mode, quota))]
    sweeps = [mine, *others] if mine else others
    if not sweeps:
        return []

    # If a deadline has cut every earlier sweep short, it will probably cut this one too.
    expected = min(trials, max(len(sweep.losses) for sweep in sweeps))
    rng = generator(seed)
    random_points = space.features_at(rng.random((_RANDOM_POINTS, len(space.axes))))
    winners = list({fingerprint(sweep.winner): sweep.winner for sweep in sweeps}.values())
    # BLAS's threads would spin on the cores that trials are using. Its limit is the whole process's, hence the lock.
    with _limiting, _BLAS.limit(limits=1):
        if not _alike(others, random_points):
            return [Proposal(mine.winner, "own winner")] if mine else []
        model = PooledModel(sweeps, random_points)
        ranks = model.ranks(space.features(winners))
        # Scouts seldom gain, so a run of them would use up the patience before the searcher had a turn.
        unseen = [] if patience else scouts(space, model, winners, scout_count(sweeps, expected), rng)
    first = [0] if mine else []
    picks = _portfolio(ranks, first, min(len(first) + _PICKS, len(winners)))
    chosen = [*picks, *(at for at in range(len(winners)) if at not in picks)][:INITIAL_TRIALS]
    starts = [Proposal(winners[at], "own winner" if at in first else "siblings") for at in chosen]
    half, scouting = math.ceil(expected / 2), [Proposal(point, SCOUT) for point in unseen]
    # Winners from the second half only fill the trials that the searcher would give to random points.
    return [*starts[:half], *scouting, *starts[half : max(INITIAL_TRIALS - len(scouting), 0)]][:trials]


def _alike(sweeps: Sequence[RankedSweep], random_points: Array) -> bool:
    """Say whether, going by each subset's own trials alone, the other subsets' winners beat random points."""
    # A sweep that ended among its starts has compared little but winners.
    sweeps = [sweep for sweep in sweeps if len(sweep.losses) > INITIAL_TRIALS]
    if len(sweeps) < _ENOUGH_TO_JUDGE or not random_points.size:
        return True
    targets = np.vstack([*(sweep.features[0] for sweep in sweeps), random_points])
    beaten = []
    for at, sweep in enumerate(sweeps):
        ranks = PooledModel([sweep], random_points, _SLOPE_REACH).ranks(targets)[0]
        winners, randoms = np.split(ranks, [len(sweeps)])
        beaten.append(np.mean(np.sign(randoms - np.delete(winners, at)[:, None]) + 1) / 2)
    return bool(np.mean(beaten) > _ALIKE - _DOUBT / math.sqrt(len(sweeps)))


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

"""Trials that look where no sweep of the fleet has looked.

A searcher that begins at good points stays near them, so a fleet that only hands on its winners never leaves the region
that its first sweeps found. A scout that wins is handed on like any other winner.
"""

from collections.abc import Sequence

import numpy as np

from sweepfleet.orchestrator.search.engine import INITIAL_TRIALS
from sweepfleet.orchestrator.search.gaussian import squared_distances
from sweepfleet.orchestrator.search.points import Point
from sweepfleet.orchestrator.search.pooled import PooledModel, RankedSweep
from sweepfleet.orchestrator.search.space import Space

SCOUT = "scout"

_SHARE = 0.4
# Each side is credited with one imagined sweep, in which the searcher set one record and scouts this many. A young
# fleet has the most to gain from scouts, since all its later sweeps inherit what they find.
_HEAD_START = 2
_CANDIDATES = 256
# So long a stride often ends at a bound, where a range that was set too narrow has its best value.
_STRIDE = 0.5
# The share of the candidates that counts as too near to what has been tried.
_FAMILIAR = 0.75


def scout_count(sweeps: Sequence[RankedSweep], trials: int) -> int:
    """Give scouts their share of the trials, as long as they set records at least as often as the searcher does.

    A record is a trial that beats all before it in its sweep. On a smooth objective the searcher sets far more, and
    scouts would only take trials from it. When it is stuck it sets few, and the scouts come back.
    """
    scouted, searched = [], []
    for sweep in sweeps:
        records = np.less(sweep.losses[1:], np.minimum.accumulate(sweep.losses)[:-1])
        for at, is_record in enumerate(records, 1):
            if sweep.origins[at] == SCOUT:
                scouted.append(is_record)
            elif at >= INITIAL_TRIALS:
                searched.append(is_record)
    scouts_rate = (sum(scouted) + _HEAD_START) / (len(scouted) + trials)
    searchers_rate = (sum(searched) + 1) / (len(searched) + trials) if searched else 0
    return round(_SHARE * trials) if scouts_rate >= searchers_rate else 0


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

"""Grid and random search."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping

from sweepfleet.orchestrator.search.engine import Engine, ExhaustedError, SearchProgress
from sweepfleet.orchestrator.search.parameters import Choice, Range
from sweepfleet.orchestrator.search.points import Point, Proposal, fingerprint

_DRAWS = 200


class GridEngine(Engine):
    """Every combination of a finite space, in order."""

    def propose(self, trial_id: str, progress: SearchProgress) -> Proposal:
        return Proposal(_first_untried(self.space.axes, progress), "grid")


class RandomEngine(Engine):
    """Random points, none twice. As in Tune, any grid_search is gone through again and again."""

    def propose(self, trial_id: str, progress: SearchProgress) -> Proposal:
        rng = self.rng(progress)
        grid = self.space.grid
        visits = Counter(fingerprint({name: point[name] for name in grid}) for point in progress if grid)
        for cell in sorted(_combinations(grid), key=lambda cell: visits[fingerprint(cell)]):
            for _ in range(_DRAWS):
                if (point := self.space.draw(rng, cell)) not in progress:
                    return Proposal(point, "random")
        if math.isinf(self.space.size):
            raise ExhaustedError
        return Proposal(_first_untried(self.space.axes, progress), "random")


def _first_untried(axes: Mapping[str, Range | Choice], progress: SearchProgress) -> Point:
    for point in _combinations(axes):
        if point not in progress:
            return point
    raise ExhaustedError


def _combinations(axes: Mapping[str, Range | Choice]) -> Iterator[Point]:
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))

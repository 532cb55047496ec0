"""Bayesian optimisation with Ax.

Ray's AxSearch does not work with current Ax, and Ax's Client takes several times as long per suggestion: it optimises
by gradient, once per combination of discrete values. Here Ax's model rates batches of real, untried points.
"""

import gc
import importlib
import logging
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from sweepfleet.orchestrator.search.engine import Progress
from sweepfleet.orchestrator.search.points import Point, Proposal
from sweepfleet.orchestrator.search.sampling import RandomEngine
from sweepfleet.orchestrator.search.scores import loss, normal_ranks
from sweepfleet.orchestrator.search.space import Array, generator

_CANDIDATES = 192
_PARENTS = 4
_STRIDES = (0.3, 0.12, 0.03)


class AxEngine(RandomEngine):
    """The centre of the space and Sobol points, as Ax begins by default, and then its Gaussian process."""

    @staticmethod
    def preload() -> None:
        # This logger announces Ax's SQL storage, which is not used, at import.
        logging.getLogger("ax.storage.sqa_store.with_db_settings_base").disabled = True
        # The import makes many objects and little garbage, so collections during it are wasted.
        collecting = gc.isenabled()
        gc.disable()
        try:
            importlib.import_module("sweepfleet.orchestrator.search.ax_model")
        finally:
            if collecting:
                gc.enable()

    def propose(self, trial_id: str, progress: Progress) -> Proposal:
        if self.can_model(progress) and (best := self._optimise(progress)) is not None:
            return Proposal(best, "ax")
        for point in self._spread(len(progress)):
            if point not in progress:
                return Proposal(point, "sobol")
        return super().propose(trial_id, progress)

    def _spread(self, at_least: int) -> Iterator[Point]:
        dimensions = len(self.space.axes)
        yield self.space.from_unit(np.full(dimensions, 0.5))
        from scipy.stats import qmc

        sobol = qmc.Sobol(dimensions, seed=generator(self.seed))
        yield from map(self.space.from_unit, sobol.random_base2(at_least.bit_length()))

    def _optimise(self, progress: Progress) -> Point | None:
        # Importing Ax takes seconds, which a sweep's first trials need not wait for.
        self.preload()
        from sweepfleet.orchestrator.search import ax_model

        rng = self.rng(progress)
        features = self.space.features
        gains = -normal_ranks([loss(each, self.mode) for each in progress.finished])
        try:
            with ax_model.isolated(int(rng.integers(2**32))):
                tried = features([each.point for each in progress.finished])
                rate = ax_model.fit(tried, gains, pending=features(progress.running))
                return self._maximise(lambda points: rate(features(points)), progress, rng)
        except ax_model.NUMERICAL_ERRORS:
            return None

    def _maximise(
        self, rate: Callable[[Sequence[Point]], Array], progress: Progress, rng: np.random.Generator
    ) -> Point | None:
        """Rate points from all over the space and near the best trials, then close in on the highest rated."""
        axes = self.space.axes

        def near(parents: Sequence[Point], stride: float) -> Array:
            centres = np.array([[axis.to_unit(point[name]) for name, axis in axes.items()] for point in parents])
            steps = rng.normal(0, stride, (_CANDIDATES, len(axes)))
            # Among many dimensions, a step in all of them at once is almost never a gain.
            steps *= rng.random(steps.shape) < 8 / len(axes)
            return np.asarray(np.clip(rng.choice(centres, _CANDIDATES) + steps, 0, 1))

        def untried(positions: Array) -> list[Point]:
            return [point for point in map(self.space.from_unit, positions) if point not in progress]

        winners = [each.point for each in sorted(progress.finished, key=lambda each: loss(each, self.mode))[:_PARENTS]]
        points = untried(np.vstack([rng.random((_CANDIDATES, len(axes))), near(winners, 0.2)]))
        if not points:
            return None
        for stride in _STRIDES:
            leaders = [points[at] for at in np.argsort(-rate(points))[:_PARENTS]]
            points = leaders + untried(near(leaders, stride))
        return points[int(np.argmax(rate(points)))]

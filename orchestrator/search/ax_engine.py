"""Bayesian optimisation by Ax's default method, in NumPy and SciPy.

Ray's AxSearch does not work with current Ax, and a host would wait half a second for each suggestion of Ax's Client.
Here the fit of the model's settings, whose cost grows with the cube of the trials, leaves out the latest trial, so it
can be done while that trial runs. The next point is then chosen from every score.
"""

import functools
import importlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from sweepfleet.base.importing import lasting_imports
from sweepfleet.orchestrator.search.engine import INITIAL_TRIALS, SearchProgress
from sweepfleet.orchestrator.search.gaussian import Posterior, Prior
from sweepfleet.orchestrator.search.points import Array, Observation, Point, Proposal
from sweepfleet.orchestrator.search.sampling import RandomEngine
from sweepfleet.orchestrator.search.scores import loss, tempered
from sweepfleet.orchestrator.search.space import Space, generator

_CANDIDATES = 192
_PARENTS = 4
_STRIDES = (0.3, 0.12, 0.03)
_FEWEST_TO_FIT = 2

_fitting = ThreadPoolExecutor(1, "sweepfleet-ax")


class AxEngine(RandomEngine):
    """The centre of the space and Sobol points, as Ax begins by default, and then expected improvement."""

    def __init__(self, space: Space, mode: str, seed: int) -> None:
        super().__init__(space, mode, seed)
        self._priors: dict[int, Future[Prior]] = {}
        self._positions = space.positions([])

    @staticmethod
    @functools.cache
    def preload() -> None:
        with lasting_imports():
            # A sweep needs Sobol points before it needs a model.
            importlib.import_module("scipy.stats")
            importlib.import_module("sweepfleet.orchestrator.search.ax_model")

    def propose(self, trial_id: str, progress: SearchProgress) -> Proposal:
        if self.can_model(progress) and (best := self._optimise(progress)) is not None:
            return Proposal(best, "ax")
        for point in self._spread(len(progress)):
            if point not in progress:
                return Proposal(point, "sobol")
        return super().propose(trial_id, progress)

    def think_ahead(self, progress: SearchProgress) -> None:
        if len(progress) >= INITIAL_TRIALS and len(progress.finished) >= _FEWEST_TO_FIT:
            self._prior(progress.finished)

    def _spread(self, at_least: int) -> Iterator[Point]:
        dimensions = len(self.space.axes)
        yield self.space.from_unit(np.full(dimensions, 0.5))
        from scipy.stats import qmc

        sobol = qmc.Sobol(dimensions, seed=generator(self.seed))
        yield from map(self.space.from_unit, sobol.random_base2(at_least.bit_length()))

    def _optimise(self, progress: SearchProgress) -> Point | None:
        finished = progress.finished
        prior = self._prior(finished[: max(len(finished) - 1, _FEWEST_TO_FIT)]).result()
        positions, losses = self._table(finished)
        model = Posterior(prior, self.space.features_at(positions), tempered(losses))
        if progress.running:
            model = model.awaiting(self.space.features(progress.running))
        winners = positions[np.argsort(losses, kind="stable")[:_PARENTS]]
        points = map(self.space.from_unit, self._candidates(model, winners, self.rng(progress)))
        return next((point for point in points if point not in progress), None)

    def _prior(self, finished: Sequence[Observation]) -> Future[Prior]:
        """A sweep's finished trials are only added to, so their number stands for them."""
        if len(finished) not in self._priors:
            self._priors[len(finished)] = _fitting.submit(self._fit, *self._table(finished))
        return self._priors[len(finished)]

    def _fit(self, positions: Array, losses: Sequence[float]) -> Prior:
        # Importing SciPy takes most of a second, which a sweep's first trials need not wait for.
        self.preload()
        from sweepfleet.orchestrator.search import ax_model

        return ax_model.fit(self.space.features_at(positions), tempered(losses))

    def _table(self, finished: Sequence[Observation]) -> tuple[Array, list[float]]:
        """Give the trials' positions and losses. Each trial is placed only once."""
        if unplaced := finished[len(self._positions) :]:
            self._positions = np.vstack([self._positions, self.space.positions([each.point for each in unplaced])])
        return self._positions[: len(finished)], [loss(each, self.mode) for each in finished]

    def _candidates(self, model: Posterior, winners: Array, rng: np.random.Generator) -> Array:
        """Rate positions from all over the space and near the best trials, close in, and give them best first."""
        dimensions = len(self.space.axes)

        def near(parents: Array, stride: float) -> Array:
            steps = rng.normal(0, stride, (_CANDIDATES, dimensions))
            # Among many dimensions, a step in all of them at once is almost never a gain.
            steps *= rng.random(steps.shape) < 8 / dimensions
            return np.asarray(np.clip(rng.choice(parents, _CANDIDATES) + steps, 0, 1))

        def rate(positions: Array) -> Array:
            return model.expected_improvement(self.space.features_at(positions))

        anywhere = rng.random((_CANDIDATES, dimensions))
        positions = np.vstack([anywhere, near(winners, 0.2)])
        ratings = rate(positions)
        for stride in _STRIDES:
            closer = near(positions[np.argsort(-ratings)[:_PARENTS]], stride)
            positions, ratings = np.vstack([positions, closer]), np.concatenate([ratings, rate(closer)])
        return positions[np.argsort(-ratings)]

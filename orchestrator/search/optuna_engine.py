"""Optuna's tree-structured Parzen estimator."""

from collections.abc import Iterator

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import TrialState, create_trial

from sweepfleet.orchestrator.search.engine import SearchProgress
from sweepfleet.orchestrator.search.parameters import Choice, Range
from sweepfleet.orchestrator.search.points import Point, Proposal
from sweepfleet.orchestrator.search.sampling import RandomEngine
from sweepfleet.orchestrator.search.scores import loss, normal_ranks

_ASKS = 5


class OptunaEngine(RandomEngine):
    def propose(self, trial_id: str, progress: SearchProgress) -> Proposal:
        if not self.can_model(progress):
            return super().propose(trial_id, progress)
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            point = next((point for point in self._ask(progress) if point not in progress), None)
        finally:
            optuna.logging.set_verbosity(verbosity)
        return super().propose(trial_id, progress) if point is None else Proposal(point, "optuna")

    def _ask(self, progress: SearchProgress) -> Iterator[Point]:
        axes = self.space.axes
        distributions = {name: _distribution(axis) for name, axis in axes.items()}

        def params(point: Point) -> dict[str, float]:
            return {name: axis.to_unit(point[name]) for name, axis in axes.items()}

        seed = int(self.rng(progress).integers(2**32))
        sampler = optuna.samplers.TPESampler(n_startup_trials=0, multivariate=True, constant_liar=True, seed=seed)
        study = optuna.create_study(sampler=sampler)
        ranks = normal_ranks([loss(each, self.mode) for each in progress.finished])
        for each, rank in zip(progress.finished, ranks, strict=True):
            study.add_trial(create_trial(params=params(each.point), distributions=distributions, value=rank))
        for point in progress.running:
            study.add_trial(create_trial(params=params(point), distributions=distributions, state=TrialState.RUNNING))
        for _ in range(_ASKS):
            positions = study.ask(distributions).params
            yield self.space.from_unit([positions[name] for name in axes])


def _distribution(axis: Range | Choice) -> BaseDistribution:
    """Optuna works in the unit cube, since its own ranges cannot be both logarithmic and stepped."""
    if isinstance(axis, Choice) and not axis.ordered:
        return CategoricalDistribution([axis.to_unit(each) for each in axis])
    return FloatDistribution(0, 1)

import math
import threading
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ray import tune

from sweepfleet.orchestrator.search import Space, ax_model
from sweepfleet.orchestrator.search.gaussian import Posterior, Prior
from sweepfleet.orchestrator.search.scores import tempered
from tests.search.sweeps import run, searcher

PLANE = Space({"x": tune.uniform(0, 1), "y": tune.uniform(0, 1)})


def bowl(config):
    return math.dist(config.values(), (0.3, 0.6))


def wavy(trials, columns):
    tried = np.random.default_rng(trials).random((trials, columns))
    return tried, tempered(np.sin(5 * tried[:, 0]) + tried[:, -1] + 0.1 * np.cos(999 * tried[:, 0]))


def fitted_by_ax(tried, losses):
    """Leave the model and its priors to Ax, and set only where the fit stops."""
    # Importing these takes seconds, which every process that collects the tests would pay.
    from ax.core.search_space import SearchSpaceDigest
    from ax.generators.torch.botorch_modular.generator import BoTorchGenerator
    from botorch.optim.fit import fit_gpytorch_mll_scipy
    from botorch.utils.datasets import SupervisedDataset

    names = [f"x{column}" for column in range(tried.shape[1])]
    trials = SupervisedDataset(
        torch.tensor(tried), torch.tensor(losses)[:, None], feature_names=names, outcome_names=["loss"]
    )
    generator = BoTorchGenerator()
    quickly = partial(fit_gpytorch_mll_scipy, options={"ftol": ax_model._FIT_TOLERANCE})
    with mock.patch("ax.generators.torch.botorch_modular.utils.fit_gpytorch_mll", quickly):
        generator.fit([trials], SearchSpaceDigest(feature_names=names, bounds=[(0.0, 1.0)] * len(names)))
    model = generator.surrogate.model
    lengthscales = model.covar_module.lengthscale.detach().numpy().ravel()
    return model, Prior(lengthscales, model.likelihood.noise.item(), model.mean_module.constant.item())


@pytest.mark.parametrize(("trials", "columns"), [(2, 1), (5, 4), (12, 3), (19, 7), (15, 30), (80, 2)])
def test_fit_finds_the_settings_that_ax_finds(trials, columns):
    table = wavy(trials, columns)
    (_, theirs), ours = fitted_by_ax(*table), ax_model.fit(*table)
    assert ours.lengthscales == pytest.approx(theirs.lengthscales, rel=0.01)
    assert ours.noise == pytest.approx(theirs.noise, rel=0.01)
    assert ours.mean == pytest.approx(theirs.mean, abs=0.01)


def test_posterior_and_expected_improvement_are_those_of_the_model_that_ax_fitted():
    from botorch.acquisition import LogExpectedImprovement

    tried, losses = wavy(12, 3)
    others = np.random.default_rng(0).random((28, 3))
    theirs, prior = fitted_by_ax(tried, losses)
    ours = Posterior(prior, tried, losses)
    with torch.no_grad():
        expected = theirs.posterior(torch.tensor(others))
        best = theirs.posterior(torch.tensor(tried)).mean.min()
        improvement = LogExpectedImprovement(theirs, best, maximize=False)(torch.tensor(others)[:, None]).exp()
    mean, variance = ours.predict(others)
    assert mean == pytest.approx(expected.mean.numpy().ravel())
    assert variance == pytest.approx(expected.variance.numpy().ravel())
    assert ours.expected_improvement(others) == pytest.approx(improvement.numpy(), rel=1e-4, abs=1e-9)


@given(
    st.lists(
        st.tuples(st.sampled_from([0, 1e-12, 0.5, 1]), st.floats(0, 1), st.sampled_from([0, 1, 1e30, math.inf])),
        min_size=2,
        max_size=40,
    )
)
def test_model_predicts_finite_losses_from_trials_that_coincide_or_disagree(trials):
    tried, losses = np.array(trials)[:, :2], tempered([loss for *_, loss in trials])
    model = Posterior(ax_model.fit(tried, losses), tried, losses)
    assert np.isfinite(model.expected_improvement(np.vstack([tried, [0.2, 0.7]]))).all()


def test_thinking_ahead_changes_no_proposal():
    sweep = searcher(PLANE, "ax", trials=9)
    thoughtful = run(sweep, lambda config: sweep.think_ahead() or bowl(config))
    assert thoughtful == run(searcher(PLANE, "ax", trials=9), bowl)


def test_model_is_fitted_while_the_trial_before_it_runs():
    fit, fitted = ax_model.fit, threading.Semaphore(0)
    sweep = searcher(PLANE, "ax", trials=8)
    fitted_during = []

    def announced(*table):
        fitted.release()
        return fit(*table)

    def trial(config):
        sweep.think_ahead()
        sweep.think_ahead()
        fitted_during.append(fitted.acquire(timeout=30 if len(fitted_during) in (4, 5, 6) else 0.05))
        return bowl(config)

    with mock.patch.object(ax_model, "fit", side_effect=announced) as fits:
        run(sweep, trial)
    assert fitted_during == [False] * 4 + [True] * 3 + [False]
    assert fits.call_count == 3


def test_latest_score_steers_the_next_proposal():
    before = run(searcher(PLANE, trials=7), bowl)

    def step_after(score):
        sweep = searcher(PLANE, "ax", finished=before)
        latest = sweep.suggest("latest")
        sweep.think_ahead()
        sweep.on_trial_complete("latest", {"loss": score})
        return math.dist(latest.values(), sweep.suggest("next").values())

    assert step_after(-1.0) < step_after(5.0)


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False) | st.just(math.inf), min_size=2, max_size=12))
def test_tempered_losses_are_finite_and_keep_their_order(losses):
    result = tempered(sorted(losses))
    assert np.isfinite(result).all()
    assert (np.diff(result) >= 0).all()
    if math.isinf(max(losses)) and math.isfinite(min(losses)):
        assert result[-1] > result[sum(map(math.isfinite, losses)) - 1]


def test_diverged_trial_leaves_the_gaps_between_the_good_ones_in_sight():
    good = tempered([1.0, 1.01, 1.5, 2.0, 2.5, 1e30])[:4]
    assert good[2] - good[0] == pytest.approx(50 * (good[1] - good[0]))
    assert good[3] - good[0] > 0.5


@pytest.mark.parametrize(
    "domain",
    [
        tune.uniform(2, 2),
        tune.loguniform(1e-4, 1),
        tune.quniform(0, 0.5, 0.1),
        tune.qloguniform(1e-3, 0.1, 1e-3),
        tune.randint(3, 4),
        tune.lograndint(1, 300),
        tune.choice([8, 2, 4]),
        tune.choice(["a", "b", "c"]),
    ],
)
def test_model_rates_a_position_as_the_point_that_would_be_tried(domain):
    space = Space({"x": domain})
    positions = np.vstack([[0.0], [1.0], np.random.default_rng(0).random((200, 1))])
    values = [space.from_unit(each) for each in positions]
    features = space.features_at(positions)
    assert features == pytest.approx(space.features(values))
    assert len(np.unique(features.round(9), axis=0)) == len({each["x"] for each in values})

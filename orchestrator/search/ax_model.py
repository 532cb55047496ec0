"""Ax's default model and acquisition function, which rate points by their expected improvement."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from ax.core.search_space import SearchSpaceDigest
from ax.generators.torch.botorch_modular.generator import BoTorchGenerator
from ax.generators.torch.botorch_modular.surrogate import ModelConfig, SurrogateSpec
from ax.generators.torch.botorch_modular.utils import fit_botorch_model
from ax.generators.torch_base import TorchOptConfig
from ax.utils.common.random import with_rng_seed
from botorch.exceptions import ModelFittingError
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.sampling import SobolQMCNormalSampler
from botorch.utils.datasets import SupervisedDataset
from linear_operator.utils.errors import NanError, NotPSDError  # type: ignore[import-untyped]

from sweepfleet.orchestrator.search.space import Array

NUMERICAL_ERRORS = (ModelFittingError, NanError, NotPSDError)

# SciPy's default takes five times as long, for a model that predicts no better.
_FIT_TOLERANCE = 1e-4
_POSTERIOR_SAMPLES = 128
# With few trials, finding the hopeless ones costs more than carrying them along.
_PRUNE_ABOVE = 40


def fit(features: Array, gains: Array, pending: Array) -> Callable[[Array], Array]:
    """Fit the model to finished trials, and give a function that rates rows of features. Higher is better."""
    names = [f"x{column}" for column in range(features.shape[1])]
    digest = SearchSpaceDigest(feature_names=names, bounds=[(0.0, 1.0)] * len(names))
    trials = SupervisedDataset(
        torch.tensor(features), torch.tensor(gains)[:, None], feature_names=names, outcome_names=["gain"]
    )
    model = BoTorchGenerator(surrogate_spec=SurrogateSpec([ModelConfig(botorch_model_class=_QuickGP)]))
    model.fit([trials], digest)
    goal = TorchOptConfig(
        objective_weights=torch.ones(1, 1, dtype=torch.float64),
        pending_observations=[torch.tensor(pending)] if len(pending) else None,
    )

    def rate(candidates: Array) -> Array:
        options = {
            "sampler": SobolQMCNormalSampler(torch.Size([_POSTERIOR_SAMPLES])),
            "prune_baseline": len(features) > _PRUNE_ABOVE,
        }
        with torch.no_grad():
            batches = torch.tensor(candidates)[:, None]
            return np.asarray(model.evaluate_acquisition_function(batches, digest, goal, botorch_acqf_options=options))

    return rate


@contextmanager
def isolated(seed: int) -> Iterator[None]:
    """Seed the model, and leave the process's generators and its output as they were."""
    # Warnings are recorded as well as ignored, because BoTorch switches some of them back on.
    with with_rng_seed(seed), warnings.catch_warnings(record=True, action="ignore"):
        yield


class _QuickGP(SingleTaskGP):  # type: ignore[misc]
    """Ax's default model, as a class of its own because Ax picks the fitting routine by class."""


def _fit_quickly(model: _QuickGP, mll_class: Any, mll_options: Any = None) -> None:
    fit_gpytorch_mll(mll_class(model.likelihood, model), optimizer_kwargs={"options": {"ftol": _FIT_TOLERANCE}})


fit_botorch_model.register(_QuickGP)(_fit_quickly)

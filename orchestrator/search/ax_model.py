"""Has Ax fit its default Gaussian process to a sweep's trials."""

import warnings
from typing import Any

import torch
from ax.core.search_space import SearchSpaceDigest
from ax.generators.torch.botorch_modular.generator import BoTorchGenerator
from ax.generators.torch.botorch_modular.surrogate import ModelConfig, SurrogateSpec
from ax.generators.torch.botorch_modular.utils import fit_botorch_model
from botorch.models import SingleTaskGP
from botorch.optim.fit import fit_gpytorch_mll_scipy
from botorch.utils.datasets import SupervisedDataset
from linear_operator.utils.errors import NanError, NotPSDError  # type: ignore[import-untyped]

from sweepfleet.orchestrator.search.gaussian import Prior
from sweepfleet.orchestrator.search.points import Array

# SciPy's default takes five times as long, for a model that predicts no better.
_FIT_TOLERANCE = 1e-4


def fit(features: Array, losses: Array) -> Prior | None:
    """Find the settings that explain standardised losses best, or None if the arithmetic breaks down."""
    try:
        with warnings.catch_warnings(action="ignore"):
            model = fitted_model(features, losses)
    except (NanError, NotPSDError):
        return None
    lengthscales = model.covar_module.lengthscale.detach().numpy().ravel()
    return Prior(lengthscales, model.likelihood.noise.item(), model.mean_module.constant.item())


def fitted_model(features: Array, losses: Array) -> SingleTaskGP:
    names = [f"x{column}" for column in range(features.shape[1])]
    trials = SupervisedDataset(
        torch.tensor(features), torch.tensor(losses)[:, None], feature_names=names, outcome_names=["loss"]
    )
    config = ModelConfig(botorch_model_class=_QuickGP, input_transform_classes=None)
    generator = BoTorchGenerator(surrogate_spec=SurrogateSpec([config]))
    generator.fit([trials], SearchSpaceDigest(feature_names=names, bounds=[(0.0, 1.0)] * len(names)))
    return generator.surrogate.model


class _QuickGP(SingleTaskGP):  # type: ignore[misc]
    """Ax's default model, as a class of its own because Ax picks the fitting routine by class."""


@fit_botorch_model.register(_QuickGP)  # type: ignore[untyped-decorator]
def _fit_quickly(model: _QuickGP, mll_class: Any, mll_options: Any = None) -> None:
    """Fit once. Ax's own routine starts again from random settings, drawn from the whole process's generator."""
    fit_gpytorch_mll_scipy(mll_class(model.likelihood, model).train(), options={"ftol": _FIT_TOLERANCE})

"""Fits Ax's default Gaussian process to a sweep's trials, without Ax.

The model, its priors and its bounds are Ax's, and tests/search/test_model.py holds the result against Ax's own fit.
Ax and torch would cost each lane seconds of imports, and each fit longer than many trials take.
"""

import math

import numpy as np
from scipy.linalg import lapack
from scipy.optimize import minimize

from sweepfleet.orchestrator.search.gaussian import Prior, similarity
from sweepfleet.orchestrator.search.points import Array

# Each setting has a log-normal prior. These are the mean and the variance of its logarithm, and its least value.
_NOISE = (-4.0, 1.0, 1e-4)
_LENGTHSCALE = (math.sqrt(2), 3.0, 0.025)
# This only keeps the optimiser's trial steps from overflowing.
_LARGEST = 1e4
# SciPy's default takes longer, for a model that predicts no better.
_FIT_TOLERANCE = 1e-3


def fit(features: Array, losses: Array) -> Prior:
    """Find the most probable settings, given standardised losses."""
    columns = features.shape[1]
    centres, variances, least = np.array([_NOISE, *[_LENGTHSCALE] * columns]).T
    # Points lie further apart among more dimensions.
    centres[1:] += math.log(columns) / 2
    modes = centres - variances

    def cost(logs: Array) -> tuple[float, Array]:
        misfit, slopes, _ = _misfit(logs, features, losses)
        pull = (logs - modes) / variances
        return misfit + pull @ (logs - modes) / 2, slopes + pull

    bounds = [(math.log(each), math.log(_LARGEST)) for each in least]
    logs = minimize(cost, modes, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": _FIT_TOLERANCE}).x
    return Prior(np.exp(logs[1:]), math.exp(logs[0]), _misfit(logs, features, losses)[2])


def _misfit(logs: Array, features: Array, losses: Array) -> tuple[float, Array, float]:
    """Give the negative log likelihood, its gradient, and the mean that makes it least.

    `logs` are the logarithms of the noise and of each length scale.
    """
    noise, scaled = math.exp(logs[0]), features / np.exp(logs[1:])
    kernel, identity = similarity(scaled, scaled, 1.0), np.eye(len(losses))
    # The least noise keeps the matrix positive definite. SciPy's wrappers would take longer than the arithmetic.
    factor, inverse, _ = lapack.dposv(kernel + noise * identity, identity)
    shares = inverse.sum(axis=0)
    mean = shares @ losses / shares.sum()
    weights = inverse @ (losses - mean)
    misfit = weights @ (losses - mean) / 2 + np.log(factor.diagonal()).sum()

    sensitivity = inverse - weights[:, None] * weights
    pairs = sensitivity * kernel
    by_lengthscale = pairs.sum(axis=0) @ scaled**2 - (scaled * (pairs @ scaled)).sum(axis=0)
    return float(misfit), np.concatenate([[noise * sensitivity.trace() / 2], by_lengthscale]), float(mean)

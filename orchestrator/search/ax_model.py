"""Fits Ax's default Gaussian process to a sweep's trials, without Ax.

The model, its priors and its bounds are Ax's, and tests/search/test_model.py holds the result against Ax's own fit.
Ax and torch would cost each lane seconds of imports, and each fit longer than many trials take.
"""

import math

import numpy as np
from scipy.linalg import lapack
from scipy.optimize import Bounds, minimize

from sweepfleet.orchestrator.search.gaussian import Prior, similarity
from sweepfleet.orchestrator.search.points import Array

# Each setting has a log-normal prior. These are the mean and the variance of its logarithm, and its least value.
_NOISE = (-4.0, 1.0, 1e-4)
_LENGTHSCALE = (math.sqrt(2), 3.0, 0.025)
# SciPy's default takes longer, and fits a sweep's few trials so closely that the search does worse.
_FIT_TOLERANCE = 1e-4


def fit(features: Array, losses: Array) -> Prior:
    """Climb from the priors' modes towards the most probable settings, given standardised losses."""
    trials, columns = features.shape
    centres, variances, least = np.array([_NOISE, *[_LENGTHSCALE] * columns]).T
    # Points lie further apart among more dimensions.
    centres[1:] += math.log(columns) / 2
    modes = centres - variances
    constant = (trials * math.log(math.tau) + (np.log(math.tau * variances) + centres + modes).sum()) / 2

    def cost(settings: Array) -> tuple[float, Array]:
        """Give Ax's objective, the negative log posterior for each trial, and its gradient."""
        scales, mean = settings[:-1], settings[-1]
        misfit, by_logs, by_mean = _misfit(features / scales[1:], losses - mean, scales[0])
        gaps = np.log(scales) - modes
        pull = gaps / variances
        return (misfit + pull @ gaps / 2 + constant) / trials, np.append((by_logs + pull) / scales, by_mean) / trials

    start, bounds = np.append(np.exp(modes), 0), Bounds(np.append(least, -np.inf), np.inf)
    found = minimize(cost, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": _FIT_TOLERANCE}).x
    return Prior(found[1:-1], float(found[0]), float(found[-1]))


def _misfit(scaled: Array, residuals: Array, noise: float) -> tuple[float, Array, float]:
    """Give the negative log likelihood, and its slopes by the log of the noise and length scales, and by the mean."""
    kernel, identity = similarity(scaled, scaled, 1.0), np.eye(len(residuals))
    # The least noise keeps the matrix positive definite. SciPy's wrappers would take longer than the arithmetic.
    factor, inverse, _ = lapack.dposv(kernel + noise * identity, identity)
    weights = inverse @ residuals
    misfit = weights @ residuals / 2 + np.log(factor.diagonal()).sum()

    sensitivity = inverse - weights[:, None] * weights
    pairs = sensitivity * kernel
    by_lengthscales = pairs.sum(axis=0) @ scaled**2 - (scaled * (pairs @ scaled)).sum(axis=0)
    return float(misfit), np.append(noise * sensitivity.trace() / 2, by_lengthscales), -float(weights.sum())

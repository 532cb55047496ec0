"""A Gaussian process whose settings are known. That part is a few matrix products, and needs neither Ax nor torch."""

import math
from dataclasses import dataclass

import numpy as np

from sweepfleet.orchestrator.search.points import Array


@dataclass(frozen=True)
class Prior:
    """What is assumed of losses with a variance of 1, before any is seen."""

    lengthscales: Array
    noise: float
    mean: float


def squared_distances(a: Array, b: Array) -> Array:
    return np.asarray((a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1) - 2 * a @ b.T)


def similarity(a: Array, b: Array, lengthscales: Array | float) -> Array:
    """Give the squared-exponential kernel between each row of `a` and each row of `b`."""
    return np.exp(-squared_distances(a / lengthscales, b / lengthscales) / 2)


class Posterior:
    def __init__(self, prior: Prior, tried: Array, losses: Array) -> None:
        self._prior, self._tried, self._losses = prior, tried, losses
        self._inverse = np.linalg.inv(similarity(tried, tried, prior.lengthscales) + prior.noise * np.eye(len(tried)))
        self._weights = self._inverse @ (losses - prior.mean)
        # The best loss seen may be luck, so the mark to beat is the best that the model believes.
        self._best = self.predict(tried)[0].min()

    def predict(self, features: Array) -> tuple[Array, Array]:
        """Give the mean and the variance of the loss at each row."""
        near = similarity(features, self._tried, self._prior.lengthscales)
        variance = 1 - (near @ self._inverse * near).sum(axis=1)
        return self._prior.mean + near @ self._weights, np.maximum(variance, 1e-10)

    def awaiting(self, pending: Array) -> "Posterior":
        """Take running trials to end as predicted, which leaves little to gain near them."""
        losses = np.concatenate([self._losses, self.predict(pending)[0]])
        return Posterior(self._prior, np.vstack([self._tried, pending]), losses)

    def expected_improvement(self, features: Array) -> Array:
        from scipy.special import ndtr

        mean, variance = self.predict(features)
        spread = np.sqrt(variance)
        z = (self._best - mean) / spread
        return np.asarray(spread * (z * ndtr(z) + np.exp(-z * z / 2) / math.sqrt(math.tau)))

"""Scores as models should see them."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from sweepfleet.orchestrator.search.points import Array, Observation

_OUTLIER = 100


def loss(observation: Observation, mode: str) -> float:
    """Give a score such that lower is better, and a failed trial is worst."""
    if observation.score is None or not math.isfinite(observation.score):
        return math.inf
    return observation.score if mode == "min" else -observation.score


def normal_ranks(losses: Sequence[float]) -> Array:
    """Map losses to the normal quantiles of their ranks, which neither their unit nor an outlier can distort."""
    ordered = np.sort(losses)
    ranks = (np.searchsorted(ordered, losses, "left") + np.searchsorted(ordered, losses, "right")) / 2
    return np.array([NormalDist().inv_cdf(rank / len(losses)) for rank in ranks])


def tempered(losses: Sequence[float]) -> Array:
    """Standardise losses, keeping the gaps between the good ones, and drawing in the bad ones and the failures.

    Ranks would blow up the small gaps near the best trial, and a model would never look elsewhere.
    """
    values = np.array(losses, dtype=float)
    scored = np.isfinite(values)
    result = np.zeros(len(values))
    if scored.any() and np.ptp(halves := values[scored] / 2):
        middle = np.median(halves)
        reach = middle - halves.min() or halves.max() - middle
        with np.errstate(over="ignore"):
            gaps = np.minimum((halves - middle) / reach, _OUTLIER)
        result[scored] = np.where(gaps > 0, np.log1p(abs(gaps)), gaps)
    result[~scored] = result.max() + 1
    return np.asarray((result - result.mean()) / (result.std(ddof=1) or 1))

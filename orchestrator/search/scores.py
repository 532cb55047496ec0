"""Scores as models should see them."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from sweepfleet.orchestrator.search.points import Observation
from sweepfleet.orchestrator.search.space import Array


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

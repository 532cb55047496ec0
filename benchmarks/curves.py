"""Curves of the best score so far, trial by trial, and how they are printed."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import sweepfleet as sf
from sweepfleet.orchestrator.search.points import Array

TRIALS = 20
SHORT_TRIALS = 8
SHOWN = (1, 2, 3, 5, 8, 10, 20)


def mean_curve(scores: Sequence[Sequence[float]]) -> Array:
    """Average, over sweeps, each one's lowest score so far."""
    return np.asarray(np.minimum.accumulate(scores, axis=1).mean(axis=0))


def best_so_far(project: Path, fleet: str, key: str) -> Array:
    scores = defaultdict(list)
    for trial in sf.results(fleet, store=project / ".sweepfleet").trials().to_pylist():
        scores[trial[key]].append(np.inf if trial["score"] is None else trial["score"])
    return mean_curve(list(scores.values()))


def trials_to_reach(curve: Array, target: float) -> int | None:
    return next((at + 1 for at, score in enumerate(curve) if score <= target), None)


def spread(ends: Array) -> str:
    """Describe the final regrets of several fleets."""
    low, high = np.quantile(ends, [0.1, 0.9])
    error = ends.std(ddof=1) / np.sqrt(len(ends))
    return f"± {error:.3f}; fleets from {ends.min():.3f} to {ends.max():.3f}, four in five from {low:.3f} to {high:.3f}"


def header() -> None:
    print(f"{'trials':18}", *(f"{at:7}" for at in SHOWN))


def row(label: str, curve: Array, note: str = "") -> None:
    print(f"{label:18}", *(f"{curve[at - 1]:7.3f}" if at <= len(curve) else " " * 7 for at in SHOWN), note, flush=True)

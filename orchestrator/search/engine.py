"""What chooses a sweep's next point once its starts are used up."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sweepfleet.orchestrator.search.points import Observation, Point, Proposal, fingerprint
from sweepfleet.orchestrator.search.scores import loss
from sweepfleet.orchestrator.search.space import Space, generator

INITIAL_TRIALS = 5
"""How many trials, warm starts included, come before a model chooses. This is Ax's default."""


class ExhaustedError(Exception):
    """There is nothing left to propose."""


@dataclass(frozen=True)
class SearchProgress:
    """A sweep's trials so far."""

    finished: Sequence[Observation]
    running: Sequence[Point]

    def __len__(self) -> int:
        return len(self.finished) + len(self.running)

    def __contains__(self, point: Point) -> bool:
        return fingerprint(point) in self._tried

    def __iter__(self) -> Iterator[Point]:
        yield from (each.point for each in self.finished)
        yield from self.running

    @cached_property
    def _tried(self) -> frozenset[str]:
        return frozenset(map(fingerprint, self))


class Engine(ABC):
    """A built-in engine's proposal follows from the seed and the progress alone, so a resume is exact."""

    def __init__(self, space: Space, mode: str, seed: int) -> None:
        self.space = space
        self.mode = mode
        self.seed = seed

    @staticmethod  # noqa: B027
    def preload() -> None:
        """Import now what a later proposal would have to."""

    @abstractmethod
    def propose(self, trial_id: str, progress: SearchProgress) -> Proposal | None:
        """Choose an untried point, or give None to wait for a running trial. May raise ExhaustedError."""

    def think_ahead(self, progress: SearchProgress) -> None:  # noqa: B027
        """Begin, in the background, what the next proposal will need. It must not change that proposal."""

    def report(self, trial_id: str, result: dict[str, Any]) -> None:  # noqa: B027
        """Hear a running trial's report."""

    def complete(self, trial_id: str, observation: Observation) -> None:  # noqa: B027
        """Hear that a trial has ended."""

    def rng(self, progress: SearchProgress) -> np.random.Generator:
        return generator(self.seed, len(progress))

    def can_model(self, progress: SearchProgress) -> bool:
        """Say whether the trials so far give a model something to go on."""
        losses = {loss(each, self.mode) for each in progress.finished}
        return len(progress) >= INITIAL_TRIALS and len(losses) > 1

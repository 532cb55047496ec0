"""What a fleet's last batches measured of all that is not a trial. A trial's own time is in its subset's winner.

Only estimates rest on this record, so one that is lost or damaged counts as empty, and the next batch writes another.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Literal, NamedTuple, Self

from pydantic import Field

from sweepfleet.base.record import Record
from sweepfleet.cache.store import DamagedRecordError, Store

Step = Literal["pull", "staging", "sweep", "refit", "final fit", "evaluate", "forecast"]

# A batch that measures this many subsets replaces a mean, and a batch of a few moves it only a little.
_MOST_WEIGHT = 100


class Mean(NamedTuple):
    seconds: float
    weight: int

    def plus(self, seconds: float, weight: int) -> "Mean":
        total = self.weight + weight
        return Mean((self.seconds * self.weight + seconds * weight) / total, total)


_NO_MEAN = Mean(0, 0)


class Timings(Record, frozen=True):
    """In seconds."""

    steps: dict[Step, dict[int, Mean]] = Field(default_factory=dict)
    """For one subset, by the `size_class` of its data. A sweep's is for one round of parallel trials."""
    subsets: int = 0
    """The size of the batch that measured the figures below."""
    start_up: float = 0
    """From a batch's start until its first lane has a node, without `first_rows`."""
    first_rows: float = 0
    """The wait for pulls before the first subset needs a lane."""
    lane_start: float = 0
    lane_idle: float = 0
    """The time for which a lane that has started runs no block."""
    wind_down: float = 0
    """From the last lane's end to the batch's: the last forecasts, scoring, and stopping a local Ray."""

    def of(self, step: Step, data_bytes: int | None) -> float | None:
        """Go by the nearest size that was measured or, if the size is unknown, by all."""
        if not (means := self.steps.get(step)):
            return None
        if data_bytes is None:
            return sum(each.seconds * each.weight for each in means.values()) / sum(
                each.weight for each in means.values()
            )
        wanted = size_class(data_bytes)
        return (means.get(wanted) or means[min(means, key=lambda size: abs(size - wanted))]).seconds

    def plus(self, measured: Iterable[tuple[Step, int, float]]) -> Self:
        """Add steps, each with its subset's bytes and its seconds."""
        steps = {step: dict(means) for step, means in self.steps.items()}
        for step, data_bytes, seconds in measured:
            means, size = steps.setdefault(step, {}), size_class(data_bytes)
            means[size] = means.get(size, _NO_MEAN).plus(seconds, 1)
        return self.model_copy(update={"steps": steps})

    def updated_by(self, newer: "Timings") -> Self:
        """Keep the steps that `newer` has not measured."""
        steps = {step: dict(means) for step, means in self.steps.items()}
        for step, means in newer.steps.items():
            for size, mean in means.items():
                old = steps.setdefault(step, {}).get(size, _NO_MEAN)
                steps[step][size] = mean.plus(old.seconds, max(0, min(old.weight, _MOST_WEIGHT) - mean.weight))
        return self.model_copy(update={"steps": steps})


def size_class(data_bytes: int) -> int:
    return data_bytes.bit_length()


def read_timings(store: Store, fleet: str) -> Timings:
    with suppress(DamagedRecordError):
        return store.read(timings_path(fleet), Timings) or Timings()
    return Timings()


def timings_path(fleet: str) -> str:
    return f"fleets/{fleet}/timings.json"

"""How long a batch will take and what it will cost, going by what earlier batches measured."""

import heapq
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from sweepfleet.orchestrator.batch.loop.usage import Estimates, Usage
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.capacity import LaneShape, Plan, Prices
from sweepfleet.orchestrator.fleet.definition import retune_days
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.models import WorkKind
from sweepfleet.orchestrator.journal.timings import Step, size_class


@dataclass(frozen=True)
class PlannedSubset:
    """`trials` is how many would run at most, a final fit included. `data_bytes` is None before a first pull."""

    subset: Subset
    reason: str
    work: WorkKind | None = None
    trials: int = 0
    data_bytes: int | None = None
    is_pulled: bool = False
    """Whether its own rows have no fresh snapshot."""

    @property
    def action(self) -> Literal["run", "skip"]:
        return "run" if self.work else "skip"


@dataclass(frozen=True)
class LaneHours:
    """The time for which lanes are held. On a typical night every subset has new rows."""

    tonight: float
    typical_night: float
    sweeping_every_night: float


@dataclass(frozen=True)
class Expected:
    """`seconds` is None if no subset needs a lane. `overhead` and the costs `by_subset` add up to `cost`."""

    seconds: float | None
    lane_hours: LaneHours
    node_hours: float
    cost: float
    overhead: float
    by_subset: Sequence[float]


@dataclass(frozen=True)
class Estimator:
    spec: BatchSpec
    estimates: Estimates
    fit: Callable[[int, int], tuple[LaneShape, Plan]]
    """Gives the lane for data of some size, and where so many of them would run."""
    most_lanes: int

    def expected(self, planned: Sequence[PlannedSubset], prices: Prices, loading_seconds: float) -> Expected:
        fleet = self.spec.fleet
        visits, *other_nights = zip(*map(self._visits, planned), strict=True)
        sweeps, refits = map(self._lane_hours, other_nights)
        swept = 1 if fleet.retune is None else 1 / (retune_days(fleet) or math.inf)
        hours = LaneHours(self._lane_hours(visits), swept * sweeps + (1 - swept) * refits, sweeps)
        if not any(visits):
            return Expected(None, hours, 0, 0, 0, visits)
        seconds = loading_seconds + self._seconds(visits, pulls=sum(each.is_pulled for each in planned))
        by_subset, in_nodes = (self._by_subset(planned, visits, each) for each in (prices, Prices()))
        with_overhead = hours.tonight * 3600 / sum(visits)
        cost = sum(by_subset) * with_overhead
        return Expected(seconds, hours, sum(in_nodes) * with_overhead, cost, cost - sum(by_subset), by_subset)

    def notes(self) -> list[str]:
        """Say what no batch has measured yet."""
        measured, notes = self.estimates.timings.steps, []
        if not measured:
            return ["The estimates count only trials, until a batch has measured the rest."]
        if self.spec.fleet.predict and "forecast" not in measured:
            notes.append("The estimates leave out forecasts, until a batch has run with --predict-to.")
        if self._evaluates and "evaluate" not in measured:
            notes.append("`evaluate` has not run yet, so its time is a guess.")
        return notes

    def _visits(self, planned: PlannedSubset) -> tuple[float, float, float]:
        """Give a subset's seconds on a lane: tonight, on a night of sweeps, and on a night of refits."""
        fleet, outcome = self.spec.fleet, self.spec.records.latest(planned.subset.id)
        winner, serving = (outcome.winner, outcome.serving) if outcome else (None, None)
        own, basis = (Usage.of(winner), winner.basis) if winner else (None, None)
        ends_early = basis and basis.ending in ("patience", "exhausted", "stop rule")
        most_trials = basis.trials if basis and ends_early else fleet.trials
        is_judged = self._evaluates and serving is not None and not serving.pinned

        def seconds(step: Step) -> float:
            return self.estimates.seconds(step, planned.data_bytes, own) or 0

        def training(work: WorkKind, trials: int) -> float:
            final_fit = min(trials, fleet.final_fit)
            rounds = math.ceil(min(trials - final_fit, most_trials) / fleet.resources.parallel_trials)
            return around + rounds * seconds(work) + final_fit * seconds("final fit")

        around = seconds("staging") + is_judged * seconds("evaluate")
        forecast = seconds("forecast") if fleet.predict else 0
        can_train = bool(planned.work) or planned.reason == "unchanged"
        return (
            forecast + (training(planned.work, planned.trials) if planned.work else 0),
            forecast + can_train * training("sweep", fleet.trials + fleet.final_fit),
            forecast + can_train * training("refit", 1 + fleet.final_fit),
        )

    @property
    def _evaluates(self) -> bool:
        fleet = self.spec.fleet
        return bool(fleet.evaluate) and fleet.promote not in ("always", "manual") and not self.spec.request.no_promote

    def _lanes(self, visits: Sequence[float]) -> int:
        return min(sum(map(bool, visits)), self.most_lanes)

    def _lane_hours(self, visits: Sequence[float]) -> float:
        timings = self.estimates.timings
        return (sum(visits) + self._lanes(visits) * (timings.lane_start + timings.lane_idle)) / 3600

    def _seconds(self, visits: Sequence[float], pulls: int) -> float:
        """Lanes work while later subsets are pulled, so the slower of the two sets the time."""
        timings, ends = self.estimates.timings, [0.0] * self._lanes(visits)
        for seconds in sorted(visits, reverse=True):
            heapq.heapreplace(ends, ends[0] + seconds)
        by_lanes = timings.first_rows * bool(pulls) + timings.lane_start + timings.lane_idle + max(ends)
        pulling = (timings.of("pull", None) or 0) * math.ceil(pulls / self.spec.settings.limits.pulls)
        by_pulls = pulling + min(filter(None, visits))
        return timings.start_up + max(by_lanes, by_pulls) + timings.wind_down

    def _by_subset(self, planned: Sequence[PlannedSubset], visits: Sequence[float], prices: Prices) -> list[float]:
        """The subsets of one size class get lanes of much the same shape, so each class is fitted once."""
        sizes, lanes, rates = [each.data_bytes or 0 for each in planned], self._lanes(visits), {}
        for group, size in {size_class(size): size for size in sorted(sizes)}.items():
            shape, plan = self.fit(size, lanes)
            by_type = [prices.rate(shape, kind) for kind, count in plan.lanes.items() for _ in range(count)]
            # A lane that no known type holds counts as a whole node.
            rates[group] = statistics.fmean(by_type or [prices.highest])
        return [seconds * rates[size_class(size)] / 3600 for seconds, size in zip(visits, sizes, strict=True)]

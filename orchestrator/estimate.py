"""How long a batch will take and what it will cost, going by what earlier batches measured."""

import heapq
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from sweepfleet.orchestrator.batch.loop.costs import Cost, Costs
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
    costs: Costs
    fit: Callable[[int, int], tuple[LaneShape, Plan]]
    """Gives the lane for data of some size, and where so many of them would run."""
    most_lanes: int

    def expected(self, planned: Sequence[PlannedSubset], prices: Prices, loading_seconds: float) -> Expected:
        fleet = self.spec.fleet
        visits = [self._visit(each, each.work, each.trials) for each in planned]
        sweeps, refits = self._hours_of(planned, "sweep", fleet.trials), self._hours_of(planned, "refit", 1)
        swept = 1 if fleet.retune is None else 1 / (retune_days(fleet) or math.inf)
        hours = LaneHours(self._lane_hours(visits), swept * sweeps + (1 - swept) * refits, sweeps)
        if not any(visits):
            return Expected(None, hours, 0, 0, 0, visits)
        seconds = loading_seconds + self._seconds(visits, pulls=sum(each.is_pulled for each in planned))
        by_subset, in_nodes = (self._by_subset(planned, visits, each) for each in (prices, Prices()))
        with_overhead = hours.tonight * 3600 / sum(visits)
        cost = sum(by_subset) * with_overhead
        return Expected(seconds, hours, sum(in_nodes) * with_overhead, cost, cost - sum(by_subset), by_subset)

    def _visit(self, planned: PlannedSubset, work: WorkKind | None, trials: int) -> float:
        """Give a subset's seconds on a lane. Its forecast counts once a batch has both trained and predicted."""
        fleet, outcome = self.spec.fleet, self.spec.records.latest(planned.subset.id)
        winner, serving = (outcome.winner, outcome.serving) if outcome else (None, None)
        counts: dict[Step, int] = {"forecast": fleet.predict is not None}
        if work:
            final_fit = min(trials, fleet.final_fit)
            trials -= final_fit
            if winner and winner.basis and winner.basis.ending in ("patience", "exhausted", "stop rule"):
                trials = min(trials, winner.basis.trials)
            is_judged = fleet.promote not in ("always", "manual") and not self.spec.request.no_promote
            counts |= {
                "staging": 1,
                work: math.ceil(trials / fleet.resources.parallel_trials),
                "final fit": final_fit,
                "evaluate": bool(is_judged and fleet.evaluate and serving and not serving.pinned),
            }
        own, size = Cost.of(winner) if winner else None, planned.data_bytes
        return sum(count * (self.costs.seconds(step, size, own) or 0) for step, count in counts.items() if count)

    def _hours_of(self, planned: Sequence[PlannedSubset], work: WorkKind, trials: int) -> float:
        """Give the lane time of a night on which every subset that can be trained gets this work."""
        trials += self.spec.fleet.final_fit
        return self._lane_hours(
            [self._visit(each, work if each.work or each.reason == "unchanged" else None, trials) for each in planned]
        )

    def _lanes(self, visits: Sequence[float]) -> int:
        return min(sum(map(bool, visits)), self.most_lanes)

    def _lane_hours(self, visits: Sequence[float]) -> float:
        timings = self.costs.timings
        return (sum(visits) + self._lanes(visits) * (timings.lane_start + timings.lane_idle)) / 3600

    def _seconds(self, visits: Sequence[float], pulls: int) -> float:
        """Lanes work while later subsets are pulled, so the slower of the two sets the time."""
        timings, ends = self.costs.timings, [0.0] * self._lanes(visits)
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

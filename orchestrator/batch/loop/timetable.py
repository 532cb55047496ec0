"""The times that follow from a batch's deadline, and what must still be done before them.

With a deadline a subset has two passes. The first gives it a model and a forecast as cheaply as can be. If it is due a
sweep, the second runs that for as long as there is time, and makes the forecast again.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from rpds import HashTrieSet, List

from sweepfleet.base.frozen import replace
from sweepfleet.orchestrator.batch.loop.usage import Estimates, Usage
from sweepfleet.orchestrator.batch.loop.work import Work
from sweepfleet.orchestrator.journal.timings import Step
from sweepfleet.orchestrator.policy.rules import Policy

# Time is set aside for this many times what is expected.
_CAUTION = 1.5
# And this share of the batch's time is set aside twice: before the lanes are stopped, and after.
_SPARE = 0.005
_LEAST_WIND_DOWN, _EXIT_SECONDS, _WRITE_SECONDS = 4, 2, 3


@dataclass(frozen=True)
class Timetable:
    deadline: float
    visits_end: float
    """By now every visit should have ended, so that its results can be published and written."""
    lanes_end: float
    """Whatever still runs now is stopped. Both are infinite if the deadline had passed when the batch began."""
    after_training: tuple[Step, ...]
    """The steps that follow a sweep or a refit, in this batch."""
    most_lanes: int

    unserved: int
    """How many subsets have yet to end their first pass."""
    forecasts_waited_at: float
    """When a subset in its first pass last waited for a lane."""
    sweeps_began: float | None = None
    parked: List[int] = List()  # noqa: RUF009
    """The subsets whose sweeps are not in line for a lane yet."""
    without_model: HashTrieSet[int] = HashTrieSet()  # noqa: RUF009
    """The subsets that have no model to fall back on, and have not had a lane yet."""
    has_lined_up_all: bool = False
    has_warned: bool = False
    is_over: bool = False
    """Whether the batch has stopped for lack of time."""

    @classmethod
    def of(
        cls,
        deadline: float,
        began: float,
        estimates: Estimates,
        policy: Policy,
        predicts: bool,
        *,
        lanes: int,
        subsets: int,
    ) -> Timetable:
        span = deadline - began
        # One slow ending, such as a wait for the target, must not cost the next night its sweeps.
        wind_down = min(max(_CAUTION * estimates.timings.wind_down, _LEAST_WIND_DOWN), max(20, span / 10))
        lanes_end = deadline - wind_down - _EXIT_SECONDS - _SPARE * span if span > 0 else math.inf
        evaluates = "evaluate" in policy.functions and policy.promote not in ("always", "manual")
        steps: dict[Step, bool] = {"final fit": policy.final_fit, "evaluate": evaluates, "forecast": predicts}
        wanted = tuple(step for step, is_wanted in steps.items() if is_wanted)
        return cls(deadline, lanes_end - _WRITE_SECONDS - _SPARE * span, lanes_end, wanted, lanes, subsets, began)

    @property
    def is_late(self) -> bool:
        """Then the batch makes its forecasts however long that takes, and begins no second pass."""
        return self.lanes_end == math.inf

    def park(self, position: int) -> Timetable:
        return replace(self, parked=self.parked.push_front(position))

    def first_passes_take(self, estimates: Estimates, subsets: int, lanes: int) -> float:
        """Say how long that many average subsets take on the lanes. The last to begin has no help."""
        each = _seconds(estimates, ("staging", "refit", *self.after_training), None, None)
        return each * (1 + (subsets - 1) / lanes) if subsets > 0 else 0

    def refit_until(self, estimates: Estimates, work: Work, coming: int, lanes: int) -> float:
        """A refit gives way to forecasts, which the serving models can make, and to the trials of new subsets."""
        each = _seconds(estimates, ("forecast",), None, None) if "forecast" in self.after_training else 0
        needed = each * max(0, coming - 1) / lanes + self.first_passes_take(estimates, len(self.without_model), lanes)
        return self._training_until(estimates, work) - _CAUTION * needed

    def sweep_until(self, estimates: Estimates, work: Work, coming: int, lanes: int, now: float) -> float | None:
        """Say until when a sweep that begins now may run trials, or None if there is no time for one.

        `coming` is the number of subsets that still need a lane for their first pass.
        """
        until = self._training_until(estimates, work)
        # Trials are uneven, so half of their mean time is a fair chance that one ends.
        staging, trial = (_seconds(estimates, (step,), work.rows.memory, _own(work)) for step in ("staging", "sweep"))
        if self.unserved:
            # It holds its lane against them, so it gets only half of the time that they are not expected to need.
            until = (now + until - _CAUTION * self.first_passes_take(estimates, coming, lanes)) / 2
        return until if now + staging + trial / 2 < until and not self.is_late else None

    def _training_until(self, estimates: Estimates, work: Work) -> float:
        """A trial is stopped by killing its host, and the next host has to start before the forecast can be made."""
        after = _seconds(estimates, self.after_training, work.rows.memory, _own(work))
        return (
            self.visits_end - _CAUTION * after - min(estimates.timings.lane_start, (self.deadline - self.lanes_end) / 2)
        )


def _own(work: Work) -> Usage | None:
    winner = work.training.stored.winner if work.training else None
    return Usage.of(winner) if winner else None


def _seconds(estimates: Estimates, steps: tuple[Step, ...], data_bytes: int | None, own: Usage | None) -> float:
    return sum(estimates.seconds(step, data_bytes, own) or 0 for step in steps)

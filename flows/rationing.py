"""Chooses which subsets get a task run in Prefect, and when. It needs no Prefect.

A task run costs CPU time here and on the server, and a batch may have 200,000 steps. So their number has limits, and
nothing waits for its turn once the batch has ended.
"""

from collections import Counter
from typing import Literal, NamedTuple

from sweepfleet.flows.pace import Pace
from sweepfleet.orchestrator.journal.batches import BatchState, ForecastState, SubsetState
from sweepfleet.orchestrator.results.overview import changed

Ration = Literal["failed", "trained", "predicted", "without work"]

# The most task runs of each kind in a batch, the most urgent first.
LIMITS: dict[Ration, int] = {"failed": 200, "trained": 500, "predicted": 20, "without work": 20}
# Prefect Cloud takes 2,000 events and logs a minute, together. A task run makes four, or six if it fails. So these
# figures allow 1,680, and leave the rest for the flow run and for task runs that began earlier.
AT_ONCE, PER_SECOND = 80, 4
_KEPT_FOR_FAILURES = 40


class SubsetStep(NamedTuple):
    """The training or the forecast of the subset at a position."""

    position: int
    is_forecast: bool

    def of(self, batch: BatchState) -> SubsetState | ForecastState:
        subset = batch.subsets[self.position]
        return (subset.forecast or ForecastState()) if self.is_forecast else subset


class Rationing:
    def __init__(self, pace: Pace | None = None) -> None:
        self._pace = pace or Pace(AT_ONCE, PER_SECOND)
        self._seen: tuple[SubsetState, ...] = ()
        self._waiting: dict[Ration, dict[SubsetStep, None]] = {ration: {} for ration in LIMITS}
        self._given: set[SubsetStep] = set()
        self._counts = Counter[Ration]()

    def due(self, batch: BatchState) -> list[SubsetStep]:
        """Give the steps whose task runs start now. No step is given twice."""
        for position in changed(self._seen, batch.subsets):
            for is_forecast in (False,) * batch.trains + (True,) * bool(batch.subsets[position].forecast):
                if (step := SubsetStep(position, is_forecast)) not in self._given:
                    self._line_up(step, _ration(batch, step))
        self._seen, due = batch.subsets, []
        for ration, line in self._waiting.items():
            leaving = 0 if ration == "failed" else _KEPT_FOR_FAILURES
            while line and self._counts[ration] < LIMITS[ration] and self._pace.take(leaving=leaving):
                del line[step := next(iter(line))]
                self._given.add(step)
                self._counts[ration] += 1
                due.append(step)
        return due

    def left_out(self) -> dict[Ration, int]:
        return {ration: len(line) for ration, line in self._waiting.items() if line}

    def _line_up(self, step: SubsetStep, ration: Ration | None) -> None:
        for name, line in self._waiting.items():
            line.setdefault(step) if name == ration else line.pop(step, None)


def _ration(batch: BatchState, step: SubsetStep) -> Ration | None:
    """None if it has not begun, or never will since the batch was stopped."""
    state = step.of(batch).state
    if state in ("failed", "no_model", "suspect"):
        return "failed"
    if state in ("running", "done", "fallback"):
        return "predicted" if step.is_forecast else "trained"
    if state in ("queued", "pulling", "waiting") or (state == "not_run" and (batch.cancelled or batch.error)):
        return None
    return "without work"

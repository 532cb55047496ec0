"""The state of a batch: one document that the terminal, Prefect, `status` and the report all read."""

import time
import uuid
from collections import Counter
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Any, Literal

from pydantic import Field

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.processes import Process
from sweepfleet.base.record import Record
from sweepfleet.base.values import Scalar
from sweepfleet.orchestrator.accuracy.ledger import Standing
from sweepfleet.orchestrator.fleet.definition import Fleet
from sweepfleet.orchestrator.fleet.subsets import label_of
from sweepfleet.orchestrator.journal.cost import BatchCost, CostUnit
from sweepfleet.orchestrator.journal.models import Failure, Mode, Verdict, WorkKind
from sweepfleet.orchestrator.journal.objections import Objection

Status = Literal["done", "unchanged", "empty", "skipped", "suspect", "failed", "not_run"]
State = Literal["queued", "pulling", "waiting", "running"] | Status
ForecastStatus = Literal["done", "fallback", "kept", "empty", "no_model", "suspect", "failed", "not_run"]

STATES: tuple[State, ...] = (
    "queued",
    "pulling",
    "waiting",
    "running",
    "done",
    "unchanged",
    "empty",
    "skipped",
    "suspect",
    "failed",
    "not_run",
)
FINAL_STATES = frozenset(STATES[4:])

# A running batch rewrites its state well within this time, so a longer silence means that it has died.
SILENCE_SECONDS = 300


class ForecastState(Record, frozen=True):
    state: Literal["queued", "pulling", "waiting", "running"] | ForecastStatus = "queued"
    reason: str | None = None
    """Why it waits, or why it was not written."""
    rows: int = 0
    model: str | None = None
    error: Failure | None = None

    @property
    def has_ended(self) -> bool:
        return self.state not in STATES[:4]

    @property
    def has_failed(self) -> bool:
        return self.error is not None or self.state == "suspect"


class SubsetState(Record, frozen=True):
    """`state` is that of its training or, in a batch that only predicts, follows that of its forecast."""

    subset: dict[str, Scalar]
    state: State = "queued"
    reason: str | None = None
    """Why it waits, or why it was skipped or is suspect."""
    work: WorkKind | None = None
    work_reason: str | None = None
    pulled: bool = False
    pull_seconds: float = 0
    trials: int = 0
    score: float | None = None
    config: dict[str, Any] | None = None
    exact_config: Any = None
    failed_trials: int = 0
    trial_error: str | None = None
    error: Failure | None = None
    model: str | None = None
    """The id of the model that these rows and this code give."""
    serving: str | None = None
    promoted: bool = False
    """Whether this batch made that model serve."""
    verdict: Verdict | None = None
    """Why that model serves or is held back."""
    forecast: ForecastState | None = None
    deferred: bool = False
    """Whether a deadline put its sweep off, or cut it short."""
    cost: float = 0
    """Of its time on lanes, in the batch's `cost_unit`. A block counts once it has ended."""

    @property
    def label(self) -> str:
        return label_of(self.subset)

    @property
    def held_back(self) -> Verdict | None:
        return self.verdict if self.verdict and not self.verdict.serves else None


class SomeSubsets(Record, frozen=True):
    """So many subsets, and the keys of the first thousand."""

    count: int = 0
    subsets: tuple[dict[str, Scalar], ...] = ()


class Span(Record, frozen=True):
    """One block on a lane. `subset` is the position of its first subset in the batch's list."""

    subset: int
    subsets: int = 1
    started: float
    ended: float | None = None
    staging_seconds: float = 0
    trial_seconds: float = 0
    task: str | None = None
    """What the first visit began with: a "sweep", "refit", "final fit", "evaluate" or "forecast". None is a sweep."""


class LaneState(Record, frozen=True):
    """`hosts` trials run at once on a lane, so its trial time is at most that many times its life."""

    id: str
    hosts: int
    opened: float
    node: str | None = None
    placed: float | None = None
    ready: float | None = None
    closed: float | None = None
    spans: tuple[Span, ...] = ()
    node_type: str | None = None
    rate: float | None = None
    """What its part of the node costs for an hour, from the time at which it is placed."""


class BatchState(Record, frozen=True):
    id: str
    fleet: str
    metric: str
    mode: Mode
    trials: int
    process: Process
    started: float
    updated: float
    ended: float | None = None
    cancelled: bool = False
    error: str | None = None
    stopped_early: str | None = None
    waiting_for: str | None = None
    warnings: tuple[str, ...] = ()
    objections: tuple[Objection, ...] = ()
    subsets: tuple[SubsetState, ...] = ()
    lanes: tuple[LaneState, ...] = ()
    trains: bool = True
    to: str | None = None
    """The target, if the batch predicts."""
    params: dict[str, Scalar] = Field(default_factory=dict)
    no_promote: bool = False
    accepted: bool = False
    accuracy: Standing | None = None
    cost_unit: CostUnit | None = None
    is_whole: bool = False
    """Whether it is of all the subsets that the fleet lists."""
    came: SomeSubsets = SomeSubsets()
    went: SomeSubsets = SomeSubsets()
    """How the fleet's list differs from that of the last batch which trained it all."""
    queries: int = 0
    """How many have pulled rows."""

    finish_by: float | None = None

    @classmethod
    def new(cls, fleet: Fleet, batch: str | None, **more: Any) -> "BatchState":
        now = time.time()
        facts: dict[str, Any] = {
            "fleet": fleet.name,
            "metric": fleet.metric,
            "mode": fleet.mode,
            "trials": fleet.trials,
            **more,
        }
        return cls(id=batch or new_batch_id(), **facts, process=Process.current(), started=now, updated=now)

    def at_end(self, error: BaseException | None, *, cancelled: bool) -> "BatchState":
        """The last word on a batch: what it had under way was not run, or is suspect if a check has stopped it."""
        stop = next((each for each in self.objections if each.stops_the_batch), None)
        subsets = map(_given_up, self.subsets)
        return self.model_copy(
            update={
                "subsets": tuple(_stopped(each, stop, self.to) for each in subsets) if stop else tuple(subsets),
                "ended": self.ended or time.time(),
                "waiting_for": None,
                "cancelled": self.cancelled or cancelled,
                "error": error and (str(error) if isinstance(error, SweepfleetError) else repr(error)),
            }
        )

    @property
    def started_on(self) -> date:
        return datetime.fromtimestamp(self.started, UTC).date()

    @property
    def run_date(self) -> date:
        """A fleet may have a param of that name which is no date, and a batch of format 1 has no params."""
        with suppress(ValueError):
            if "-" in (day := str(self.params.get("run_date"))):
                return datetime.fromisoformat(day).date()
        return self.started_on

    @property
    def is_running(self) -> bool:
        return self.ended is None and time.time() - self.updated < SILENCE_SECONDS and not self.process.known_dead()

    @property
    def cost(self) -> BatchCost | None:
        """What it has cost so far. A batch of release 0.2 did not record that."""
        total = in_blocks = 0.0
        for lane in self.lanes:
            if lane.rate and lane.placed is not None:
                blocks = [(span.started, span.ended) for span in lane.spans if span.ended is not None]
                # A block that is cut off may end after its lane has closed.
                until = max([lane.closed or self.ended or self.updated, *(ended for _, ended in blocks)])
                total += lane.rate * (until - lane.placed) / 3600
                in_blocks += lane.rate * sum(ended - started for started, ended in blocks) / 3600
        return BatchCost(total, max(0, total - in_blocks), self.cost_unit) if self.cost_unit else None

    @property
    def has_failures(self) -> bool:
        failed = (each.error or (each.forecast and each.forecast.has_failed) for each in self.subsets)
        return bool(self.objections) or any(failed)

    @property
    def deferred(self) -> int:
        return sum(subset.deferred for subset in self.subsets)

    def counts(self) -> dict[State, int]:
        found = Counter(subset.state for subset in self.subsets)
        return {state: found[state] for state in STATES if found[state]}

    def trials_wanted(self, subset: SubsetState) -> int:
        return 1 if subset.work == "refit" else self.trials

    def seconds_left(self) -> float | None:
        """Estimate what is left of the training or, once that is over, of the forecasts."""
        if self.trains and any(each.state not in FINAL_STATES for each in self.subsets):
            return self._training_left()
        starts = [span.started for lane in self.lanes for span in lane.spans if span.task == "forecast"]
        forecasts = [each.forecast for each in self.subsets if each.forecast]
        left = sum(not each.has_ended for each in forecasts)
        made = sum(each.state in ("done", "fallback", "kept") for each in forecasts)
        return (self.updated - min(starts)) / made * left if starts and made else None

    def _training_left(self) -> float | None:
        """Estimate from the pace of the sweeps so far, on as many lanes as are open."""
        spans = [span for lane in self.lanes for span in lane.spans if span.ended and span.task != "forecast"]
        finished = {span.subset: span.subsets for span in spans if self.subsets[span.subset].state == "done"}
        lanes = sum(lane.closed is None for lane in self.lanes)
        if not finished or not lanes:
            return None
        spent = sum((span.ended or 0) - span.started for span in spans if span.subset in finished)
        per_trial = spent / max(1, sum(self.subsets[position].trials * count for position, count in finished.items()))
        # Subsets that have yet to be looked at are taken to need as many trials as the others do.
        known = [self.trials_wanted(each) for each in self.subsets if each.work]
        usual = sum(known) / len(known) if known else self.trials
        unfinished = (each for each in self.subsets if each.state not in FINAL_STATES)
        left = sum(max(0, (self.trials_wanted(each) if each.work else usual) - each.trials) for each in unfinished)
        return per_trial * left / lanes


def _given_up(subset: SubsetState) -> SubsetState:
    if subset.forecast and not subset.forecast.has_ended:
        subset = subset.model_copy(update={"forecast": ForecastState(state="not_run")})
    return subset if subset.state in FINAL_STATES else subset.model_copy(update={"state": "not_run", "reason": None})


def _stopped(subset: SubsetState, objection: Objection, target: str | None) -> SubsetState:
    reason = f'the check "{objection.check}" stopped its batch'
    changes: dict[str, object] = {"state": "suspect", "reason": reason} if subset.state == "not_run" else {}
    if target and (subset.forecast is None or subset.forecast.state == "not_run"):
        changes["forecast"] = ForecastState(state="suspect", reason=reason)
    return subset.model_copy(update=changes)


def new_batch_id() -> str:
    """Ids sort by the time at which their batches began."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}"[:-3] + uuid.uuid4().hex[:5]

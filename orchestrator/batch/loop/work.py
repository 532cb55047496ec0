"""One subset on its way through a batch."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.batches import ForecastState, ForecastStatus, State, Status, SubsetState
from sweepfleet.orchestrator.journal.models import WinnerRecord, WorkKind
from sweepfleet.orchestrator.lanes.messages import Forecasted
from sweepfleet.orchestrator.policy.batch_checks import Suspicion
from sweepfleet.orchestrator.policy.forecast_checks import Measures
from sweepfleet.orchestrator.policy.forecasting import ToForecast
from sweepfleet.orchestrator.policy.stored import ChosenRows
from sweepfleet.orchestrator.policy.training import Finish, Run, Training

Stage = Literal[
    "reading",
    "awaiting pull",
    "pulling",
    "awaiting lane",
    "held",
    "parked",
    "running",
    "comparing",
    "checking",
    "publishing",
    "writing",
    "ended",
]

_SHOWN_AS: dict[Stage, tuple[State, str | None]] = {
    "reading": ("queued", "looking for it in the store"),
    "awaiting pull": ("queued", "waiting to pull"),
    "pulling": ("pulling", None),
    "awaiting lane": ("waiting", None),
    "held": ("waiting", "another batch is running this sweep"),
    "parked": ("waiting", "its sweep waits until the forecasts have been made"),
    "running": ("running", None),
    "comparing": ("waiting", "its refit got worse, and the worst are swept once the other refits have their scores"),
    "checking": ("waiting", "the checks need the rows of more subsets"),
    "publishing": ("queued", "storing its result"),
    "writing": ("running", "writing its rows"),
}
_AS_STATUS: dict[ForecastStatus, Status] = {"fallback": "done", "kept": "unchanged", "no_model": "failed"}
NO_TIME = "the deadline left no time to train it"


class FirstPass(NamedTuple):
    """What stands if a deadline leaves no time for a subset's sweep. `model` is the one that `predict` was given."""

    trained: SubsetState
    forecast: ForecastState | None
    model: str | None


@dataclass(frozen=True)
class Work:
    position: int
    subset: Subset
    trains: bool = True
    """Whether its training is still to end."""
    stage: Stage = "reading"
    pull_seconds: float | None = None
    pulled_again: bool = False
    cost: float = 0

    training: Training | None = None
    """Where its training stands, once it has been looked up."""
    run: Run | None = None
    """The task that its next visit to a lane begins with, or else its last visit's."""
    kind: WorkKind | None = None
    reason: str | None = None
    has_run: bool = False
    trials: int = 0
    staging: bool = False
    finish: Finish | None = None
    trained: SubsetState | None = None
    """How its training ended."""

    # Raised each time a call runs out of memory.
    least_memory: int = 0
    least_gpu: float = 0
    # Faults of the machine since the count of scored trials last changed.
    faults: int = 0
    scored: int = 0

    own: WinnerRecord | None = None
    """The model that its training gave."""
    to_forecast: ToForecast | None = None
    made: Forecasted | None = None
    """What `predict` gave. It is written only once the store has confirmed that this was the model to use."""
    forecast: ForecastState | None = None
    """How its forecast ends."""

    is_checked: bool = False
    """Whether its rows have passed the fleet's custom check."""
    was_sent_to_check: bool = False
    suspicion: Suspicion | None = None
    written: Measures | None = None
    """Those of the forecast that the target has taken."""

    until: float | None = None
    """When a deadline stops the sweep or the refit of its current visit."""
    second_pass: Training | None = None
    """The training that is to follow once its forecast has been written."""
    worse_by: float | None = None
    first_pass: FirstPass | None = None
    """Set during its second pass."""
    rank: tuple[int, ...] = ()
    """The place of its second pass's sweep in line. The lowest goes first."""

    @property
    def is_second_sweep(self) -> bool:
        return self.first_pass is not None and self.task == "sweep"

    @property
    def will_want_a_sweep(self) -> bool:
        """Whether it is between two passes, which takes moments."""
        if self.finish:
            return self.stage == "publishing" and bool(self.finish.deferred or self.finish.worse_by)
        return (
            self.stage == "writing"
            if self.second_pass
            else bool(self.first_pass) and self.stage in ("reading", "comparing")
        )

    @property
    def rows(self) -> ChosenRows:
        """The rows of its next task."""
        if self.training:
            return self.training.stored.rows
        assert self.to_forecast is not None, "The subset has not been looked up yet."
        return self.to_forecast.rows

    @property
    def task(self) -> str:
        return self.run.task if self.run else "forecast"

    @cached_property
    def shown(self) -> SubsetState:
        """As the terminal, Prefect and the store see it. A result shows only once it has been published."""
        if self.first_pass:
            return self._in_training().model_copy(update={"forecast": self.first_pass.forecast})
        if self.second_pass:
            return self._as(*_SHOWN_AS["parked"], forecast=self._forecast())
        if self.trains:
            return self._in_training()
        forecast = self._forecast()
        if self.trained:
            return self.trained.model_copy(update={"forecast": forecast, "cost": self.cost})
        assert forecast is not None
        return SubsetState(
            subset=self.subset.json,
            state=_AS_STATUS.get(forecast.state, forecast.state),  # type: ignore[arg-type]
            reason=forecast.reason,
            pulled=self.pull_seconds is not None,
            pull_seconds=self.pull_seconds or 0,
            error=forecast.error,
            serving=forecast.model,
            forecast=forecast,
            cost=self.cost,
        )

    def after_training(self, finish: Finish | None, **serving: object) -> SubsetState:
        """Without a `finish`, the training was given up."""
        state = finish.status if finish else "not_run"
        winner, facts = finish.winner if finish else None, dict[str, object]()
        if winner:
            won = ("trials", "score", "config", "exact_config", "failed_trials", "trial_error")
            facts = {"model": winner.id, **{name: getattr(winner, name) for name in won}}
        facts["deferred"] = bool(finish and finish.deferred)
        shown: State = "unchanged" if state == "done" and not self.has_run else state
        return self._as(shown, finish and finish.reason, error=finish and finish.failure, **facts, **serving)

    def _forecast(self) -> ForecastState | None:
        if self.stage == "ended":
            return self.forecast
        state, reason = _SHOWN_AS["writing" if self.stage == "publishing" else self.stage]
        model = self.made.model if self.made else None
        return ForecastState.model_validate({"state": state, "reason": reason, "model": model})

    def _in_training(self) -> SubsetState:
        state, reason = _SHOWN_AS[self.stage]
        if self.stage == "reading" and self.training:
            state, reason = _SHOWN_AS["held"] if self.training.stored.held_elsewhere else ("waiting", reason)
        if self.stage == "publishing" and self.has_run:
            state = "running"
        return self._as(state, "staging its data" if self.staging else reason)

    def _as(self, state: State, reason: object, **facts: object) -> SubsetState:
        work = {} if state in ("unchanged", "skipped") else {"work": self.kind, "work_reason": self.reason}
        took = {"pulled": self.pull_seconds is not None, "pull_seconds": self.pull_seconds or 0, "cost": self.cost}
        return SubsetState.model_validate(
            {"subset": self.subset.json, "state": state, "reason": reason, "trials": self.trials} | work | took | facts
        )

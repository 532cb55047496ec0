"""One subset on its way through a batch."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.policy.stored import ChosenRows, StoredSubset
from sweepfleet.orchestrator.policy.training import Finish, Run
from sweepfleet.orchestrator.records.batches import ForecastState, ForecastStatus, State, Status, SubsetState
from sweepfleet.orchestrator.records.models import Verdict, WinnerRecord, WorkKind

Stage = Literal[
    "reading", "awaiting pull", "pulling", "awaiting lane", "held", "running", "comparing", "publishing", "ended"
]

_SHOWN_AS: dict[Stage, tuple[State, str | None]] = {
    "reading": ("queued", "looking for it in the store"),
    "awaiting pull": ("queued", "waiting for its turn to pull"),
    "pulling": ("pulling", None),
    "awaiting lane": ("waiting", None),
    "held": ("waiting", "another batch is running this sweep"),
    "running": ("running", None),
    "comparing": ("waiting", "its refit got worse, and the worst are swept once the other subsets have ended"),
    "publishing": ("queued", "storing its result"),
}
_AS_STATUS: dict[ForecastStatus, Status] = {"fallback": "done", "kept": "unchanged", "no_model": "failed"}


@dataclass(frozen=True)
class ToForecast:
    rows: ChosenRows
    model: WinnerRecord | None


@dataclass(frozen=True)
class Work:
    """A batch that trains and then predicts gives each subset a new Work for its forecast."""

    position: int
    subset: Subset
    stage: Stage = "reading"
    pull_seconds: float | None = None
    pulled_again: bool = False
    stored: StoredSubset | None = None
    first_attempt: int | None = None
    among_worst: bool | None = None
    run: Run | None = None
    """The task that it waits for or runs, or else its last."""
    kind: WorkKind | None = None
    reason: str | None = None
    has_run: bool = False
    trials: int = 0
    staging: bool = False
    # Raised each time a trial runs out of memory.
    least_memory: int = 0
    least_gpu: float = 0
    # Faults of the machine since the count of scored trials last changed.
    faults: int = 0
    scored: int = 0
    judged: Verdict | None = None
    finish: Finish | None = None
    serving: str | None = None
    promoted: bool = False
    verdict: Verdict | None = None

    predicts: bool = False
    trained: SubsetState | None = None
    """How its training ended, earlier in this batch."""
    to_forecast: ToForecast | None = None
    forecast: ForecastState | None = None
    """How its forecast ends, once that has been written."""

    @property
    def rows(self) -> ChosenRows:
        return (self.to_forecast or self.found).rows

    @property
    def task(self) -> str:
        return self.run.task if self.run else "forecast"

    @property
    def found(self) -> StoredSubset:
        assert self.stored is not None, "The subset has not been looked up yet."
        return self.stored

    @property
    def status(self) -> Status:
        if self.finish is None:
            return "not_run"
        return "unchanged" if self.finish.status == "done" and not self.has_run else self.finish.status

    @cached_property
    def shown(self) -> SubsetState:
        """As the terminal, Prefect and the store see it. A result shows only once it has been published."""
        if not self.predicts:
            return self._training()
        forecast = self._forecast()
        if self.trained:
            return self.trained.model_copy(update={"forecast": forecast})
        return SubsetState(
            subset=self.subset.json,
            state=_AS_STATUS.get(forecast.state, forecast.state),  # type: ignore[arg-type]
            reason=forecast.reason,
            pulled=self.pull_seconds is not None,
            pull_seconds=self.pull_seconds or 0,
            error=forecast.error,
            serving=forecast.model,
            forecast=forecast,
        )

    def _forecast(self) -> ForecastState:
        if self.stage == "ended":
            return self.forecast or ForecastState(state="not_run")
        state, reason = ("running", "writing its rows") if self.stage == "publishing" else _SHOWN_AS[self.stage]
        model = self.to_forecast and self.to_forecast.model and self.to_forecast.model.id
        return ForecastState.model_validate({"state": state, "reason": reason, "model": model})

    def _training(self) -> SubsetState:
        finish = self.finish if self.stage == "ended" else None
        state, reason = _SHOWN_AS.get(self.stage, (self.status, finish.reason if finish else None))
        if self.stage == "reading" and self.stored:
            state, reason = _SHOWN_AS["held"] if self.stored.held_elsewhere else ("waiting", reason)
        won = {"score", "config", "exact_config", "failed_trials", "trial_error"}
        has_work = state not in ("unchanged", "skipped")
        return SubsetState(
            subset=self.subset.json,
            state="running" if self.stage == "publishing" and self.has_run else state,
            reason="staging its data" if self.staging else reason,
            work=self.kind if has_work else None,
            work_reason=self.reason if has_work else None,
            pulled=self.pull_seconds is not None,
            pull_seconds=self.pull_seconds or 0,
            trials=finish.winner.trials if finish and finish.winner else self.trials,
            error=finish.failure if finish else None,
            model=finish.winner.id if finish and finish.winner else None,
            serving=self.serving,
            promoted=self.promoted,
            verdict=self.verdict,
            **({name: getattr(finish.winner, name) for name in won} if finish and finish.winner else {}),
        )

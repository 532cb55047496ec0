"""One subset on its way through a batch."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from sweepfleet.orchestrator.batch.decisions import StoredSweep
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.records.batches import State, Status, SubsetState
from sweepfleet.orchestrator.records.models import Failure, WinnerRecord

Stage = Literal["reading", "awaiting pull", "pulling", "awaiting lane", "held", "running", "publishing", "ended"]

_SHOWN_AS: dict[Stage, tuple[State, str | None]] = {
    "reading": ("queued", "looking for it in the store"),
    "awaiting pull": ("queued", "waiting for its turn to pull"),
    "pulling": ("pulling", None),
    "awaiting lane": ("waiting", None),
    "held": ("waiting", "another batch is running this sweep"),
    "running": ("running", None),
    "publishing": ("queued", "storing its result"),
}


@dataclass(frozen=True)
class Work:
    position: int
    subset: Subset
    stage: Stage = "reading"
    pull_seconds: float | None = None
    pulled_again: bool = False
    stored: StoredSweep | None = None
    first_attempt: int | None = None
    attempt: int = 0
    trials: int = 0
    staging: bool = False
    # Raised each time a trial runs out of memory.
    least_memory: int = 0
    least_gpu: float = 0
    # Faults of the machine since the count of scored trials last changed.
    faults: int = 0
    scored: int = 0
    status: Status = "not_run"
    winner: WinnerRecord | None = None
    failure: Failure | None = None

    @property
    def sweep(self) -> StoredSweep:
        assert self.stored is not None, "The subset has not been looked up yet."
        return self.stored

    @property
    def attempt_folder(self) -> str:
        return f"{self.sweep.folder}/{self.attempt}"

    @cached_property
    def shown(self) -> SubsetState:
        """As the terminal, Prefect and the store see it. A result shows only once it has been published."""
        state, reason = _SHOWN_AS.get(self.stage, (self.status, None))
        if self.stage == "reading" and self.stored:
            state, reason = _SHOWN_AS["held"] if self.stored.held_elsewhere else ("waiting", reason)
        winner, failure = (self.winner, self.failure) if self.stage == "ended" else (None, None)
        return SubsetState(
            subset=self.subset.json,
            state="running" if self.stage == "publishing" and self.status == "done" else state,
            reason="staging its data" if self.staging else reason,
            pulled=self.pull_seconds is not None,
            pull_seconds=self.pull_seconds or 0,
            trials=self.trials,
            score=winner.score if winner else None,
            config=winner.config if winner else None,
            error=failure,
        )

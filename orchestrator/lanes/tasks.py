"""Tasks: what a lane runs, one after another, on one subset's data. A sweep is one kind."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from sweepfleet.cache.data import Staged
from sweepfleet.cache.model import Model
from sweepfleet.cache.store import MissingFileError
from sweepfleet.orchestrator.capacity import LaneShape
from sweepfleet.orchestrator.lanes.drain import DrainWatch
from sweepfleet.orchestrator.lanes.faults import FailureError, Shortage
from sweepfleet.orchestrator.lanes.host import LOG, UserCode
from sweepfleet.orchestrator.lanes.host_slot import HostSlot
from sweepfleet.orchestrator.lanes.messages import LaneConfig, StoredRows, TaskResult
from sweepfleet.orchestrator.lanes.output import read_log
from sweepfleet.orchestrator.lanes.watchdog import Timeout
from sweepfleet.orchestrator.records.attempts import Attempt
from sweepfleet.orchestrator.records.models import Failure, WinnerRecord
from sweepfleet.orchestrator.records.stored_models import fetch_model

T = TypeVar("T")


@dataclass(frozen=True)
class Task(ABC):
    rows: StoredRows
    """The driver copies these to its node, and runs `prepare` if need be, before it calls `run`."""
    attempt: Attempt
    """Where the task's logs go."""
    can_grow: frozenset[Shortage]
    """What some node has more of, should the task run out."""

    @abstractmethod
    def run(self, context: "TaskContext", staged: Staged) -> Any:
        """Do the work, in the lane's driver. Return None if it was cut short."""


@dataclass
class TaskContext:
    """A lane as one task sees it. `scratch` is emptied afterwards, and `trials` tells the batch how far it has got."""

    task: Task
    config: LaneConfig
    shape: LaneShape
    node: str
    slots: Sequence[HostSlot]
    tuning: Any
    """The fleet's space, search, scheduler, stop and callbacks."""
    scratch: Path
    closed: threading.Event
    drain: DrainWatch
    result: TaskResult = field(default_factory=TaskResult)
    trials: int | None = None

    def call(self, name: str, function: Callable[[UserCode], T], timeout: float | None = None) -> T:
        """Run a function on a warm host, and keep its output as the log `name`.

        Give a module's function, or a partial of one. Pickling a nested one takes milliseconds.
        """
        folder = self.scratch / name
        value = self.slots[0].call(name, function, folder, Timeout("prepare_timeout", timeout))
        output = read_log(folder / LOG)
        if isinstance(value, Failure):
            log = self.task.attempt.save_log(name, output + (value.traceback or "").encode())
            raise FailureError(value.with_log(log))
        self.task.attempt.save_log(name, output)
        return value

    def fetch(self, model: WinnerRecord, name: str) -> Model:
        """Copy a model to this node, for the length of the task."""
        try:
            return fetch_model(self.config.store, model, self.scratch / "models" / name)
        except MissingFileError as error:
            fix = "Train the subset with --force, or promote another model."
            raise FailureError(Failure.of("Damaged model", f"{model.id} cannot be read. {error} {fix}")) from None

"""A lane as the tasks of one visit see it: a sweep, a refit, a final fit, an evaluation or a forecast."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from sweepfleet.cache.model import Model
from sweepfleet.cache.node_cache import NodeCache
from sweepfleet.cache.store import MissingFileError
from sweepfleet.orchestrator.capacity import LaneShape
from sweepfleet.orchestrator.journal.attempts import Attempt
from sweepfleet.orchestrator.journal.models import Failure, WinnerRecord
from sweepfleet.orchestrator.journal.stored_models import fetch_model
from sweepfleet.orchestrator.lanes.drain import DrainWatch
from sweepfleet.orchestrator.lanes.faults import FailureError, Shortage
from sweepfleet.orchestrator.lanes.host import LOG, UserCode
from sweepfleet.orchestrator.lanes.host_slot import HostSlot
from sweepfleet.orchestrator.lanes.messages import LaneConfig, Visit, VisitResult
from sweepfleet.orchestrator.lanes.output import read_log
from sweepfleet.orchestrator.lanes.packed import BlockFiles
from sweepfleet.orchestrator.lanes.watchdog import Timeout

T = TypeVar("T")


DAMAGED_MODEL = "Damaged model"


@dataclass
class TaskContext:
    """`scratch` is emptied after the visit, and `trials` tells the batch how far it has got."""

    visit: Visit
    can_grow: frozenset[Shortage]
    """What some node has more of, should a task run out."""
    files: BlockFiles
    cache: NodeCache
    config: LaneConfig
    shape: LaneShape
    node: str
    slots: Sequence[HostSlot]
    tuning: Any
    """The fleet's space, search, scheduler, stop and callbacks."""
    scratch: Path
    closed: threading.Event
    drain: DrainWatch
    attempt: Attempt = field(init=False)
    """Where the current task's records and logs go."""
    result: VisitResult = field(default_factory=VisitResult)
    trials: int | None = None

    def call(self, name: str, function: Callable[[UserCode], T], timeout: float | None = None) -> T:
        """Run a function on a warm host, and keep its output as the log `name`.

        Give a module's function, or a partial of one. Pickling a nested one takes milliseconds.
        """
        folder = self.scratch / name
        value = self.slots[0].call(name, function, folder, Timeout("prepare_timeout", timeout))
        output = read_log(folder / LOG)
        if isinstance(value, Failure):
            log = self.attempt.save_log(name, output + (value.traceback or "").encode())
            raise FailureError(value.with_log(log))
        self.attempt.save_log(name, output)
        return value

    def fetch(self, model: WinnerRecord, name: str) -> Model:
        """Copy a model to this node, for the length of the visit."""
        try:
            return fetch_model(self.files, model, self.scratch / f"model-{name}")
        except MissingFileError as error:
            fix = "Train the subset with --force, or promote another model. If `gc` has removed it, raise `keep`."
            raise FailureError(Failure.of(DAMAGED_MODEL, f"{model.id} cannot be read. {error} {fix}")) from None

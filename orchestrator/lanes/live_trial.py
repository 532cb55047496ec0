"""One trial on one host, as the runner sees it: its steps, its time limit, and why it ended."""

import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from sweepfleet.orchestrator.journal.models import Failure
from sweepfleet.orchestrator.lanes import trash
from sweepfleet.orchestrator.lanes.host import LOG
from sweepfleet.orchestrator.lanes.host_slot import HostSlot
from sweepfleet.orchestrator.lanes.hosted_trial import Assignment, TrialStep
from sweepfleet.orchestrator.lanes.output import read_log
from sweepfleet.orchestrator.lanes.scoring import ReportedValues
from sweepfleet.orchestrator.lanes.trial_checkpoints import TrialCheckpoints
from sweepfleet.orchestrator.lanes.tune_adapter import is_echo, with_checkpoint
from sweepfleet.orchestrator.lanes.tune_adapter.controller import folders_of
from sweepfleet.orchestrator.lanes.watchdog import Timeout

_STOP_SECONDS = 60


class TrialFailedError(Exception):
    """Tells Tune, and the user's callbacks, that a trial has failed."""


class LiveTrial:
    def __init__(self, slot: HostSlot, checkpoints: TrialCheckpoints, assignment: Assignment) -> None:
        self.slot, self.checkpoints = slot, checkpoints
        self._assignment, self._settings = assignment, assignment.settings
        self.has_begun = False
        self.started = time.time()
        self.ended: float | None = None
        self.failure: Failure | None = None
        self.last, self.reported = TrialStep({}), ReportedValues()
        self._copied = time.monotonic()
        self._draining = False
        self._answer: Future[Any] | None = None
        slot.begin("the trial", Timeout("trial_timeout", self._settings.trial_timeout))
        slot.peak = 0

    def step(self) -> Future[Any]:
        assignment, self.has_begun = None if self.has_begun else self._assignment, True
        return self.slot.line.ask("step", assignment, self._draining or self._copy_is_due())

    def stepped(self, answer: Future[Any]) -> dict[str, Any] | Exception:
        """Take in the host's steps, and give the last one's result."""
        steps: list[TrialStep | Failure] | Failure = self.slot.receive(answer)
        self._answer = answer
        self.slot.watchdog.reported()
        self.slot.note_memory()
        return [self._take(step) for step in (steps if isinstance(steps, list) else [steps])][-1]

    def checkpoint(self) -> tuple[Path | None, dict[str, Any]]:
        return self.last.checkpoint, self.last.result

    def tick(self, *, draining: bool) -> None:
        self.slot.watch()
        self._draining = draining
        if self.ended is None and self.checkpoints.has_unsaved_checkpoint and (draining or self._copy_is_due()):
            self.checkpoints.save_progress()
            self._copied = time.monotonic()

    def stop(self) -> Future[Any]:
        self.ended = time.time()
        self.slot.begin("the end of the trial", Timeout("", _STOP_SECONDS))
        return self.slot.finish(self._answer)

    def release(self, answer: Future[Any]) -> tuple[str, ...]:
        """Remove the trial's files and free its slot. Returns the host's warnings."""
        if not self._assignment.is_packed:
            folder, others = self._assignment.folder, folders_of(self._assignment.arguments)
            trash.discard(folder, *(each for each in others if not each.is_relative_to(folder)))
        return self.slot.finished(answer)

    def output(self) -> bytes:
        ending = self.failure and f"{self.failure.traceback or ''}\n{self.failure.summary}\n"
        if self.failure and self.failure.summary in (self.failure.traceback or ""):
            ending = self.failure.traceback
        return read_log(self._assignment.folder / LOG) + (ending or "").encode()

    def _take(self, step: TrialStep | Failure) -> dict[str, Any] | Exception:
        if isinstance(step, Failure):
            self.failure = step
            return TrialFailedError(self.failure.traceback or self.failure.summary)
        if is_echo(step.result):
            return dict(step.result)
        self.last = step
        self.reported.add(step.result)
        self.checkpoints.add(step)
        return with_checkpoint(step.result) if step.checkpoint else dict(step.result)

    def _copy_is_due(self) -> bool:
        return time.monotonic() - self._copied >= self._settings.checkpoint_every

"""One trial on one host, as the driver sees it: its steps, its time limit, and why it ended."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from sweepfleet.base.units import format_duration
from sweepfleet.orchestrator.lanes import tune_adapter
from sweepfleet.orchestrator.lanes.host import LOG, Assignment
from sweepfleet.orchestrator.lanes.host_slot import HostSlot
from sweepfleet.orchestrator.lanes.messages import Fault, InfrastructureFault, Rules, Step
from sweepfleet.orchestrator.lanes.output import read_log
from sweepfleet.orchestrator.lanes.trial_checkpoints import TrialCheckpoints
from sweepfleet.orchestrator.records.models import Failure

_STOP_SECONDS = 60


class TrialFailedError(Exception):
    """Tells Tune, and the user's callbacks, that a trial has failed."""


class LiveTrial:
    def __init__(
        self, rules: Rules, slot: HostSlot, checkpoints: TrialCheckpoints, assignment: Assignment, folders: list[Path]
    ) -> None:
        self.slot, self.checkpoints = slot, checkpoints
        self._rules, self._folders = rules, folders
        self._assignment: Assignment | None = assignment
        self._log = assignment.folder / LOG
        self.started = time.time()
        self.ended: float | None = None
        self.failure: Failure | None = None
        self.loss: InfrastructureFault | None = None
        self.last = Step({})
        self._copied = time.monotonic()
        self._deadline = time.monotonic() + rules.trial_timeout if rules.trial_timeout else None
        self._killed = False
        slot.peak = 0

    @property
    def has_begun(self) -> bool:
        return self._assignment is None

    def step(self, *, draining: bool) -> "ray.ObjectRef[Any]":
        assignment, self._assignment = self._assignment, None
        answer: ray.ObjectRef[Any] = self.slot.host.step.remote(assignment, draining or self._copy_is_due())
        return answer

    def stepped(self, answer: "ray.ObjectRef[Any]") -> dict[str, Any] | Exception:
        try:
            step = ray.get(answer)
        except RayTaskError as error:
            # The result could not be pickled.
            step = Fault.of(error.cause)
        except RayError as error:
            if self._killed:
                limit = format_duration(self._rules.trial_timeout or 0)
                self.failure = Failure.of("Timeout", f"the trial ran for longer than trial_timeout, {limit}")
            else:
                self.loss = self.slot.loss(error)
                self.failure = self.loss.failure
            return TrialFailedError(self.failure.summary)
        self.slot.watch_memory()
        if isinstance(step, Fault):
            self.failure = step.failure
            self.loss = InfrastructureFault(step.failure, step.shortage) if step.shortage else None
            return TrialFailedError(step.failure.traceback)
        if tune_adapter.is_echo(step.result):
            return dict(step.result)
        self.last = step
        self.checkpoints.add(step)
        return tune_adapter.with_checkpoint(step.result) if step.checkpoint else dict(step.result)

    def tick(self, *, draining: bool) -> None:
        self.slot.watch_memory()
        if self._deadline and time.monotonic() > self._deadline and not self._killed:
            self._killed = True
            self.slot.kill()
        if self.ended is None and self.checkpoints.has_unsaved_checkpoint and (draining or self._copy_is_due()):
            self.checkpoints.save_progress()
            self._copied = time.monotonic()

    def stop(self) -> "ray.ObjectRef[Any]":
        self.ended, self._deadline = time.time(), time.monotonic() + _STOP_SECONDS
        answer: ray.ObjectRef[Any] = self.slot.host.finish.remote()
        return answer

    def stopped(self, answer: "ray.ObjectRef[Any]", settle: Callable[["LiveTrial"], None]) -> None:
        """Let `settle` store what is to be kept, then free the slot."""
        try:
            sound = ray.get(answer)
        except RayError:
            sound = False
        try:
            settle(self)
        finally:
            if not sound:
                self.slot.replace()
            for folder in self._folders:
                shutil.rmtree(folder, ignore_errors=True)

    def output(self) -> bytes:
        ending = self.failure and f"{self.failure.traceback or ''}\n{self.failure.summary}\n"
        if self.failure and self.failure.summary in (self.failure.traceback or ""):
            ending = self.failure.traceback
        return read_log(self._log) + (ending or "").encode()

    def _copy_is_due(self) -> bool:
        return time.monotonic() - self._copied >= self._rules.checkpoint_every

"""One trial, as its host sees it: each step gives a result, its score, and the checkpoint that came with it."""

import errno
import math
import shutil
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweepfleet.cache.data import Data
from sweepfleet.orchestrator.fleet.definition import with_data
from sweepfleet.orchestrator.journal.models import TrialProgress, improves
from sweepfleet.orchestrator.lanes.faults import disk_has_no_room
from sweepfleet.orchestrator.lanes.fleet_module import with_own_functions
from sweepfleet.orchestrator.lanes.messages import SweepSettings
from sweepfleet.orchestrator.lanes.scoring import TRAIN_CHECKPOINT, is_last, score_of, with_plain_numbers
from sweepfleet.orchestrator.lanes.tune_adapter import is_echo
from sweepfleet.orchestrator.lanes.tune_adapter.trainable import LiveTrainable

RESUMED = "resumed"

_GATHERING_SECONDS = 1.0


@dataclass(frozen=True)
class Assignment:
    """A trial for a host. `folder` takes its log and temporary files, and the runner removes it."""

    settings: SweepSettings
    arguments: dict[str, Any]
    data: Data
    folder: Path
    resume: TrialProgress | None
    """If it goes on from a checkpoint, that is in the sub-folder RESUMED."""
    uses_ray_train: bool
    limits: Mapping[str, float] | None = None
    """The stop rule of a trial that no Tuner watches. The host applies it, and so need not send each result at once."""
    is_packed: bool = False
    """A small refit starts over after a crash, so its checkpoints can wait. Its files are removed with its visit's."""


@dataclass(frozen=True)
class TrialStep:
    result: dict[str, Any]
    score: float | None = None
    checkpoint: Path | None = None


class HostedTrial:
    def __init__(self, train: Any, assignment: Assignment) -> None:
        self._assignment = assignment
        self._best = assignment.resume.score_with_checkpoint if assignment.resume else None
        self._reports = 0
        self.has_returned = False
        arguments = {**assignment.arguments, "config": with_own_functions(assignment.arguments["config"])}
        self.trainable = LiveTrainable(with_data(train, assignment.data), arguments)
        if assignment.uses_ray_train:
            self.trainable.keep_train_queue_here()
        if resume := assignment.resume:
            self.trainable.restore(assignment.folder / RESUMED, reports=resume.reports, seconds=resume.seconds)

    def steps(self, *, save: bool) -> Iterator[TrialStep]:
        """Run until the runner must hear of a result. A checkpoint never waits, since the next step may crash."""
        limits, deadline = self._assignment.limits, time.monotonic() + _GATHERING_SECONDS
        while True:
            yield (step := self._step(save=save))
            is_urgent = step.checkpoint and not self._assignment.is_packed
            if limits is None or is_urgent or is_last(step.result, limits) or time.monotonic() > deadline:
                return

    def _step(self, *, save: bool) -> TrialStep:
        result, sent_checkpoint = self.trainable.step()
        if is_echo(result):
            self.has_returned = not self.trainable.is_class
            return TrialStep(result)
        result = with_plain_numbers(result)
        self._reports += 1
        settings = self._assignment.settings
        # A final fit is not scored, and its last checkpoint is the model.
        score = None if settings.held_out else score_of(result, settings.metric)
        improved = bool(settings.held_out) or improves(score, self._best, settings.mode)
        if settings.held_out and self.trainable.is_class:
            # A scheduler that gives a class its last step looks only at results with the metric.
            result.setdefault(settings.metric, math.nan)
        self._best = score if improved else self._best
        checkpoint = None
        if sent_checkpoint or (self.trainable.is_class and (improved or save)):
            checkpoint = self.trainable.save()
        elif self._assignment.uses_ray_train and TRAIN_CHECKPOINT in result:
            checkpoint = self._adopt(Path(result[TRAIN_CHECKPOINT]))
        if checkpoint and disk_has_no_room():
            # Some libraries leave a model cut short, and raise nothing.
            raise OSError(errno.ENOSPC, "No space left on device")
        return TrialStep(result, score, checkpoint)

    def _adopt(self, checkpoint: Path) -> Path:
        """The runner removes checkpoints that it no longer needs, so one in the user's own storage is copied first."""
        folder = self._assignment.folder
        if checkpoint.is_relative_to(folder):
            return checkpoint
        return Path(shutil.copytree(checkpoint, folder / f"checkpoint-{self._reports}"))

"""Follows one trial's reports: its score so far, and the two checkpoints that it still needs."""

from dataclasses import dataclass
from pathlib import Path

from sweepfleet.cache.store import MissingFileError
from sweepfleet.orchestrator.journal.attempts import AttemptWriter, download_checkpoint
from sweepfleet.orchestrator.journal.models import Checkpoint, Mode, TrialProgress
from sweepfleet.orchestrator.lanes import trash
from sweepfleet.orchestrator.lanes.hosted_trial import TrialStep
from sweepfleet.orchestrator.lanes.scoring import BestScores, numbers_in


@dataclass
class _KeptCheckpoint:
    local: Path | None
    stored: Checkpoint | None = None


class TrialCheckpoints:
    """Keeps the best checkpoint, for the model, and the latest, to go on from."""

    def __init__(self, writer: AttemptWriter, mode: Mode, progress: TrialProgress) -> None:
        self._writer, self._mode, self.progress = writer, mode, progress
        self._best: _KeptCheckpoint | None = None
        self._latest: _KeptCheckpoint | None = None
        # What an earlier writer stored is left for gc: that writer may yet record it.
        self._uploaded: list[Checkpoint] = []
        self.scores, self.reports = BestScores(), 0

    @property
    def has_unsaved_checkpoint(self) -> bool:
        return self._latest is not None and self._latest.stored is None

    @property
    def has_model(self) -> bool:
        return self._latest is not None

    def resume(self, folder: Path) -> TrialProgress | None:
        """Fetch the checkpoint that an earlier task left. Without one, the trial starts over."""
        progress = self.progress
        if progress.latest is None:
            return None
        try:
            download_checkpoint(self._writer.attempt.store, progress.latest, folder)
        except MissingFileError:
            return None
        self._best = _KeptCheckpoint(None, progress.best) if progress.best else None
        self._latest = _KeptCheckpoint(None, progress.latest)
        self.scores, self.reports = BestScores(progress.score, progress.score_with_checkpoint), progress.reports
        return progress

    def add(self, step: TrialStep) -> None:
        self.reports += 1
        before = self.scores
        self.scores = before.after(step.score, self._mode, has_checkpoint=step.checkpoint is not None)
        if (self.scores.score, self.scores.with_checkpoint) != (before.score, before.with_checkpoint):
            self._update(metrics=numbers_in(step.result))
        if step.checkpoint is None:
            return
        earlier = self._local_folders()
        self._latest = _KeptCheckpoint(step.checkpoint)
        self._update(reports=self.reports, seconds=step.result.get("time_total_s", 0))
        if self.scores.with_checkpoint != before.with_checkpoint:
            self._best = self._latest
        trash.discard(*earlier - self._local_folders())

    def save_progress(self, *, lost: bool = False) -> None:
        self._update(
            best=self._stored(self._best), latest=self._stored(self._latest), losses=self.progress.losses + lost
        )
        self._update(score=self.scores.overall, score_with_checkpoint=self.scores.with_checkpoint)
        self._writer.save_progress(self.progress)
        self.discard_all_but(self.progress.best, self.progress.latest)

    def stored_model(self) -> Checkpoint | None:
        """The checkpoint of the best report that has one or, where no scored report has one, the last."""
        return self._stored(self._best or self._latest)

    def discard_all_but(self, *needed: Checkpoint | None) -> None:
        for checkpoint in [each for each in self._uploaded if each not in needed]:
            self._uploaded.remove(checkpoint)
            self._writer.discard(checkpoint)

    def _local_folders(self) -> set[Path]:
        return {kept.local for kept in (self._best, self._latest) if kept and kept.local}

    def _stored(self, kept: _KeptCheckpoint | None) -> Checkpoint | None:
        if kept and kept.local and not kept.stored:
            kept.stored = self._writer.attempt.save_checkpoint(kept.local)
            self._uploaded.append(kept.stored)
        return kept.stored if kept else None

    def _update(self, **fields: object) -> None:
        self.progress = self.progress.model_copy(update=fields)

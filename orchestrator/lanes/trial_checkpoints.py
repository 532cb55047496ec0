"""Follows one trial's reports: its score so far, and the two checkpoints that it still needs."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from sweepfleet.cache.store import MissingFileError
from sweepfleet.orchestrator.lanes.messages import Resume, Step
from sweepfleet.orchestrator.records.attempts import Attempt, download_checkpoint
from sweepfleet.orchestrator.records.models import Checkpoint, Mode, TrialProgress, improves


@dataclass
class _Kept:
    local: Path | None
    stored: Checkpoint | None = None


class TrialCheckpoints:
    """Keeps the best checkpoint, for the model, and the latest, to go on from."""

    def __init__(self, attempt: Attempt, mode: Mode, progress: TrialProgress) -> None:
        self._attempt, self._mode = attempt, mode
        self._saved = self._progress = progress
        self._best = _Kept(None, progress.best) if progress.best else None
        self._latest: _Kept | None = None
        self.reports = progress.reports

    @property
    def score(self) -> float | None:
        """The best finite report. Where some reports carry a checkpoint, the best of those."""
        with_checkpoint = self._progress.score_with_checkpoint
        return self._progress.score if with_checkpoint is None else with_checkpoint

    @property
    def losses(self) -> int:
        return self._progress.losses

    @property
    def has_unsaved_checkpoint(self) -> bool:
        return self._latest is not None and self._latest.stored is None

    def resume(self, folder: Path) -> Resume | None:
        """Fetch the checkpoint that an earlier stay left. Without one, the trial starts over."""
        progress = self._progress
        if progress.latest:
            try:
                download_checkpoint(self._attempt.store, progress.latest, folder)
            except MissingFileError:
                pass
            else:
                self._latest = self._best if progress.best == progress.latest else _Kept(None, progress.latest)
                return Resume(folder, progress.reports, progress.seconds, self.score)
        self._progress = TrialProgress(**progress.model_dump(include={"point", "origin", "number", "losses"}))
        self._best, self.reports = None, 0
        return None

    def add(self, step: Step) -> None:
        self.reports += 1
        if improves(step.score, self._progress.score, self._mode):
            self._update(score=step.score)
        if step.checkpoint is None:
            return
        earlier = (self._best, self._latest)
        self._latest = _Kept(step.checkpoint)
        self._update(reports=self.reports, seconds=step.result.get("time_total_s", 0))
        if improves(step.score, self._progress.score_with_checkpoint, self._mode):
            self._best = self._latest
            self._update(score_with_checkpoint=step.score)
        needed = {kept.local for kept in (self._best, self._latest) if kept}
        for folder in {kept.local for kept in earlier if kept} - needed:
            if folder:
                shutil.rmtree(folder, ignore_errors=True)

    def save_progress(self, *, lost: bool = False) -> None:
        self._update(best=self.stored_best(), latest=self._stored(self._latest), losses=self.losses + lost)
        self._attempt.save_progress(self._progress)
        self._drop_saved(keep=(self._progress.best, self._progress.latest))
        self._saved = self._progress

    def stored_best(self) -> Checkpoint | None:
        return self._stored(self._best)

    def drop_progress(self, keep: Checkpoint | None) -> None:
        """Once the trial is recorded, nothing has to go on from it."""
        self._attempt.drop_progress(self._saved.number)
        self._drop_saved(keep=(keep,))

    def _drop_saved(self, keep: tuple[Checkpoint | None, ...]) -> None:
        for checkpoint in (self._saved.best, self._saved.latest):
            if checkpoint and checkpoint not in keep:
                self._attempt.store.delete_tree(checkpoint.folder)

    def _stored(self, kept: _Kept | None) -> Checkpoint | None:
        if kept and kept.local and not kept.stored:
            kept.stored = self._attempt.save_checkpoint(kept.local)
        return kept.stored if kept else None

    def _update(self, **fields: object) -> None:
        self._progress = self._progress.model_copy(update=fields)

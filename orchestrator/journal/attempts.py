"""One attempt at a sweep, as files in the store: how it started, its trials as they end, and its results."""

import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import xxhash

from sweepfleet.base.record import Record
from sweepfleet.cache.model import SAVED_FILE
from sweepfleet.cache.store import Blob, Store, StoreError
from sweepfleet.orchestrator.journal.models import AttemptResult, AttemptStart, Checkpoint, Trial, TrialProgress


@dataclass(frozen=True)
class Attempt:
    store: Store
    folder: str

    def start(self) -> AttemptStart | None:
        return self.store.read(f"{self.folder}/opening.json", AttemptStart)

    def open(self, start: AttemptStart) -> AttemptStart:
        """Record how the attempt starts, or give what was recorded first."""
        return start if self.store.create(f"{self.folder}/opening.json", start) else self.start() or start

    def writer(self) -> "AttemptWriter":
        return AttemptWriter(self)

    def trials(self) -> list[Trial]:
        return sorted(self.store.read_folder(f"{self.folder}/trials", Trial), key=lambda trial: trial.number)

    def count_trials(self) -> int:
        return len(self.store.numbers(f"{self.folder}/trials"))

    def count_scored(self) -> int:
        return sum(trial.score is not None for trial in self.store.read_folder(f"{self.folder}/trials", Trial, []))

    def progress(self) -> list[TrialProgress]:
        return sorted(self.store.read_folder(f"{self.folder}/progress", TrialProgress), key=lambda trial: trial.number)

    def result(self) -> AttemptResult | None:
        """Give the latest."""
        trials = max(self.store.numbers(f"{self.folder}/conclusions"), default=None)
        return None if trials is None else self.store.read(self.result_path(trials), AttemptResult)

    def results(self) -> list[AttemptResult]:
        return self.store.read_folder(f"{self.folder}/conclusions", AttemptResult)

    def result_path(self, trials: int) -> str:
        return f"{self.folder}/conclusions/{trials}.json"

    def finish(self, result: AttemptResult) -> AttemptResult:
        path = self.result_path(len(result.trials))
        if self.store.create(path, result) or not (earlier := self.store.read(path, AttemptResult)):
            return result
        # A top-up that found nothing more to run must say why, or every later batch would try it again.
        amended = earlier.model_copy(update={"ending": result.ending, "patience": result.patience})
        self.store.replace(path, amended)
        return amended

    def save_log(self, name: str, output: bytes) -> str | None:
        if not output:
            return None
        path = f"{self.folder}/logs/{name}.log"
        self.store.replace(path, output, durable=False)
        return path

    def save_checkpoint(self, local: Path) -> Checkpoint:
        return checkpoint_of(local, f"{self.folder}/checkpoints/{uuid.uuid4().hex}", self.store.upload)

    def keep_saved(self, local: Path) -> Checkpoint:
        """Keep what `data.save` was given among the checkpoints, since `gc` soon takes the prepared value."""
        content = local.read_bytes()
        folder = f"{self.folder}/checkpoints/saved-{(checksum := xxhash.xxh3_128_hexdigest(content))}"
        blob = Blob(path=f"{folder}/{SAVED_FILE}", size=len(content), checksum=checksum)
        if not self.store.exists(blob.path):
            self.store.replace(blob.path, content)
        return Checkpoint(folder=folder, files={SAVED_FILE: blob})


def checkpoint_of(local: Path, folder: str, upload: Callable[[Path, str], Blob]) -> Checkpoint:
    tree = [(Path(top).relative_to(local), folders, files) for top, folders, files in os.walk(local, followlinks=True)]
    names = sorted((parent / name).as_posix() for parent, _, files in tree for name in files)
    return Checkpoint(
        folder=folder,
        files={name: upload(local / name, f"{folder}/{name}") for name in names if (local / name).is_file()},
        empty_folders=tuple(parent.as_posix() for parent, folders, files in tree[1:] if not folders + files),
    )


class _Generation(Record, frozen=True):
    writer: str


class AttemptWriter:
    """Writes an attempt's trials. A writer of a later generation displaces it, as when a stalled batch loses its lease.

    Make the writer before reading the attempt, and discard a checkpoint only after the record that frees it is written.
    If the writer is not displaced by then, every successor will read that record, however long the deletion stalls.
    """

    def __init__(self, attempt: Attempt) -> None:
        self.attempt, self._store = attempt, attempt.store
        self._generation, mark = 1, _Generation(writer=uuid.uuid4().hex)
        while not self._store.create(self._path("turns", self._generation), mark, durable=False):
            self._generation += 1

    def is_displaced(self) -> bool:
        return self._store.exists(self._path("turns", self._generation + 1))

    def record(self, trial: Trial) -> bool:
        """False means that someone else has taken the sweep over."""
        recorded = not self.is_displaced() and self._store.create(self._path("trials", trial.number), trial)
        if recorded:
            self._store.delete(self._path("progress", trial.number))
        return recorded

    def save_progress(self, progress: TrialProgress) -> None:
        if not self.is_displaced():
            self._store.replace(self._path("progress", progress.number), progress)

    def discard(self, checkpoint: Checkpoint) -> None:
        if not self.is_displaced():
            self._store.delete_tree(checkpoint.folder)

    def _path(self, kind: str, number: int) -> str:
        return f"{self.attempt.folder}/{kind}/{number}.json"


class Files(Protocol):
    def download(self, blob: Blob, local: Path) -> None: ...


def download_checkpoint(store: Files, checkpoint: Checkpoint, folder: Path) -> None:
    """Copy a checkpoint into a folder. A file there is replaced only by a whole, checked copy."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in (*checkpoint.files, *checkpoint.empty_folders):
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise StoreError(f"The record of {checkpoint.folder} is damaged: it names the file {name}.")
    for name in checkpoint.empty_folders:
        (folder / name).mkdir(parents=True, exist_ok=True)
    for name, blob in checkpoint.files.items():
        file = folder / name
        if "/" in name:
            file.parent.mkdir(parents=True, exist_ok=True)
        partial = file.with_name(f".{uuid.uuid4().hex}")
        try:
            store.download(blob, partial)
            partial.replace(file)
        except BaseException:
            partial.unlink(missing_ok=True)
            raise

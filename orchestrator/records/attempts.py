"""One attempt at a sweep, as files in the store: its opening, its trials as they end, and its conclusions."""

import uuid
from dataclasses import dataclass
from pathlib import Path

from sweepfleet.cache.store import Store, StoreError
from sweepfleet.orchestrator.records.models import Checkpoint, Conclusion, Opening, Trial, TrialProgress


@dataclass(frozen=True)
class Attempt:
    store: Store
    folder: str

    @property
    def number(self) -> int:
        return int(self.folder.rpartition("/")[2])

    def opening(self) -> Opening | None:
        return self.store.read(f"{self.folder}/opening.json", Opening)

    def open(self, opening: Opening) -> Opening:
        """Commit an opening, or give the one that was committed first."""
        return opening if self.store.create(f"{self.folder}/opening.json", opening) else self.opening() or opening

    def trials(self) -> list[Trial]:
        return sorted(self.store.read_folder(f"{self.folder}/trials", Trial), key=lambda trial: trial.number)

    def count_trials(self) -> int:
        return len(self.store.numbers(f"{self.folder}/trials"))

    def record(self, trial: Trial) -> bool:
        """False means that someone else has taken the sweep over and recorded this number."""
        return self.store.create(f"{self.folder}/trials/{trial.number}.json", trial)

    def progress(self) -> list[TrialProgress]:
        return sorted(self.store.read_folder(f"{self.folder}/progress", TrialProgress), key=lambda trial: trial.number)

    def save_progress(self, progress: TrialProgress) -> None:
        self.store.replace(f"{self.folder}/progress/{progress.number}.json", progress)

    def drop_progress(self, number: int) -> None:
        self.store.delete(f"{self.folder}/progress/{number}.json")

    def conclusion(self, trials: int | None = None) -> Conclusion | None:
        """Give the conclusion at so many trials, or the latest."""
        if trials is None:
            trials = max(self.store.numbers(f"{self.folder}/conclusions"), default=None)
        return None if trials is None else self.store.read(self.conclusion_path(trials), Conclusion)

    def conclusions(self) -> list[Conclusion]:
        return self.store.read_folder(f"{self.folder}/conclusions", Conclusion)

    def conclusion_path(self, trials: int) -> str:
        return f"{self.folder}/conclusions/{trials}.json"

    def conclude(self, conclusion: Conclusion) -> Conclusion:
        count = len(conclusion.trials)
        created = self.store.create(self.conclusion_path(count), conclusion)
        return conclusion if created else self.conclusion(count) or conclusion

    def save_log(self, name: str, output: bytes) -> str | None:
        if not output:
            return None
        path = f"{self.folder}/logs/{name}.log"
        self.store.replace(path, output, durable=False)
        return path

    def save_checkpoint(self, local: Path) -> Checkpoint:
        folder = f"{self.folder}/checkpoints/{uuid.uuid4().hex}"
        names = sorted(file.relative_to(local).as_posix() for file in local.rglob("*") if file.is_file())
        return Checkpoint(
            folder=folder, files={name: self.store.upload(local / name, f"{folder}/{name}") for name in names}
        )


def download_checkpoint(store: Store, checkpoint: Checkpoint, folder: Path) -> None:
    """Copy a checkpoint into a folder. A file there is replaced only by a whole, checked copy."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, blob in checkpoint.files.items():
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise StoreError(f"The record of {store.locate(checkpoint.folder)} is damaged: it names the file {name}.")
        file = folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        partial = file.with_name(f".{uuid.uuid4().hex}")
        try:
            store.download(blob, partial)
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)

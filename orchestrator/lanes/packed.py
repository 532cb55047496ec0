"""Where a block's small refits leave their files: checkpoints in packs, and all output in one log.

Such a refit has no attempt in the store. Its record in the journal is all there is, and after a kill it runs again.
"""

import threading
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from sweepfleet.cache.model import SAVED_FILE
from sweepfleet.cache.store import Blob, Store, local_disk
from sweepfleet.cache.store.packs import MAX_PACK_BYTES, MAX_PART_BYTES, Packer
from sweepfleet.orchestrator.journal.attempts import Attempt, AttemptWriter, checkpoint_of
from sweepfleet.orchestrator.journal.models import AttemptResult, AttemptStart, Checkpoint, Trial, TrialProgress


class BlockFiles:
    """Nothing that it gives may be published before `flush`, which another thread may call."""

    def __init__(self, store: Store, models: str, logs: str) -> None:
        self.store, self._models, self._logs = store, models, logs
        self._packer, self._lock = Packer(store, models), threading.Lock()
        self._log_path, self._log = self._new_log()
        self._parts: dict[str, bytes] = {}

    def begin_visit(self) -> None:
        self._parts.clear()

    def save_checkpoint(self, local: Path) -> Checkpoint:
        return checkpoint_of(local, f"{self._models}/{uuid.uuid4().hex}", self._save)

    def save_as(self, file: Path, name: str) -> Checkpoint:
        folder = f"{self._models}/{uuid.uuid4().hex}"
        return Checkpoint(folder=folder, files={name: self._save(file, f"{folder}/{name}")})

    def download(self, blob: Blob, local: Path) -> None:
        """A model that this visit has trained is still on the node."""
        if (content := self._parts.get(blob.checksum)) is None:
            self.store.download(blob, local)
            return
        with local_disk(local):
            local.write_bytes(content)

    def save_log(self, heading: str, output: bytes) -> str:
        with self._lock:
            if len(self._log) > MAX_PACK_BYTES:
                self._flush_log()
            self._log += b"==== %s\n%s\n" % (heading.encode(errors="backslashreplace"), output)
            return self._log_path

    def flush(self) -> None:
        with self._lock:
            self._packer.flush()
            self._flush_log()

    def _save(self, file: Path, path: str) -> Blob:
        if file.stat().st_size > MAX_PART_BYTES:
            return self.store.upload(file, path)
        with self._lock:
            blob = self._packer.add(content := file.read_bytes())
        self._parts[blob.checksum] = content
        return blob

    def _flush_log(self) -> None:
        if self._log:
            self.store.replace(self._log_path, bytes(self._log), durable=False)
            self._log_path, self._log = self._new_log()

    def _new_log(self) -> tuple[str, bytearray]:
        return f"{self._logs}/{uuid.uuid4().hex}.log", bytearray()


@dataclass(frozen=True)
class PackedAttempt(Attempt):
    """An attempt of one trial that keeps its records in memory. Its `folder` is only a name."""

    files: BlockFiles
    label: str
    recorded: list[Trial] = field(default_factory=list)

    def open(self, start: AttemptStart) -> AttemptStart:
        return start

    def writer(self) -> AttemptWriter:
        return _InMemory(self)

    def trials(self) -> list[Trial]:
        return list(self.recorded)

    def count_scored(self) -> int:
        return 0

    def progress(self) -> list[TrialProgress]:
        return []

    def finish(self, result: AttemptResult) -> AttemptResult:
        return result

    def save_log(self, name: str, output: bytes) -> str | None:
        return self.files.save_log(f"{self.label}: {name}", output) if output else None

    def save_checkpoint(self, local: Path) -> Checkpoint:
        return self.files.save_checkpoint(local)

    def keep_saved(self, local: Path) -> Checkpoint:
        return self.files.save_as(local, SAVED_FILE)


class _InMemory(AttemptWriter):
    attempt: PackedAttempt

    def __init__(self, attempt: PackedAttempt) -> None:
        self.attempt = attempt

    def is_displaced(self) -> bool:
        return False

    def record(self, trial: Trial) -> bool:
        self.attempt.recorded.append(trial)
        return True

    def save_progress(self, progress: TrialProgress) -> None:
        pass

    def discard(self, checkpoint: Checkpoint) -> None:
        """`gc` frees what no commit names."""

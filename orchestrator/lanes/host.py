"""The host: a warm actor that holds one trial's CPUs and GPU, and runs trials one after another."""

import multiprocessing.util
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from sweepfleet.base.importing import lasting_imports
from sweepfleet.cache import prepared
from sweepfleet.cache.data import Data
from sweepfleet.cache.store import Blob, Store, StoreError
from sweepfleet.orchestrator.fleet.definition import with_data
from sweepfleet.orchestrator.lanes import tune_adapter
from sweepfleet.orchestrator.lanes.health import Health
from sweepfleet.orchestrator.lanes.messages import Fault, Resume, Rules, Step, finite
from sweepfleet.orchestrator.lanes.output import captured
from sweepfleet.orchestrator.lanes.shipping import Delivered
from sweepfleet.orchestrator.records.models import improves

LOG = "output.log"

_MIN_ALLOWED_GROWTH = 512 * 2**20
_TRAIN_CHECKPOINT = "checkpoint_path"


@dataclass(frozen=True)
class Assignment:
    """A trial for a host. `folder` takes its log and temporary files, and the driver removes it."""

    arguments: dict[str, Any]
    data: Data
    folder: Path
    resume: Resume | None
    uses_ray_train: bool


class Host:
    def __init__(self, rules: Rules, code: Delivered, staging: Path) -> None:
        self._rules, self._code = rules, code
        self._trial: _HostedTrial | None = None
        self._surroundings = ExitStack()
        tune_adapter.keep_staging_in(staging)

    @lasting_imports()
    def load(self, payload: bytes, memory: int) -> int | Fault:
        """Import the user's code and warm up. Returns this process's id."""
        self._code.install()
        try:
            self._train, self._prepare = self._code.load(payload, lend_classes=True)
        except Exception as error:
            return Fault.of(error)
        if torch := sys.modules.get("torch"):
            # Torch imports its compiler, for a second or two, when the first optimizer is made.
            torch.optim.SGD([torch.zeros(1, requires_grad=True)])
            if ray.get_gpu_ids() and torch.cuda.is_available():
                torch.zeros(1, device="cuda")
        # This folder is made once per process, so it must not be made inside a trial's.
        multiprocessing.util.get_temp_dir()
        self._health = Health(max(_MIN_ALLOWED_GROWTH, memory // 2))
        return os.getpid()

    def prepare(self, data: Data, folder: Path, store: Store, key: str) -> Blob | Fault:
        with _inside(folder):
            try:
                return prepared.write(store, key, self._prepare(data))
            except StoreError:
                raise
            except (Exception, SystemExit) as error:
                return Fault.of(error)

    def step(self, assignment: Assignment | None, save: bool) -> Step | Fault:
        """Run to the trial's next result. The first call of a trial brings its assignment."""
        try:
            if assignment:
                self._surroundings.enter_context(_inside(assignment.folder))
                self._trial = _HostedTrial(self._train, self._rules, assignment)
            assert self._trial is not None
            return self._trial.step(save=save)
        except (Exception, SystemExit) as error:
            return Fault.of(error)

    def finish(self) -> bool:
        """End the trial, if there is one. Returns whether this host is fit for another."""
        trial, self._trial = self._trial, None
        with self._surroundings:
            try:
                stopped = trial is None or trial.hosted.stop()
            except Exception as error:
                print(Fault.of(error).failure.traceback, file=sys.stderr)
                stopped = False
        del trial
        return stopped and self._health.is_sound()


class _HostedTrial:
    def __init__(self, train: Any, rules: Rules, assignment: Assignment) -> None:
        self._rules, self._assignment = rules, assignment
        self._best = assignment.resume.score if assignment.resume else None
        self._reports = 0
        self.hosted = tune_adapter.Hosted(with_data(train, assignment.data), assignment.arguments)
        if resume := assignment.resume:
            self.hosted.restore(resume.checkpoint, reports=resume.reports, seconds=resume.seconds)

    def step(self, *, save: bool) -> Step:
        result, sent_checkpoint = self.hosted.step()
        if tune_adapter.is_echo(result):
            return Step(result)
        self._reports += 1
        score = finite(tune_adapter.lookup(result, self._rules.metric))
        improved = improves(score, self._best, self._rules.mode)
        self._best = score if improved else self._best
        if sent_checkpoint or (self.hosted.is_class and (improved or save)):
            return Step(result, score, self.hosted.save())
        if self._assignment.uses_ray_train and _TRAIN_CHECKPOINT in result:
            return Step(result, score, self._adopt(Path(result[_TRAIN_CHECKPOINT])))
        return Step(result, score)

    def _adopt(self, checkpoint: Path) -> Path:
        """The driver removes checkpoints that it no longer needs, so one in the user's own storage is copied first."""
        folder = self._assignment.folder
        if checkpoint.is_relative_to(folder):
            return checkpoint
        return Path(shutil.copytree(checkpoint, folder / f"checkpoint-{self._reports}"))


@contextmanager
def _inside(folder: Path) -> Iterator[None]:
    """Send output and temporary files to `folder`, and leave no trace of it in this process."""
    directory, temporary = Path.cwd(), tempfile.tempdir
    (folder / "tmp").mkdir(parents=True, exist_ok=True)
    tempfile.tempdir = str(folder / "tmp")
    try:
        with captured(folder / LOG):
            yield
    finally:
        tempfile.tempdir = temporary
        os.chdir(directory)

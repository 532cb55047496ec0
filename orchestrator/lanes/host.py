"""The host: a warm actor that holds one trial's CPUs and GPU, and runs the user's code, one piece after another."""

import faulthandler
import multiprocessing.util
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import ray

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.cache.store import StoreError
from sweepfleet.orchestrator.journal.models import Failure
from sweepfleet.orchestrator.lanes.faults import classify, failure_of
from sweepfleet.orchestrator.lanes.fresh_start import FreshStart
from sweepfleet.orchestrator.lanes.gpus import HostGpu
from sweepfleet.orchestrator.lanes.health import Health
from sweepfleet.orchestrator.lanes.host_line import HostEnd
from sweepfleet.orchestrator.lanes.hosted_trial import Assignment, HostedTrial, TrialStep
from sweepfleet.orchestrator.lanes.openmp import end_pools_before_forks
from sweepfleet.orchestrator.lanes.output import captured
from sweepfleet.orchestrator.lanes.shipping import Delivered
from sweepfleet.orchestrator.lanes.tune_adapter.trainable import keep_staging_in, spare_trainables_their_imports

LOG = "output.log"
SHOW_STACKS = signal.SIGQUIT

_MIN_ALLOWED_GROWTH = 512 * 2**20

# The fleet's functions, by the names of their arguments, such as "train".
UserCode: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True)
class HostReport:
    sound: bool
    """Whether the host is fit to be used again."""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class HostAnswer:
    value: Any
    report: HostReport | None = None
    """Without one, the runner must still call `finish`."""


class Host:
    """`finish` follows each call and each trial.

    Once the user's function has returned, the host runs `finish` unasked, which saves a call. The first time it does
    not: should the reset crash, the work is then done again on a new host, and its result arrives.
    """

    def __init__(self, code: Delivered, staging: Path) -> None:
        self._code = code
        self._trial: HostedTrial | None = None
        self._surroundings = ExitStack()
        self._trial_is_well = self._has_been_reset = False
        keep_staging_in(staging)
        spare_trainables_their_imports()
        end_pools_before_forks()
        faulthandler.register(SHOW_STACKS, file=2)
        # By default it lies in the temporary folder, which is a trial's own. The staging folder's parent is the lane's.
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(staging.with_name("inductor")))

    def load(self, payload: bytes, memory: int) -> tuple[int, list[str], str] | Failure:
        """Import the user's code and warm up. Returns this process's id, its GPUs, and where it listens."""
        self._code.install()
        try:
            self._fresh: FreshStart[UserCode] = FreshStart(*self._code.loader(payload), self._warm_up)
        except SweepfleetError as error:
            return Failure.of("", str(error))
        except Exception as error:
            return failure_of(error)
        self._health = Health(max(_MIN_ALLOWED_GROWTH, memory // 2))
        self._line = HostEnd()
        return os.getpid(), [str(each) for each in ray.get_gpu_ids()], self._line.address

    def serve(self) -> None:
        """An answer may be impossible to pickle, or a task's folder to make."""
        self._line.serve(self, lambda error: HostAnswer(error if isinstance(error, StoreError) else classify(error)))

    def call(self, function: Callable[[UserCode], object], folder: Path) -> HostAnswer:
        """Give what the function returns or, if it raises, a Failure."""
        self._surroundings.enter_context(_inside(folder))
        try:
            value = function(self._fresh.code)
        except StoreError:
            raise
        except (Exception, SystemExit) as error:
            value = classify(error)
        return HostAnswer(value, self.finish().report if self._has_been_reset else None)

    def step(self, assignment: Assignment | None, save: bool) -> HostAnswer:
        """Run to the trial's next result, or further. The first call of a trial brings its assignment."""
        steps: list[TrialStep | Failure] = []
        try:
            if assignment:
                self._surroundings.enter_context(_inside(assignment.folder))
                self._gpu.begin_task()
                self._trial = HostedTrial(self._fresh.code["train"], assignment)
            assert self._trial is not None
            self._trial_is_well = True
            for step in self._trial.steps(save=save):
                steps.append(step)
        except (Exception, SystemExit) as error:
            self._trial_is_well = False
            steps.append(classify(error))
        has_returned = self._trial_is_well and self._trial is not None and self._trial.has_returned
        return HostAnswer(steps, self.finish().report if has_returned and self._has_been_reset else None)

    def finish(self) -> HostAnswer:
        trial, self._trial = self._trial, None
        with self._surroundings:
            try:
                stopped = trial is None or trial.trainable.stop()
            except Exception as error:
                print(failure_of(error).traceback, file=sys.stderr)
                stopped = False
        warnings = self._gpu.warnings() if trial and self._trial_is_well else []
        del trial
        sound = stopped and self._health.is_sound() and self._fresh.renew() and self._gpu.is_clean()
        self._has_been_reset = True
        return HostAnswer(None, HostReport(sound, tuple(warnings)))

    def _warm_up(self) -> None:
        if torch := sys.modules.get("torch"):
            # Torch imports its compiler, for a second or two, when the first optimizer is made.
            torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        self._gpu = HostGpu(held=bool(ray.get_gpu_ids()))
        # This folder is made once per process, so it must not be made inside a trial's.
        multiprocessing.util.get_temp_dir()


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

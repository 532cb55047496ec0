"""The two kinds of fault: the user's code raised, or the machine failed."""

import re
import shutil
import socket
import tempfile
from pathlib import Path
from typing import Literal

from sweepfleet.base.errors import Skip
from sweepfleet.cache.decimals import decimal_hint
from sweepfleet.orchestrator.fleet.project import user_traceback
from sweepfleet.orchestrator.journal.models import Failure
from sweepfleet.orchestrator.lanes.gpus import is_out_of_gpu_memory

Shortage = Literal["memory", "gpu", "disk"]
SKIP = "sweepfleet.Skip"

# As C libraries and torch word it. They raise no OSError.
_DISK_FULL = re.compile(r"no space left on device|disk quota|disk is full|failed writing file|unexpected pos \d+", re.I)
_NO_ROOM_BYTES = 2**20


class InfrastructureFault(Failure, frozen=True):
    """A failure that is the machine's, and so is worth another try."""

    shortage: Shortage | None = None


class FailureError(Exception):
    """Ends a task with the Failure that is its one argument."""


def failure_of(error: BaseException) -> Failure:
    message = str(error)
    if message.startswith("No trial resources are available"):
        # Tune's own advice is a setting that a fleet does not have.
        message = f'{message.partition(". ")[0]}. Declare it: Resources(actors_per_trial=[{{"cpu": 1}}]).'
    message += decimal_hint(f"{type(error).__name__}: {message}")
    return Failure.of(type(error).__name__, message, user_traceback(error))


def classify(error: BaseException) -> Failure:
    """Say whether an exception in the user's code is its own fault, or a shortage on the machine."""
    if isinstance(error, Skip):
        return Failure.of(SKIP, str(error) or "prepare raised Skip")
    failure = failure_of(error)
    if _is_disk_full(error):
        fix = "Free some, lower limits.node_cache, or set cluster.node_dir to a larger disk."
        message = f"the disk of node {socket.gethostname()} has no space left ({failure.summary:.300}). {fix}"
        return InfrastructureFault.of("Disk full", message, failure.traceback, shortage="disk")
    if isinstance(error, MemoryError) or "DefaultCPUAllocator: can't allocate memory" in str(error):
        return InfrastructureFault(**dict(failure), shortage="memory")
    if is_out_of_gpu_memory(str(error)):
        return InfrastructureFault(**dict(failure), shortage="gpu")
    return failure


def _is_disk_full(error: BaseException) -> bool:
    """A library may word it in any way, or fail later on a file that was cut short, so the disk is asked too."""
    cause: BaseException | None = error
    while cause:
        if _DISK_FULL.search(str(cause)):
            return True
        cause = cause.__cause__ or cause.__context__
    return disk_has_no_room()


def disk_has_no_room(folder: Path | None = None) -> bool:
    """By default, ask the disk of this process's temporary files, which in a host are the task's."""
    try:
        return shutil.disk_usage(folder or tempfile.gettempdir()).free < _NO_ROOM_BYTES
    except OSError:
        return False

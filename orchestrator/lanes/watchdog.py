"""Decides when a call on a host has hung: it is past the fleet's timeout or, with none, has long been idle."""

import subprocess
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil

from sweepfleet.base.units import format_duration

IDLE_SECONDS = 30 * 60.0
MARK = "SWEEPFLEET_HOST"

_LOOKS = 10
# A process of Ray's that only waits uses about 1% of a core.
_BUSY_SHARE = 0.04


@dataclass(frozen=True)
class Timeout:
    setting: str
    """The argument of `Fleet` that sets it."""
    seconds: float | None = None


class Watchdog:
    """Watches one call at a time, from outside the host. Until a call has been silent for a while, it costs nothing."""

    def __init__(self, idle_seconds: float, *, has_gpu: bool) -> None:
        self._idle_seconds, self._has_gpu, self._mark = idle_seconds, has_gpu, uuid.uuid4().hex
        self.host: psutil.Process | None = None
        self.gpus: Sequence[str] = ()
        """The host's GPUs. Ray Train chooses its own, and then all of the node's count."""
        self.begin("the host", Timeout(""))

    def environment(self) -> dict[str, str]:
        """The host's actors and Ray Train workers are no children of it, but they inherit these variables."""
        # Without SPT_NOENV, Ray writes a process's title over the variables that other processes can read.
        return {MARK: self._mark, "SPT_NOENV": "1"}

    def begin(self, call: str, timeout: Timeout) -> None:
        self._call, self._timeout, self._began = call, timeout, time.monotonic()
        self.reported()

    def reported(self) -> None:
        self._looked, self._idle_looks = time.monotonic(), 0
        self._cpu: dict[psutil.Process, float] | None = None

    def objection(self) -> str | None:
        """Say why the call must end, if it must."""
        call, setting = self._call, self._timeout.setting
        if limit := self._timeout.seconds:
            if time.monotonic() - self._began <= limit:
                return None
            return f"{call} ran for longer than {setting}, {format_duration(limit)}. Raise that, or see where it hangs."
        if time.monotonic() - self._looked >= self._idle_seconds / _LOOKS:
            # Looks are counted, and not seconds, so a machine that was suspended fails no call.
            self._idle_looks = 0 if self._is_working() else self._idle_looks + 1
        if self._idle_looks < _LOOKS:
            return None
        fix = f" See where it hangs or, if it must wait so long, set {setting}." if setting else ""
        return f"{call} used no CPU or GPU and reported nothing for {format_duration(self._idle_seconds)}.{fix}"

    def _is_working(self) -> bool:
        before, self._cpu = self._cpu, _cpu_seconds(self.host, self._mark)
        enough, self._looked = _BUSY_SHARE * (time.monotonic() - self._looked), time.monotonic()
        if before is not None and any(used - before.get(each, 0) > enough for each, used in self._cpu.items()):
            return True
        return self._has_gpu and _gpu_is_busy(self.gpus)


def _cpu_seconds(host: psutil.Process | None, mark: str) -> dict[psutil.Process, float]:
    """Give the CPU time of the host, the marked processes and all their descendants, with that of ended children."""
    processes, used = set(), {}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process not in processes and (process == host or process.environ().get(MARK) == mark):
                processes |= {process, *process.children(recursive=True)}
    for process in processes:
        with suppress(psutil.Error):
            used[process] = sum(process.cpu_times()[:4])
    return used


def _gpu_is_busy(gpus: Sequence[str]) -> bool:
    """The whole device is asked, since in a container its driver knows the processes by other ids."""
    command = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    command += [f"--id={','.join(gpus)}"] if gpus else []
    try:
        shares = subprocess.run(command, capture_output=True, text=True, timeout=10, check=False).stdout.split()
    except (OSError, subprocess.TimeoutExpired):
        return False
    return any(share.isdecimal() and int(share) for share in shares)

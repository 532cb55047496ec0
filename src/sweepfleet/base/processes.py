"""Names a process so that another one on the same machine can tell that it has died."""

import functools
import os
import socket
from pathlib import Path

import psutil

from sweepfleet.base.record import Record
from sweepfleet.base.values import key_of


class Process(Record, frozen=True):
    machine: str
    pid: int
    born: float

    @classmethod
    def current(cls) -> "Process":
        return cls(machine=_machine(), pid=os.getpid(), born=_born(psutil.Process()))

    def known_dead(self) -> bool:
        """False for a live process, and for any process on another machine."""
        if self.machine != _machine():
            return False
        try:
            process = psutil.Process(self.pid)
            return process.status() == psutil.STATUS_ZOMBIE or abs(_born(process) - self.born) > 2
        except psutil.NoSuchProcess:
            return True
        except psutil.AccessDenied:
            return False


def _born(process: psutil.Process) -> float:
    """Seconds from boot, which a change of the clock leaves alone. It tells a reused pid from the original."""
    return process.create_time() - psutil.boot_time()


@functools.cache
def _machine() -> str:
    """A name for the set of processes whose pids this one can see. Containers on one host differ in it."""
    try:
        return key_of(Path("/proc/sys/kernel/random/boot_id").read_text(), str(Path("/proc/self/ns/pid").readlink()))
    except OSError:
        return key_of(socket.gethostname(), psutil.boot_time())

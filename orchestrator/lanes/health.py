"""Tells when a long-lived process should be replaced because its memory has grown."""

import ctypes
import gc
from contextlib import suppress

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def private_memory(process: psutil.Process) -> int:
    """A process's memory without its mapped files, which the trials of a node share."""
    memory = process.memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


class Health:
    """Made once a process is warm, so that its libraries do not count as growth."""

    def __init__(self, allowed_growth: int) -> None:
        # The collector then skips the libraries' objects, and a collection after each trial takes milliseconds.
        gc.collect()
        gc.freeze()
        with suppress(OSError, AttributeError):
            # Otherwise glibc gives each task's memory back, and the next task faults it in again, page by page.
            ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
            ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
        self._process = psutil.Process()
        self._ceiling = private_memory(self._process) + allowed_growth

    def is_sound(self) -> bool:
        if private_memory(self._process) <= self._ceiling:
            return True
        gc.collect()
        with suppress(OSError, AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
        return private_memory(self._process) <= self._ceiling

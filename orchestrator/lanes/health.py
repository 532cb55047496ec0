"""Tells when a long-lived process should be replaced because its memory has grown."""

import gc

import psutil

from sweepfleet.base import allocator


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
        allocator.keep_freed_memory()
        self._process = psutil.Process()
        self._ceiling = private_memory(self._process) + allowed_growth

    def is_sound(self) -> bool:
        if private_memory(self._process) <= self._ceiling:
            return True
        gc.collect()
        allocator.release_freed_memory()
        return private_memory(self._process) <= self._ceiling

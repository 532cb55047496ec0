"""Tells when a long-lived process should be replaced: its memory has grown, or its GPU state is spoilt."""

import ctypes
import gc
import sys
from contextlib import suppress

import psutil

_MAX_GPU_LEFTOVER = 256 * 2**20


def private_memory(pid: int | None = None) -> int:
    """A process's memory without its mapped files, which the trials of a node share."""
    memory = psutil.Process(pid).memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


class Health:
    """Made once a process is warm, so that its libraries do not count as growth."""

    def __init__(self, allowed_growth: int) -> None:
        # The collector then skips the libraries' objects, and a collection after each trial takes milliseconds.
        gc.collect()
        gc.freeze()
        self._ceiling = private_memory() + allowed_growth

    def is_sound(self) -> bool:
        return not self._has_grown() and _gpu_is_clean()

    def _has_grown(self) -> bool:
        if private_memory() <= self._ceiling:
            return False
        gc.collect()
        with suppress(OSError, AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
        return private_memory() > self._ceiling


def _gpu_is_clean() -> bool:
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return True
    gc.collect()
    try:
        # After a device-side assert, every CUDA call of this process raises.
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return bool(torch.cuda.memory_allocated() <= _MAX_GPU_LEFTOVER)
    except RuntimeError:
        return False

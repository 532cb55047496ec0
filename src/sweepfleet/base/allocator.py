"""Settings of glibc's allocator, for sweepfleet's own processes. With another C library they do nothing."""

import ctypes
from contextlib import suppress

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def share_among_threads() -> None:
    """Otherwise each thread that has downloaded a chunk keeps its memory. Call it before the threads start."""
    _call("mallopt", _ARENA_MAX, 1)


def keep_freed_memory() -> None:
    """Otherwise each task's memory is given back, and the next task faults it in again, page by page."""
    _call("mallopt", _MMAP_THRESHOLD, 32 * 2**20)
    _call("mallopt", _TRIM_THRESHOLD, 64 * 2**20)


def release_freed_memory() -> None:
    _call("malloc_trim", 0)


def _call(function: str, *arguments: int) -> None:
    with suppress(OSError, AttributeError):
        getattr(ctypes.CDLL(None), function)(*arguments)

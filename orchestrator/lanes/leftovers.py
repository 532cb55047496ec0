"""Ends the processes that a task has left behind, and notices its threads, which cannot be ended."""

import ctypes
import gc
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from sweepfleet.orchestrator.fleet.origins import is_installed

_GRACE_SECONDS = 1.0
_MAX_KNOWN = 100
_PR_SET_CHILD_SUBREAPER = 36
# A process starts each of these once, and goes on relying on it.
_SERVICE_PROCESS = re.compile(r"resource_tracker|multiprocessing\.forkserver|compile_worker|torch_shm_manager")
_SERVICE_THREAD = re.compile(r"/(ray|tqdm|fsspec|torch/_inductor)/")


class Leftovers:
    """The threads and processes that exist when it is made may stay."""

    def __init__(self) -> None:
        # A process whose parent has ended then becomes a child of this one, where it can be found.
        with suppress(OSError, AttributeError):
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._known = _running()

    @contextmanager
    def keeping_new(self) -> Iterator[None]:
        before = _running()
        try:
            yield
        finally:
            self._known |= _running() - before

    def end(self) -> bool:
        """Returns whether nothing of the task still runs."""
        deadline = time.monotonic() + _GRACE_SECONDS
        while processes := [each for each in _children() if each not in self._known and not _is_service(each)]:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            if psutil.wait_procs(processes, timeout=_GRACE_SECONDS)[1] or time.monotonic() > deadline:
                return False
        if self._threads():
            # A pool's threads end once the pool is collected.
            gc.collect()
            for thread in self._threads():
                thread.join(max(0, deadline - time.monotonic()))
            if len(self._known) < _MAX_KNOWN:
                # A pool that outlives the user's code is a library's, such as the one in which torch compiles.
                self._known.update(each for each in self._threads() if _waits_in_a_pool(each))
        return not self._threads()

    def _threads(self) -> list[threading.Thread]:
        # Python also lists the native threads that have called into it, and they cannot be joined.
        new = (each for each in threading.enumerate() if type(each).__name__ != "_DummyThread")
        return [each for each in new if each not in self._known and not _serves_a_library(each)]


def _running() -> set[object]:
    return {*threading.enumerate(), *_children()}


def _children() -> list[psutil.Process]:
    try:
        # Most tasks have no child, and this is a hundred times quicker than going through all processes.
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return []
    return psutil.Process().children()


def _is_service(process: psutil.Process) -> bool:
    try:
        return bool(_SERVICE_PROCESS.search(" ".join(process.cmdline())))
    except psutil.Error:
        return False


def _waits_in_a_pool(thread: threading.Thread) -> bool:
    frame = sys._current_frames().get(thread.ident or 0)
    return frame is not None and (frame.f_globals["__name__"], frame.f_code.co_name) == (
        "concurrent.futures.thread",
        "_worker",
    )


def _serves_a_library(thread: threading.Thread) -> bool:
    frame, files = sys._current_frames().get(thread.ident or 0), []
    while frame:
        files.append(frame.f_code.co_filename)
        frame = frame.f_back
    runs_no_user_code = all(file.startswith("<frozen") or is_installed(Path(file)) for file in files)
    return thread.daemon and runs_no_user_code and any(map(_SERVICE_THREAD.search, files))

"""Removes what a Ray on this machine leaves behind, even if the process that started it is killed.

Ray's agents outlive their raylet, and nothing removes its folder. So a small program waits for the end of its input,
and then ends every process that bears the folder's mark.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

MARK = "_SWEEPFLEET_RAY_FOLDER"

_ROUNDS = 5


@contextmanager
def tended_folder() -> Iterator[str]:
    """Give a new folder. After the block it is gone, with each process whose variable `MARK` names it."""
    # Ray puts sockets in here, and their paths may have about a hundred characters.
    folder = tempfile.mkdtemp(prefix="sf-", dir="/tmp")
    janitor = subprocess.Popen(
        [sys.executable, "-P", __file__, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        # A signal to this process's group must not reach it.
        start_new_session=True,
    )
    try:
        yield folder
    finally:
        _clear(folder)
        janitor.kill()
        janitor.communicate()


def _clear(folder: str) -> None:
    # A process may start another while the list is made.
    for _ in range(_ROUNDS):
        if not (marked := _marked(folder)):
            break
        for process in marked:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(marked, timeout=0.2)
    shutil.rmtree(folder, ignore_errors=True)


def _marked(folder: str) -> list[psutil.Process]:
    """A process that changes its title may lose its environment, or else its command line."""
    return [
        process
        for process in psutil.process_iter(["cmdline", "environ"])
        if (process.info["environ"] or {}).get(MARK) == folder
        or any(f"{folder}/" in argument for argument in process.info["cmdline"] or ())
    ]


if __name__ == "__main__":
    os.read(sys.stdin.fileno(), 1)
    _clear(sys.argv[1])

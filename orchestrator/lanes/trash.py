"""Removes scratch folders while the next task runs. On some disks, removing one folder waits two milliseconds."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pyarrow.fs import LocalFileSystem

_remover = ThreadPoolExecutor(1, "sweepfleet-trash")
# Whoever makes folders faster than they can be removed must wait, or the disk would fill.
_room = threading.BoundedSemaphore(4)


def discard(*folders: Path) -> None:
    """Nothing may be made at these paths again."""

    def remove() -> None:
        for folder in folders:
            try:
                # Python's own would take the interpreter's lock from the next task a hundred times.
                LocalFileSystem().delete_dir(str(folder))
            except OSError:
                # Arrow stops at the first file that it may not remove.
                shutil.rmtree(folder, ignore_errors=True)

    if folders:
        _room.acquire()
        _remover.submit(remove).add_done_callback(lambda _: _room.release())

"""Makes a folder store refuse its nth write and all later ones, counted over every process of a batch.

It is copied to a folder on the nodes' PYTHONPATH as sitecustomize.py, and counts in files beside that copy.
"""

import errno
from pathlib import Path

from sweepfleet.cache.store.backends import Folder


def failing_writer(folder):
    real = Folder.writer

    def writer(self, path, **options):
        # Leases and the batch's state are rewritten by the clock, so only the first write of each file is counted.
        with (folder / "writes").open("a") as writes:
            writes.write(f"{path}\n")
        if len(set((folder / "writes").read_text().splitlines())) >= int((folder / "fail_at").read_text()):
            raise OSError(errno.EROFS, "Read-only file system")
        return real(self, path, **options)

    return writer


if __name__ == "sitecustomize":
    Folder.writer = failing_writer(Path(__file__).parent)

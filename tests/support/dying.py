"""Ends a batch in this process as a kill would: from some write on, nothing more reaches a store or a target."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from sweepfleet.cache.store import StoreError
from sweepfleet.cache.store.backends import Folder


@contextmanager
def dying_after(writes):
    """Leases and the batch's own state are spared: others would have to wait to learn that this process has died."""
    death, real = SimpleNamespace(has_come=False, left=writes), Folder.writer

    def writer(folder, path, **options):
        if not any(part in f"/{path}" for part in ("/leases/", "/batches/", "/running/", "/last/")):
            death.has_come, death.left = death.left <= 0, death.left - 1
            if death.has_come:
                raise StoreError("killed")
        return real(folder, path, **options)

    with mock.patch.object(Folder, "writer", writer):
        yield death

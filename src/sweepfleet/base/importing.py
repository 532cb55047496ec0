"""Makes the import of large libraries quicker."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Keep the garbage collector off the objects of an import, on which it would spend a quarter of the time.

    Whatever else is alive by then is never collected either, so this is for the start of sweepfleet's own processes.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_collecting:
            gc.enable()

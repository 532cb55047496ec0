"""Lets a host fork after it has used OpenMP, as LightGBM, scikit-learn and torch do."""

import os
from contextlib import suppress

_HARD_PAUSE = 2


def end_pools_before_forks() -> None:
    """A forked child of GNU OpenMP waits for ever for its parent's threads. A pool that was ended starts anew."""
    os.register_at_fork(before=_end_pools)


def _end_pools() -> None:
    from threadpoolctl import ThreadpoolController

    # Each library may bring its own copy. Those of Intel and LLVM survive a fork.
    for library in ThreadpoolController().select(prefix="libgomp").lib_controllers:
        with suppress(AttributeError):
            library.dynlib.omp_pause_resource_all(_HARD_PAUSE)

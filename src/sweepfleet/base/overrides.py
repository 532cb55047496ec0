"""Changes to a library's or the process's state that last for one block."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

# Reading all of os.environ, as Prefect's settings do, fails if another thread removes a variable meanwhile.
# The batch's thread does that once Ray has started, so those who read beside it hold this lock.
steady_environment = threading.RLock()


@contextmanager
def attributes_set(owner: object, **values: object) -> Iterator[None]:
    """Raises AttributeError if `owner` lacks one of them, so that a library's change is noticed."""
    with ExitStack() as undo:
        for name, value in values.items():
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


@contextmanager
def environment_set(**variables: str) -> Iterator[None]:
    with ExitStack() as undo:
        for name, value in variables.items():
            if name in os.environ:
                undo.callback(os.environ.__setitem__, name, os.environ[name])
            else:
                undo.callback(_unset, name)
            os.environ[name] = value
        yield


def _unset(name: str) -> None:
    with steady_environment:
        os.environ.pop(name, None)

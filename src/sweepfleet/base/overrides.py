"""Changes to a library's or the process's state that last for one block."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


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
                undo.callback(os.environ.pop, name, None)
            os.environ[name] = value
        yield

"""The store's errors, and which faults of a back end are tried again."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tenacity

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.cache.store.backends import is_refusal

_CREDENTIAL_LOOKUPS = 4
_FULL = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_LASTING = _FULL | {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EINVAL, errno.EOPNOTSUPP}


class StoreError(SweepfleetError):
    """The store cannot be read or written."""


class MissingFileError(StoreError):
    """A file that a record points to is gone or damaged."""


class DamagedRecordError(StoreError):
    """A record cannot be parsed. `path` is its place within the store."""

    def __init__(self, message: str, path: str) -> None:
        super().__init__(message)
        self.path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.path)


class DiskFullError(SweepfleetError):
    """A node's own disk has no room. That is a fault of the machine, not of the store or of the user's code."""


class TransientStoreError(StoreError):
    """A fault of the store that may pass."""


class _NoCredentialsError(TransientStoreError):
    """The lookup of credentials found none, perhaps because it timed out."""


def retrying(patience: float) -> tenacity.Retrying:
    def gives_up(state: tenacity.RetryCallState) -> bool:
        # A lookup that timed out looks like having no credentials, and whoever has none should hear it soon.
        lacks_credentials = state.outcome and isinstance(state.outcome.exception(), _NoCredentialsError)
        if lacks_credentials and state.attempt_number >= _CREDENTIAL_LOOKUPS:
            return True
        # Time spent inside the attempts does not count: a pull may fail in its fifteenth minute.
        return state.idle_for >= patience

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(TransientStoreError),
        stop=gives_up,
        wait=tenacity.wait_exponential(multiplier=0.1, max=5),
        reraise=True,
    )


@contextmanager
def translated(url: str, reconnect: Callable[[], None]) -> Iterator[None]:
    """Turn whatever a backend raises into a StoreError that says whether trying again can help."""
    try:
        yield
    except SweepfleetError:
        raise
    except FileNotFoundError as error:
        raise MissingFileError(f"A file is missing from the store {url}: {error}") from error
    except Exception as error:
        number = getattr(error, "errno", None)
        if number in _FULL:
            raise StoreError(
                f"The store {url} has no space left. Free some (`sweepfleet gc`) and run again."
            ) from error
        if "Credentials" in type(error).__name__:
            reconnect()
            raise _NoCredentialsError(
                f"No credentials were found for the store {url}: {error}. "
                "Set them in the environment, or give this machine an instance profile."
            ) from error
        if number in _LASTING or is_refusal(error):
            raise StoreError(
                f"The store {url} refused: {error}. Check its path, and the right to read and write there."
            ) from error
        raise TransientStoreError(
            f"The store {url} cannot be reached: {error}. Run again once it is back; nothing is lost."
        ) from error


@contextmanager
def local_disk(path: Path) -> Iterator[None]:
    """Name a full local disk as such, so that it is not taken for a fault of the store."""
    try:
        yield
    except OSError as error:
        if error.errno not in _FULL:
            raise
        raise DiskFullError(
            f"The disk of {path.parent} has no space left. Free some, lower limits.node_cache, "
            "or set cluster.node_dir to a larger disk."
        ) from error

"""A target's files, with retries for faults that may pass, and errors that say what to do."""

from collections.abc import Callable
from typing import TypeVar

import tenacity

from sweepfleet.cache.store.backends import is_refusal
from sweepfleet.cache.store.versioned import VersionedFolder, open_versioned
from sweepfleet.orchestrator.forecasts.base import TargetError

T = TypeVar("T")

PATIENCE = 60  # seconds


class TargetFiles:
    """`what` names the place in errors. Reading a missing file gives None."""

    def __init__(self, location: str, what: str) -> None:
        self._what, self._has_answered = what, False
        try:
            self._files = open_versioned(location)
        except (ImportError, ValueError) as error:
            fix = 'Install sweepfleet with its "s3" extra.' if location.startswith("s3") else "Correct the URL."
            raise TargetError(f"{what} cannot be opened: {error}. {fix}") from error

    def read(self, name: str) -> tuple[bytes, str] | None:
        return self._if_there(lambda: self._files.read(name))

    def read_end(self, name: str, size: int) -> bytes | None:
        return self._if_there(lambda: self._files.read_end(name, size))

    def swap(self, name: str, content: bytes, version: str | None) -> bool:
        return self._attempt(lambda: self._files.swap(name, content, version))

    def names(self, prefix: str) -> list[str]:
        return sorted(self._attempt(lambda: self._files.names(prefix)))

    def delete(self, name: str) -> None:
        self._if_there(lambda: self._files.delete(name))

    def tidy(self) -> None:
        self._files.tidy()

    def _if_there(self, operation: Callable[[], T]) -> T | None:
        def or_none() -> T | None:
            try:
                return operation()
            except FileNotFoundError:
                return None

        return self._attempt(or_none)

    def _attempt(self, operation: Callable[[], T]) -> T:
        try:
            result = operation() if isinstance(self._files, VersionedFolder) else self._retrying()(operation)
        except Exception as error:
            raise TargetError(f"{self._what} cannot be written: {error}. {self._fix(error)}") from error
        self._has_answered = True
        return result

    def _retrying(self) -> tenacity.Retrying:
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            # Whoever mistyped an address should hear of it soon.
            stop=tenacity.stop_after_delay(PATIENCE if self._has_answered else PATIENCE / 12),
            wait=tenacity.wait_exponential(multiplier=0.1, max=5),
            reraise=True,
        )

    def _fix(self, error: Exception) -> str:
        if isinstance(error, NotADirectoryError | FileExistsError):
            return "A file is where a folder should be: move it, or choose another target."
        if isinstance(self._files, VersionedFolder):
            return (
                f"Check the free space, and the right to write there and in {self._files.aside}, which holds "
                "unfinished files. If it is a mount point, or its parent is closed to you, choose a folder inside it."
            )
        if isinstance(error, FileNotFoundError):
            return "Create its bucket, or correct the URL."
        return "Check the URL, the network, and this machine's credentials and their right to read and write there."


def _may_pass(error: BaseException) -> bool:
    return isinstance(error, Exception) and not (isinstance(error, FileNotFoundError | ValueError) or is_refusal(error))

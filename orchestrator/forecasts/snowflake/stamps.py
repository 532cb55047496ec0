"""The stamps of a Snowflake target. They lie in the store, since a role may have no right to more than its table."""

import json

from sweepfleet.base.values import key_of
from sweepfleet.orchestrator.forecasts.base import ChangedError, TargetError
from sweepfleet.orchestrator.forecasts.files import TargetFiles
from sweepfleet.orchestrator.forecasts.rules import Stamp

_NO_STAMPS = b"{}"


class StoredStamps:
    """Each run date has one file, with the latest stamp of each forecast."""

    def __init__(self, folder: str) -> None:
        self._folder, self._files = folder, TargetFiles(folder, f"The store's folder {folder}")
        self._last_read: dict[str, bytes] = {}

    def read(self, day: str) -> dict[str, Stamp]:
        self._last_read[day], _ = self._file(day)
        try:
            return {series: Stamp(*stamp) for series, stamp in json.loads(self._last_read[day]).items()}
        except (ValueError, TypeError, AttributeError):
            raise TargetError(f"{self._folder}/{_name(day)} is damaged. Restore it, or remove it.") from None

    def update(self, day: str, stamps: dict[str, Stamp]) -> None:
        """Raises ChangedError if another batch has written since `read`."""
        old, version = self._file(day)
        if old != self._last_read[day]:
            raise ChangedError
        new = json.dumps(json.loads(old) | stamps).encode()
        if not self._files.swap(_name(day), new, version):
            raise ChangedError
        self._last_read[day] = new

    def close(self) -> None:
        self._files.tidy()

    def _file(self, day: str) -> tuple[bytes, str | None]:
        return self._files.read(_name(day)) or (_NO_STAMPS, None)


def _name(day: str) -> str:
    return f"{key_of(day)[:16]}.json"

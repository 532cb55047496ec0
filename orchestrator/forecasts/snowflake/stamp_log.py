"""The stamps of a Snowflake target. They lie in the store, since a role may have no right to more than its table."""

import json

from sweepfleet.base.values import key_of
from sweepfleet.orchestrator.forecasts.base import ChangedError, TargetError
from sweepfleet.orchestrator.forecasts.files import TargetFiles
from sweepfleet.orchestrator.forecasts.rules import Stamp


class StampLog:
    """Each run date has numbered files, one for each transaction. A later stamp replaces an earlier one."""

    def __init__(self, folder: str) -> None:
        self._folder, self._files = folder, TargetFiles(folder, f"The store's folder {folder}")
        self._stamps: dict[str, dict[str, Stamp]] = {}
        self._counts: dict[str, int] = {}

    def read(self, day: str) -> dict[str, Stamp]:
        stamps = self._stamps.setdefault(day, {})
        while found := self._files.read(name := self._next_name(day)):
            try:
                stamps |= {series: Stamp(*stamp) for series, stamp in json.loads(found[0]).items()}
            except (ValueError, TypeError, AttributeError):
                raise TargetError(f"{self._folder}/{name} is damaged. Restore it, or put {{}} in it.") from None
            self._counts[day] = self._counts.get(day, 0) + 1
        return stamps

    def append(self, day: str, stamps: dict[str, Stamp]) -> None:
        """Raises ChangedError if another batch has appended since `read`."""
        if not self._files.swap(self._next_name(day), json.dumps(stamps).encode(), None):
            raise ChangedError
        self._stamps[day] |= stamps
        self._counts[day] = self._counts.get(day, 0) + 1

    def close(self) -> None:
        self._files.tidy()

    def _next_name(self, day: str) -> str:
        return f"{key_of(day)[:16]}-{self._counts.get(day, 0)}.json"

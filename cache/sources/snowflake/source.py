"""Snowflake as a source."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from sweepfleet.base.values import Value
from sweepfleet.cache.sources.transfer import fetch
from sweepfleet.cache.sql import Dialect, Query, bind

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True)
class SnowflakeSource:
    """A connection named in connections.toml or, with None, the default one."""

    connection: str | None = None
    dialect: ClassVar[Dialect] = "snowflake"

    def identity(self) -> dict[str, str]:
        from sweepfleet.cache.sources.snowflake.login import find_login

        return find_login(self.connection).identity()

    def declared_zone(self) -> str:
        from sweepfleet.cache.sources.snowflake.login import find_login

        login = find_login(self.connection)
        user = login.settings.get("user")
        whose = f"the Snowflake user {str(user).upper()}" if user else f'the Snowflake connection "{login.name}"'
        return login.time_zone or f"the default of {whose} (America/Los_Angeles, unless it was changed)"

    def time_zone(self, cancel: threading.Event | None = None) -> str:
        shown = fetch(self, Query("show parameters like 'TIMEZONE'", {}), cancel or threading.Event(), max_rows=1)
        return str(shown["value"][0])

    def check(self, query: Query) -> None:
        bind(query, "snowflake")
        self.identity()

    def stamps(self, query: Query, keys: Sequence[Mapping[str, Value]]) -> list[None]:
        return [None] * len(keys)

    def last_changes(
        self, statements: Sequence[str], tag: Mapping[str, str], cancel: threading.Event
    ) -> list[str | None]:
        from sweepfleet.cache.sources.snowflake.changes import last_changes

        return last_changes(self, statements, tag, cancel)

    def views(
        self, statements: Sequence[str], tag: Mapping[str, str], cancel: threading.Event
    ) -> list[list[str] | None]:
        from sweepfleet.cache.sources.snowflake.changes import views

        return views(self, statements, tag, cancel)

    def read(self, query: Query, cancel: threading.Event) -> AbstractContextManager[pa.RecordBatchReader]:
        from sweepfleet.cache.sources.snowflake.query import read

        return read(self.connection, query, cancel)

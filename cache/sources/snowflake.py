"""Snowflake as a source."""

from __future__ import annotations

import threading
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sweepfleet.cache.sql import Query, bind

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True)
class SnowflakeSource:
    """A connection named in connections.toml or, with None, the default one."""

    connection: str | None = None

    def identity(self) -> dict[str, str]:
        from sweepfleet.cache.sources.snowflake_login import find_login

        return find_login(self.connection).identity()

    def check(self, query: Query) -> None:
        bind(query, "snowflake")
        self.identity()

    def stamp(self, query: Query) -> None:
        return None

    def read(self, query: Query, cancel: threading.Event) -> AbstractContextManager[pa.RecordBatchReader]:
        from sweepfleet.cache.sources import snowflake_query

        return snowflake_query.read(self.connection, query, cancel)

"""Where rows come from: a folder of files, or Snowflake."""

from sweepfleet.cache.sources.base import (
    BadQueryError,
    LoginRefusedError,
    Source,
    SourceError,
    UnreachableError,
    blaming,
)
from sweepfleet.cache.sources.files.source import FilesSource
from sweepfleet.cache.sources.snowflake import SnowflakeSource
from sweepfleet.cache.sources.transfer import Written, columns, fetch, pull

__all__ = [
    "BadQueryError",
    "FilesSource",
    "LoginRefusedError",
    "SnowflakeSource",
    "Source",
    "SourceError",
    "UnreachableError",
    "Written",
    "blaming",
    "columns",
    "fetch",
    "pull",
]

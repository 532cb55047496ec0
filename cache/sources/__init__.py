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
from sweepfleet.cache.sources.snowflake.source import SnowflakeSource
from sweepfleet.cache.sources.transfer import columns, fetch

__all__ = [
    "BadQueryError",
    "FilesSource",
    "LoginRefusedError",
    "SnowflakeSource",
    "Source",
    "SourceError",
    "UnreachableError",
    "blaming",
    "columns",
    "fetch",
]

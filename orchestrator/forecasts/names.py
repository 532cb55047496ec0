"""Reads a target's name, and opens the target that it stands for."""

import os
import re
import threading
from pathlib import Path
from urllib.parse import urlsplit

from sweepfleet.cache.sources import SnowflakeSource, Source
from sweepfleet.cache.store import Store, is_url
from sweepfleet.orchestrator.forecasts.base import TargetError
from sweepfleet.orchestrator.forecasts.rules import Author
from sweepfleet.orchestrator.forecasts.target import Target

_SNOWFLAKE = "snowflake:"
_IDENTIFIER = r'([A-Za-z_][A-Za-z0-9_$]*|"(?:[^"\0]|"")+")'
_FORMS = "Give a folder, a URL such as s3://bucket/forecasts, or snowflake:DB.SCHEMA.TABLE."


def parse_target(text: str, base: Path) -> str:
    """Give a target's full name, with a relative folder taken from `base`. Reads and writes nothing."""
    if text.lower().startswith(_SNOWFLAKE):
        _table_parts(text)
        return _SNOWFLAKE + text[len(_SNOWFLAKE) :]
    text = text.removeprefix("file://")
    if is_url(text):
        return _url(text)
    # A colon this early is a mistyped scheme far more often than a folder's name.
    if not text.strip() or "\0" in text or re.match(r"[A-Za-z][\w+.-]+:", text):
        raise TargetError(f'"{text}" is not a target. {_FORMS}')
    try:
        return os.path.normpath(base.absolute() / Path(text).expanduser())
    except RuntimeError:
        raise TargetError(f'"{text}" starts with the home folder of an unknown user. Give the full path.') from None


def open_target(text: str, author: Author, source: Source, store: Store, cancel: threading.Event) -> Target:
    """Give the target of a full name. A table is reached by the source's connection, or else by the default one."""
    if text.startswith(_SNOWFLAKE):
        from sweepfleet.orchestrator.forecasts.snowflake.target import SnowflakeTarget

        connection = source.connection if isinstance(source, SnowflakeSource) else None
        return SnowflakeTarget(text, author, _table_parts(text), connection, store, cancel)
    from sweepfleet.orchestrator.forecasts.parquet.target import ParquetTarget

    return ParquetTarget(text, author)


def _table_parts(text: str) -> list[str]:
    found = re.fullmatch(r"\.".join([_IDENTIFIER] * 3), text[len(_SNOWFLAKE) :])
    if not found:
        # The text is left out, since a mistaken snowflake:// URL may hold a password.
        raise TargetError(
            "Write a Snowflake target as snowflake:DB.SCHEMA.TABLE, with all three names. "
            'Put double quotes around a name that needs them, as in snowflake:DB.PUBLIC."My table".'
        )
    return [part[1:-1].replace('""', '"') if part.startswith('"') else part.upper() for part in found.groups()]


def _url(text: str) -> str:
    try:
        parts = urlsplit(text)
    except ValueError:
        raise TargetError(f"The target's URL cannot be read. {_FORMS}") from None
    if parts.password or parts.query:
        raise TargetError("The target's URL holds a password or a query. Give credentials in the environment.")
    if not parts.netloc:
        raise TargetError(f"The target's URL names no bucket. {_FORMS}")
    return text.rstrip("/")

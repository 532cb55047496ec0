"""Reads back what a target holds."""

import pyarrow.parquet as pq

from sweepfleet.cache.sources.snowflake import sessions
from sweepfleet.cache.sources.snowflake.login import Login


def read_forecasts(target, warehouse=None):
    """Give a target's rows as sorted dicts, with names in lower case. A table needs the `warehouse` that has it."""
    target = str(target)
    if target.startswith("snowflake:"):
        rows = _from_table(target.removeprefix("snowflake:"), warehouse)
    elif target.startswith("s3://"):
        import s3fs

        rows = pq.read_table(target[5:], filesystem=s3fs.S3FileSystem(use_listings_cache=False)).to_pylist()
    else:
        rows = pq.read_table(target).to_pylist()
    return sorted(({name.lower(): value for name, value in row.items()} for row in rows), key=repr)


def _from_table(table, warehouse):
    session = sessions.take(Login("test", warehouse.settings))
    try:
        cursor = session.cursor().execute(f"select * from {table}")
        return [dict(zip((column.name for column in cursor.description), row, strict=True)) for row in cursor]
    finally:
        sessions.discard(session)

"""Gives every chunk of a result the same Arrow types, without changing a value."""

import pyarrow as pa

from sweepfleet.cache.sources.base import SourceError


def conform(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Cast a chunk to the result's schema, column by column in order."""
    return pa.record_batch([_cast(column, field) for column, field in zip(batch.columns, schema, strict=True)], schema)


def _cast(column: pa.Array, field: pa.Field) -> pa.Array:
    if column.type == field.type:
        return column
    try:
        return column.cast(field.type)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise SourceError(
            f'The column "{field.name}" has a value that does not fit {field.type} ({error}). '
            f"Cast it in the query: {field.name}::varchar keeps every digit, and {field.name}::double rounds."
        ) from error

"""Maps Snowflake's types to Arrow's.

On the wire each chunk has the narrowest types that hold its own values, so the schema must come
from the result's description.
"""

import decimal
from collections.abc import Sequence
from typing import Any, Protocol

import pyarrow as pa
from snowflake.connector import result_batch
from snowflake.connector.constants import FIELD_ID_TO_NAME

from sweepfleet.cache.sources.base import TransientError, require_distinct
from sweepfleet.cache.sources.snowflake.sessions import IS_VERSION_4

_TYPES = {
    "REAL": pa.float64(),
    "DECFLOAT": pa.string(),
    "TEXT": pa.string(),
    "BINARY": pa.binary(),
    "BOOLEAN": pa.bool_(),
    "DATE": pa.date32(),
    "TIME": pa.time64("us"),
    # Nanoseconds cannot reach 9999-12-31, which warehouses use for "no end".
    "TIMESTAMP": pa.timestamp("us"),
    "TIMESTAMP_NTZ": pa.timestamp("us"),
    "TIMESTAMP_LTZ": pa.timestamp("us", "UTC"),
    "TIMESTAMP_TZ": pa.timestamp("us", "UTC"),
    "INTERVAL_YEAR_MONTH": pa.int64(),
    "INTERVAL_DAY_TIME": pa.duration("us"),
    "VARIANT": pa.string(),
}
# As Arrow, the connector cannot give a DECFLOAT, and turns an interval that was sent in 64 bits into zero.
_ROWS_ONLY = ("DECFLOAT", "INTERVAL_DAY_TIME")
# Without this, a NUMBER with a scale is rounded to a float. Version 4 takes it from the connection instead.
_EXACT = {} if IS_VERSION_4 else {"number_to_decimal": True}


class Column(Protocol):
    """An entry of `cursor.description`."""

    name: str
    type_code: int
    precision: int | None
    scale: int | None


def schema_of(columns: Sequence[Column], first_chunk: pa.Schema | None) -> pa.Schema:
    """Give a result's schema. The description omits the inside of vectors and structured types; a chunk has it."""
    names = [column.name.lower() if column.name.isupper() else column.name for column in columns]
    require_distinct(names)
    sent = first_chunk.types if first_chunk else [pa.string()] * len(columns)
    return pa.schema(
        zip(names, (_type(column) or other for column, other in zip(columns, sent, strict=True)), strict=True)
    )


def exact_type(column: Column) -> pa.DataType | None:
    """Give a type all of whose values a column holds exactly. None if there is no such type."""
    name = _type_name(column)
    if name == "FIXED":
        return pa.decimal128(column.precision or 38, column.scale)
    if name in ("VARIANT", "ARRAY", "OBJECT"):
        return pa.json_()
    kind = None if name.startswith(("INTERVAL", "DECFLOAT")) else _TYPES.get(name)
    if kind is not None and name.startswith("TIME") and column.scale is not None and column.scale < 6:
        unit = "s" if column.scale < 3 else "ms"
        return pa.time32(unit) if name == "TIME" else pa.timestamp(unit, kind.tz)
    return kind


def to_table(chunk: Any, columns: Sequence[Column]) -> pa.Table:
    """Download and decode one chunk."""
    # Version 4 cannot give Arrow for a result that came as JSON, as that of SHOW always does.
    if (IS_VERSION_4 and isinstance(chunk, result_batch.JSONResultBatch)) or any(
        _type_name(column) in _ROWS_ONLY for column in columns
    ):
        table = _by_rows(chunk, columns)
    else:
        table = chunk.to_arrow(force_microsecond_precision=True, **_EXACT)
    # Connector 5 counts no rows if it does not know the type of the statement.
    if chunk.rowcount and table.num_rows != chunk.rowcount:
        raise TransientError(f"A chunk came from Snowflake with {table.num_rows:,} of its {chunk.rowcount:,} rows.")
    return table


def _by_rows(chunk: Any, columns: Sequence[Column]) -> pa.Table:
    # A DECFLOAT is rounded to the context's precision, by default 28 digits.
    with decimal.localcontext(prec=38):
        rows = list(chunk)
    arrays = []
    for place, column in enumerate(columns):
        values = [row[place] for row in rows]
        if _type_name(column) == "DECFLOAT":
            values = [None if value is None else str(value) for value in values]
        arrays.append(pa.array(values, _type(column)))
    return pa.table(arrays, [column.name for column in columns])


def _type_name(column: Column) -> str:
    name = str(FIELD_ID_TO_NAME.get(column.type_code))
    return "DECFLOAT" if name == "FIXED" and column.scale is None else name


def _type(column: Column) -> pa.DataType | None:
    if _type_name(column) == "FIXED":
        return pa.decimal128(column.precision or 38, column.scale) if column.scale else pa.int64()
    return _TYPES.get(_type_name(column))

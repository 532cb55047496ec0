"""Names, text and types as Snowflake spells them."""

import re

import pyarrow as pa
from pyarrow import types

from sweepfleet.orchestrator.forecasts.casts import JSON

_SQL_TYPES = {
    # A column of only nulls gets another type once it has values.
    pa.null(): "VARCHAR",
    pa.int64(): "NUMBER(38, 0)",
    pa.float64(): "FLOAT",
    pa.string(): "VARCHAR",
    pa.binary(): "BINARY",
    pa.bool_(): "BOOLEAN",
    pa.date32(): "DATE",
    JSON: "VARIANT",
}


def sql_type(kind: pa.DataType) -> str | None:
    """Name the type of a column for these values, if Snowflake has one."""
    if types.is_decimal(kind):
        return f"NUMBER({kind.precision}, {kind.scale})"
    if types.is_timestamp(kind):
        return "TIMESTAMP_TZ" if kind.tz else "TIMESTAMP_NTZ"
    if types.is_time(kind):
        return "TIME"
    return "ARRAY" if types.is_list(kind) else "OBJECT" if types.is_struct(kind) else _SQL_TYPES.get(kind)


def definitions(schema: pa.Schema) -> str:
    # In capitals, a plain name can be queried without quotes.
    names = [name.upper() if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_$]*", name) else name for name in schema.names]
    return ", ".join(f"{quoted(name)} {sql_type(kind)}" for name, kind in zip(names, schema.types, strict=True))


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "''") + "'"

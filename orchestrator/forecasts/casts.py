"""Chooses the types of a target's columns, and casts to a column's type only where nothing is lost."""

import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from sweepfleet.base.values import Kind, Value, kind_of, parse, spell

# What Arrow raises for a value or a type that it cannot convert.
CANNOT = (ValueError, TypeError, OverflowError, NotImplementedError)

# A column that holds any list or struct as text, as Snowflake's ARRAY and OBJECT do.
JSON = pa.json_()

_DIGITS = 38
_LEAST_SCALE = 9


def roomy(kind: pa.DataType) -> pa.DataType:
    """Give the widest type of a family, so that a narrow first forecast does not shut later ones out."""
    if types.is_dictionary(kind):
        return roomy(kind.value_type)
    if types.is_integer(kind):
        return pa.int64()
    if types.is_floating(kind):
        return pa.float64()
    if types.is_decimal(kind):
        spare = _DIGITS - (kind.precision - kind.scale)
        return pa.decimal128(_DIGITS, max(kind.scale, min(spare, _LEAST_SCALE)))
    if types.is_large_string(kind) or types.is_string_view(kind):
        return pa.string()
    if types.is_large_binary(kind) or types.is_binary_view(kind) or types.is_fixed_size_binary(kind):
        return pa.binary()
    if types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz)
    if types.is_date(kind):
        return pa.date32()
    if types.is_time(kind):
        return pa.time64("us")
    if types.is_duration(kind):
        return pa.duration("us")
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return pa.list_(roomy(kind.value_type))
    if types.is_struct(kind):
        return pa.struct([(field.name, roomy(field.type)) for field in kind])
    return kind


def widest(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    """Give the type for values of both roomy types, in whichever order they come. None if they mean other things."""
    pair = one, other
    if one == other or types.is_null(other):
        return one
    if types.is_null(one):
        return other
    if all(types.is_integer(each) or types.is_floating(each) or types.is_decimal(each) for each in pair):
        scales = [each.scale for each in pair if types.is_decimal(each)]
        return pa.float64() if pa.float64() in pair else pa.decimal128(_DIGITS, max(scales))
    if all(types.is_timestamp(each) or types.is_date(each) for each in pair):
        zoned = {getattr(each, "tz", None) is not None for each in pair}
        return None if len(zoned) > 1 else pa.timestamp("us", "UTC" if True in zoned else None)
    if all(map(types.is_list, pair)):
        items = widest(one.value_type, other.value_type)
        return None if items is None else pa.list_(items)
    if all(map(types.is_struct, pair)):
        fields = {field.name: field.type for field in one}
        fields |= {field.name: widest(fields.get(field.name, pa.null()), field.type) for field in other}
        return None if None in fields.values() else pa.struct(fields)
    return JSON if JSON in pair and any(types.is_list(each) or types.is_struct(each) for each in pair) else None


def is_blank(column: pa.ChunkedArray) -> bool:
    """pandas makes floats of any column that has only NaN, so such a column says as little of its type as nulls do."""
    return bool(
        column.null_count == len(column) or (types.is_floating(column.type) and pc.all(pc.is_nan(column)).as_py())
    )


def cast_column(column: pa.ChunkedArray, wanted: pa.DataType) -> pa.ChunkedArray:
    """Cast a column, or raise one of CANNOT if a value would change."""
    if column.type == wanted:
        return column
    if roomy(column.type) != wanted and is_blank(column):
        return pa.chunked_array([pa.nulls(len(column), wanted)])
    if types.is_dictionary(column.type):
        # Arrow cannot decode a dictionary of string views, which is how polars gives categories.
        values = roomy(column.type)
        decoded = [chunk.dictionary.cast(values).take(chunk.indices) for chunk in column.chunks]
        return cast_column(pa.chunked_array(decoded, values), wanted)
    if widest(roomy(column.type), roomy(wanted)) is None:
        raise TypeError(f"{column.type} is not {wanted}")
    if wanted == JSON:
        texts = [None if value is None else json.dumps(value, default=str) for value in column.to_pylist()]
        return pa.chunked_array([pa.array(texts, JSON)])
    if types.is_decimal(wanted) or types.is_decimal(column.type):
        # Arrow's own cast between decimals and floats rounds, and says nothing.
        return _cast_by_digits(column, wanted)
    cast = column.cast(wanted)
    # Even a safe cast drops a timestamp's time of day.
    if (types.is_date(wanted) and cast.cast(column.type) != column) or _loses_fields(column.type, wanted):
        raise ValueError(f"{wanted} cannot hold these values")
    return cast


def label_type(values: Sequence[Value]) -> pa.DataType:
    """Give a type that holds all of a label's values. Text holds any."""
    present = [value for value in values if value is not None]
    kinds = {kind_of(value) for value in present}
    choices = []
    if kinds == {"integer"}:
        choices = [pa.int64(), pa.decimal128(_DIGITS, 0)]
    elif kinds and kinds <= {"integer", "float", "decimal"}:
        scale = max(len(str(spell(value)).partition(".")[2]) for value in present)
        exact = [pa.decimal128(_DIGITS, max(scale, _LEAST_SCALE))]
        choices = [pa.float64(), *exact] if "float" in kinds else exact
    elif kinds == {"timestamp"}:
        choices = [pa.timestamp("us"), pa.timestamp("us", "UTC")]
    elif kinds in ({"boolean"}, {"date"}):
        choices = [pa.scalar(present[0]).type]
    for choice in choices:
        with suppress(*CANNOT):
            for value in present:
                cast_label(value, choice)
            return choice
    return pa.string()


def cast_label(value: Value, wanted: pa.DataType) -> Value:
    """Give a label as its column holds it, however it was spelled. Raises one of CANNOT if that would change it."""
    return None if (text := spell(value)) is None else _read_label(text, wanted)


@lru_cache(4096)
def _read_label(text: str, wanted: pa.DataType) -> Value:
    kind = _kind(wanted)
    read = parse(text, kind)
    if isinstance(read, datetime) and (read.tzinfo is None) != (wanted.tz is None):
        raise ValueError("only one of them has a time zone")
    # "007" is another subset than 7.
    if kind not in ("date", "timestamp") and spell(read) != text:
        raise ValueError(f"{text} would become {read}")
    if kind != "text" and pa.scalar(read, wanted).as_py() != read:
        raise ValueError(f"{wanted} would round {text}")
    return read


def describe(kind: pa.DataType) -> str:
    if types.is_integer(kind) or (types.is_decimal(kind) and kind.scale == 0):
        return "whole numbers"
    if (unit := getattr(kind, "unit", None)) in ("s", "ms"):
        return f"times in whole {'seconds' if unit == 's' else 'milliseconds'}"
    names = {pa.string(): "text", pa.float64(): "floats", pa.date32(): "dates"}
    return "lists or objects" if kind == JSON else names.get(kind, str(kind))


def _kind(column: pa.DataType) -> Kind:
    kinds: dict[Kind, bool] = {
        "text": types.is_string(column),
        "integer": types.is_integer(column),
        "float": types.is_floating(column),
        "decimal": types.is_decimal(column),
        "boolean": types.is_boolean(column),
        "date": types.is_date(column),
        "timestamp": types.is_timestamp(column),
    }
    for kind, fits in kinds.items():
        if fits:
            return kind
    raise TypeError(f"{column} cannot hold a label")


def _loses_fields(given: pa.DataType, wanted: pa.DataType) -> bool:
    """Arrow casts a struct by dropping the fields that the other lacks."""
    if types.is_null(given):
        return False
    if types.is_list(wanted):
        return _loses_fields(given.value_type, wanted.value_type)
    return types.is_struct(wanted) and any(
        wanted.get_field_index(field.name) < 0 or _loses_fields(field.type, wanted.field(field.name).type)
        for field in given
    )


def _cast_by_digits(column: pa.ChunkedArray, wanted: pa.DataType) -> pa.ChunkedArray:
    if types.is_integer(wanted):
        return column.cast(wanted)
    digits = column.cast(pa.string())
    cast = digits.cast(wanted)
    if types.is_floating(wanted):
        pairs = zip(column.drop_null().to_pylist(), cast.drop_null().to_pylist(), strict=True)
        if any(exact != Decimal(str(near)) for exact, near in pairs):
            raise ValueError("a float has too few digits")
    # Reading digits checks the scale, and not the precision.
    cast.validate(full=True)
    return cast

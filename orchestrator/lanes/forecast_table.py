"""Turns what `predict` or `fallback` returns into an Arrow table, with nothing lost on the way."""

import sys
from collections import Counter
from typing import Any

import pyarrow as pa

from sweepfleet.base.errors import SweepfleetError


def as_table(function: str, value: Any) -> pa.Table:
    """`function` names the user's function that returned `value`."""
    if (pandas := sys.modules.get("pandas")) and isinstance(value, pandas.DataFrame):
        table = _from_pandas(function, value)
    # An array or a series speaks the same protocol as a table.
    elif (
        not hasattr(value, "__arrow_c_stream__")
        or isinstance(value, pa.ChunkedArray)
        or len(getattr(value, "shape", ())) == 1
    ):
        raise SweepfleetError(
            f"{function} returned {'None' if value is None else f'a {type(value).__name__}'}, which is no table. "
            'Return pa.table({"units": ...}), or a pandas or polars frame.'
        )
    else:
        table = pa.table(value)
    for place, kind in enumerate(table.schema.types):
        values = kind.value_type if pa.types.is_dictionary(kind) else kind
        if getattr(values, "extension_name", None) == "pandas.period":
            table = table.set_column(place, table.field(place).name, _period_starts(table.column(place), values))
    return table.replace_schema_metadata(None)


def _from_pandas(function: str, frame: Any) -> pa.Table:
    """Each named level of the index becomes a column. One with no name may only number the rows."""
    import pandas

    columns = [(_flat(name), column) for name, column in frame.items()]
    given, levels = dict(columns), []
    for place, name in enumerate(frame.index.names):
        level = frame.index.get_level_values(place)
        if name is None and len(frame) and level.dtype.kind not in "iu":
            names = [each or "day" for each in frame.index.names]
            which = f"Level {place} of the index" if len(names) > 1 else "The index"
            raise SweepfleetError(
                f"{which} of the frame that {function} returned has no name, so its values, such as {level[0]}, "
                f"would be lost. Name it, as in .rename_axis({names if len(names) > 1 else names[0]!r})."
            )
        repeated = _flat(name) in given and level.equals(pandas.Index(given[_flat(name)]))
        if name is not None and not repeated:
            levels.append((_flat(name), level))
    columns = levels + columns
    if twins := [name for name, count in Counter(name for name, _ in columns).items() if count > 1]:
        raise SweepfleetError(
            f'The frame that {function} returned has "{twins[0]}" twice among its columns and its index. Rename one.'
        )
    return pa.table({name: _to_arrow(function, name, column) for name, column in columns})


def _flat(name: object) -> str:
    """The column ("y", 0.1) is y_0.1, and ("day", "") is day."""
    return "_".join(str(part) for part in name if part != "") if isinstance(name, tuple) else str(name)


def _to_arrow(function: str, name: str, column: Any) -> pa.Array:
    try:
        return pa.array(column.infer_objects() if column.dtype == object else column, from_pandas=True)
    except (ValueError, TypeError, OverflowError, NotImplementedError) as error:
        raise SweepfleetError(
            f'The column "{name}" that {function} returned cannot be stored: {error}. Give it values of one plain type.'
        ) from None


def _period_starts(column: pa.ChunkedArray, kind: Any) -> pa.Array:
    """Arrow holds a period as a count since 1970. One of a day or more becomes the date on which it starts."""
    plain = [each.dictionary.take(each.indices) if hasattr(each, "indices") else each for each in column.chunks]
    periods = kind.to_pandas_dtype().__from_arrow__(pa.chunked_array(plain, kind))
    starts = pa.array(periods.to_timestamp(), from_pandas=True)
    return starts if kind.freq.lstrip("0123456789") in ("h", "min", "s", "ms", "us", "ns") else starts.cast(pa.date32())

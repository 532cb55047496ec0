"""Brings actuals and forecasts to one shape, whatever their names' case and their types.

A `series` is the text of a row's keys and other matching columns, and `moment` is its time, if it has one.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, time
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sweepfleet.base.errors import SweepfleetError, did_you_mean
from sweepfleet.base.values import Value, spell, to_json
from sweepfleet.orchestrator.accuracy.ledger import LedgerIndex, Matching, quantile_column

_MOMENT = pa.timestamp("us")
_IDENTITY = [("series", pa.string()), ("moment", _MOMENT)]
ACTUALS = pa.schema([*_IDENTITY, ("actual", pa.float64())])


def forecasts_schema(index: LedgerIndex) -> pa.Schema:
    """`is_usual` says that a row was made with the fleet's own params."""
    numbers = [(name, pa.float64()) for name in ("forecast", *map(quantile_column, index.quantiles))]
    return pa.schema([*_IDENTITY, ("subset", pa.string()), ("model", pa.string()), ("is_usual", pa.bool_()), *numbers])


class UserTable:
    """A user's table. `what` names it in errors, and `fix` says how to give it a column that it lacks."""

    def __init__(self, table: pa.Table, what: str, fix: str) -> None:
        self._table, self._what, self._fix = table, what, fix
        self._names = {name.lower(): name for name in table.column_names}

    def __len__(self) -> int:
        return len(self._table)

    def __contains__(self, name: str) -> bool:
        return name.lower() in self._names

    def __getitem__(self, name: str) -> pa.ChunkedArray:
        if name not in self:
            hint = did_you_mean(name, self._table.column_names) or f" {self._fix}"
            raise SweepfleetError(
                f'There is no column "{name}" in {self._what}, only {", ".join(self._table.column_names)}.{hint}'
            )
        column = self._table[self._names[name.lower()]]
        return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column

    def is_time(self, name: str) -> bool:
        """Text counts if all of it is dates or times."""
        kind = (column := self[name]).type
        if _is_text(kind) and column.null_count < len(column):
            with suppress(pa.ArrowInvalid):
                return bool(column.cast(_MOMENT))
        return bool(pa.types.is_date(kind) or pa.types.is_timestamp(kind))

    def moments(self, name: str | None) -> pa.ChunkedArray:
        """A date is its midnight, and a time with a zone is given in UTC."""
        if name is None:
            return pa.chunked_array([pa.nulls(len(self), _MOMENT)])
        if not (self.is_time(name) or self[name].null_count == len(self)):
            raise self._unfit(name, "dates or times, as it does in the actuals")
        return self[name].cast(_MOMENT, safe=False)

    def numbers(self, name: str) -> pa.ChunkedArray:
        """NaN and infinities become null."""
        try:
            column = self[name].cast(pa.float64(), safe=False)
        except pa.ArrowException:
            raise self._unfit(name, "numbers") from None
        return pc.if_else(pc.is_finite(column), column, None)

    def as_json(self, names: Sequence[str], value: Callable[[Any], Any], given: Mapping[str, Value]) -> pa.ChunkedArray:
        """Give a JSON object for each row. `given` are values that are the same in all rows, by name in lower case."""
        parts: list[Any] = [pa.repeat("{", len(self))]
        for place, name in enumerate(names):
            parts.append(f"{', ' * bool(place)}{json.dumps(name)}: ")
            if name.lower() in given and name not in self:
                parts.append(json.dumps(value(given[name.lower()])))
                continue
            try:
                distinct = (column := self[name]).unique()
                texts = pa.array([json.dumps(value(each)) for each in distinct.to_pylist()], pa.string())
            except (pa.ArrowException, TypeError, ValueError, OverflowError):
                raise self._unfit(name, "text, numbers, booleans, dates or timestamps") from None
            parts.append(texts.take(pc.index_in(column, distinct)))
        return pa.chunked_array(pc.binary_join_element_wise(*parts, "}", ""))

    def has(self, params: Mapping[str, Value]) -> pa.ChunkedArray:
        """Say of each row whether it was made with these params."""
        names = [name for name in params if name in self]
        return pc.equal(self.as_json(names, spelt, {}), json.dumps({name: spelt(params[name]) for name in names}))

    def _unfit(self, name: str, wanted: str) -> SweepfleetError:
        example = self[name].drop_null()[:1]
        return SweepfleetError(
            f'The column "{name}" of {self._what} holds {example.type}'
            f"{f', such as {example[0]!s:.60}' if len(example) else ''}. It must hold {wanted}: cast it."
        )


def spelt(value: Value) -> str | None:
    """A timestamp at midnight is its date."""
    return spell(value.date() if isinstance(value, datetime) and value.time() == time() else value)


def actuals_table(rows: UserTable, matching: Matching, params: Mapping[str, Value]) -> pa.Table:
    moments = rows.moments(matching.time)
    return pa.table(
        [rows.as_json(matching.series, spelt, params), moments, rows.numbers(matching.value)], schema=ACTUALS
    )


def forecasts_table(
    rows: UserTable, index: LedgerIndex, keys: Sequence[str], defaults: Mapping[str, Value]
) -> pa.Table:
    identity = [rows.as_json(index.matching.series, spelt, {}), rows.moments(index.matching.time)]
    origin = [rows.as_json(keys, to_json, {}), rows["model_id"], rows.has(defaults)]
    numbers = map(rows.numbers, (index.forecast, *index.quantiles))
    return pa.table([*identity, *origin, *numbers], schema=forecasts_schema(index))


def row_label(matching: Matching, series: str, moment: datetime | None) -> str:
    values = json.loads(series) | ({matching.time: spelt(moment)} if matching.time else {})
    return ", ".join(f"{name}={value!r}" for name, value in values.items())


def _is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))

"""Fits forecasts to a target's columns, and works out the wider columns that they need.

Forecasts of one schema are fitted as one table, since a call to Arrow costs more than a small forecast's rows do.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sweepfleet.base.values import spell
from sweepfleet.orchestrator.forecasts.base import MODEL_ID, Forecast, Labels, UnfitError
from sweepfleet.orchestrator.forecasts.casts import CANNOT, cast_column, cast_label, describe, is_blank, roomy, widest
from sweepfleet.orchestrator.forecasts.columns import Columns, Slot, listed, twins


class Placed(NamedTuple):
    """A forecast with its labels as the target holds them. Once it is fitted, `rows` has the target's types."""

    forecast: Forecast
    labels: Labels
    slot: Slot
    rows: pa.Table | None = None
    """None if it has no rows. A column that the forecast lacks is left out."""
    size: int = 0
    """About how many bytes those take."""


class Fitting:
    """`fitted` may be written only if `schema` is still that of `columns`. Otherwise widen those, and fit again.

    `can_have` says whether the target can add a column, or give one of its columns another type.
    """

    def __init__(self, columns: Columns, forecasts: Sequence[Placed], can_have: Callable[[pa.Field], bool]) -> None:
        self.fitted: list[Placed] = []
        self.errors: dict[Slot, str] = {}
        self._columns, self._can_have, self._fields = columns, can_have, columns.fields
        self._filled: set[str] = set()
        alike: dict[bytes, list[Placed]] = defaultdict(list)
        for each in forecasts:
            if each.forecast.rows.num_rows:
                alike[each.forecast.rows.schema.serialize().to_pybytes()].append(each)
            else:
                self.fitted.append(each)
        for group in alike.values():
            self._fit_or_split(group)

    @property
    def schema(self) -> pa.Schema:
        fields = list(self._fields.values())
        is_new = len(fields) > len(self._columns.fields)
        return pa.schema(sorted(fields, key=lambda field: is_new and field.name.lower() == MODEL_ID))

    def _fit_or_split(self, group: Sequence[Placed]) -> None:
        try:
            self._fit(group)
        except UnfitError as error:
            if len(group) == 1:
                self.errors[group[0].slot] = str(error)
            else:
                self._fit_or_split(group[: len(group) // 2])
                self._fit_or_split(group[len(group) // 2 :])

    def _fit(self, group: Sequence[Placed]) -> None:
        counts = [each.forecast.rows.num_rows for each in group]
        owners = pa.array(np.repeat(np.arange(len(group), dtype=np.int32), counts))
        own = _own_columns(group, owners)
        if not own:
            raise UnfitError("The forecast has no columns but keys and params. Add a column with what was predicted.")
        fields, arrays = dict(self._fields), dict[str, pa.ChunkedArray]()
        for name, column in own.items():
            fields[name.lower()] = field = self._field_for(name, column)
            arrays[field.name] = self._cast(column, field)
        # Only now, since a forecast that fails must not change the columns.
        self._fields = fields
        self._filled |= {name.lower() for name, column in own.items() if not is_blank(column)}
        for name in group[0].labels:
            arrays[fields[name].name] = pa.array([each.labels[name] for each in group], fields[name].type).take(owners)
        arrays[fields[MODEL_ID].name] = pa.array([each.forecast.model for each in group], pa.string()).take(owners)
        rows, start = pa.table(arrays), 0
        width = rows.nbytes // rows.num_rows + 1
        for each, count in zip(group, counts, strict=True):
            self.fitted.append(each._replace(rows=rows.slice(start, count), size=count * width))
            start += count

    def _field_for(self, name: str, column: pa.ChunkedArray) -> pa.Field:
        columns, field = self._columns, self._fields.get(name.lower())
        given = pa.null() if is_blank(column) else roomy(column.type)
        if field is None:
            if columns.is_fixed:
                raise UnfitError(
                    f'The forecast has a column "{name}", which {columns.target} lacks. sweepfleet never alters '
                    "a table that you made: add the column to it, or drop it in `predict`."
                )
            if not self._can_have(field := pa.field(name, given)):
                raise UnfitError(f'{columns.target} cannot hold the column "{name}", which is {given}. Cast it.')
            return field
        wider = widest(field.type, given)
        if wider is None and name.lower() not in self._filled:
            # The target agrees to this only if the column holds nothing but nulls.
            wider = given
        if wider is None or wider == field.type or columns.is_fixed or not self._can_have(field.with_type(wider)):
            return field
        return field.with_type(wider)

    def _cast(self, column: pa.ChunkedArray, field: pa.Field) -> pa.ChunkedArray:
        try:
            return cast_column(column, field.type)
        except CANNOT:
            raise UnfitError(
                f'The column "{field.name}" of {self._columns.target} holds {describe(field.type)}, and the forecast '
                f"has {describe(roomy(column.type))} there, which would not fit without loss. Cast or round the "
                "column in `predict` and `fallback`, give it a new name, or write to another target."
            ) from None


def _own_columns(group: Sequence[Placed], owners: pa.Array) -> dict[str, pa.ChunkedArray]:
    """Give the user's columns, without those that only repeat a label. `owners` gives each row's forecast."""
    rows = pa.concat_tables([each.forecast.rows for each in group])
    if same := twins(rows.column_names):
        raise UnfitError(f"The forecast's columns {listed(same)} have one name, apart from case. Rename one.")
    own = {}
    for name, column in zip(rows.column_names, rows.columns, strict=True):
        if name.lower() == MODEL_ID:
            raise UnfitError(f'The forecast has a column "{name}", which sweepfleet adds itself. Drop or rename it.')
        if name.lower() not in group[0].labels:
            own[name] = column
        elif not _repeats_label(name.lower(), column, group, owners):
            raise UnfitError(
                f'The forecast\'s column "{name}" has the name of a key or param, but other values than '
                f'"{spell(group[0].labels[name.lower()])}". Drop or rename the column.'
            )
    return own


def _repeats_label(name: str, column: pa.ChunkedArray, group: Sequence[Placed], owners: pa.Array) -> bool:
    with suppress(*CANNOT):
        kind = roomy(column.type)
        labels = pa.array([cast_label(each.labels[name], kind) for each in group], kind)
        return bool(cast_column(column, kind).equals(pa.chunked_array([labels.take(owners)])))
    return False


def joined(tables: Sequence[pa.Table], schema: pa.Schema) -> pa.Table:
    """Give fitted rows as one table with all of the target's columns. A column that some lack is null there."""
    return pa.concat_tables([schema.empty_table(), *tables], promote_options="default")

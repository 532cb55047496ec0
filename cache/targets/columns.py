"""A target's columns: which ones a new target gets, and how a forecast is fitted to those that it has."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa

from sweepfleet.base.values import Value, spell
from sweepfleet.cache.targets.base import MODEL_ID, Forecast, Labels, TargetError, UnfitError
from sweepfleet.cache.targets.casts import CANNOT, cast_column, cast_label, describe, label_type, roomy


@dataclass(frozen=True)
class Fitted:
    """A forecast in the target's columns and types."""

    labels: dict[str, pa.Scalar]
    rows: pa.Table

    def identity(self) -> tuple[tuple[str, str | None], ...]:
        """Forecasts of one identity replace each other."""
        return tuple(sorted((name.lower(), spell(value.as_py())) for name, value in self.labels.items()))


class Columns:
    """The columns that a target has. Names match whatever their case, as they do in Snowflake and DuckDB."""

    def __init__(self, target: str, schema: pa.Schema, labels: Iterable[str]) -> None:
        self.schema, self.labels = schema, list(labels)
        self._target = target
        self._fields = {field.name.lower(): field for field in schema}
        ours = _folded([*self.labels, MODEL_ID])
        self._own = [field for field in schema if field.name.lower() not in ours]

    def check(self, names: Sequence[str], labels: Sequence[Labels]) -> None:
        """Refuse a batch whose labels do not fit."""
        if _folded(names) != _folded(self.labels):
            raise TargetError(
                f"The forecasts in {self._target} have the keys and params {_listed(self.labels)}, "
                f"but this batch has {_listed(names)}. Give it the same ones, or choose another target."
            )
        if twins := _twins(self.schema.names):
            raise TargetError(f"The columns {_listed(twins)} of {self._target} differ only by case. Rename one.")
        if missing := [name for name in (*names, MODEL_ID) if name.lower() not in self._fields]:
            raise TargetError(
                f"Each forecast has its keys, its params and {MODEL_ID}, but {self._target} lacks "
                f"{_listed(missing)}. Add what it lacks, or choose another target."
            )
        if self._fields[MODEL_ID].type != pa.string():
            raise TargetError(f'The column "{MODEL_ID}" of {self._target} must hold text. Change its type.')
        try:
            for each in labels:
                self._fit_labels(each)
        except UnfitError as error:
            raise TargetError(str(error)) from None

    def fit(self, forecast: Forecast) -> Fitted:
        labels, own, count = self._fit_labels(forecast.labels), own_rows(forecast), forecast.rows.num_rows
        given = {name.lower(): column for name, column in zip(own.column_names, own.columns, strict=True)}
        expected = [field.name for field in self._own]
        if given.keys() != _folded(expected) and (count or given):
            raise UnfitError(
                f"The forecast has the columns {_listed(own.column_names)}, but {self._target} has "
                f"{_listed(expected)}. Give the same columns from `predict` and `fallback`, or choose another target."
            )
        if not count:
            return Fitted(labels, self.schema.empty_table())
        constants = {**labels, self._fields[MODEL_ID].name: pa.scalar(forecast.model, pa.string())}
        arrays = {name: pa.repeat(value, count) for name, value in constants.items()}
        arrays |= {field.name: self._fit_column(given[field.name.lower()], field) for field in self._own}
        return Fitted(labels, pa.Table.from_arrays([arrays[name] for name in self.schema.names], schema=self.schema))

    def _fit_labels(self, labels: Labels) -> dict[str, pa.Scalar]:
        if _folded(labels) != _folded(self.labels):
            raise UnfitError(
                f"The forecast has the keys and params {_listed(labels)}, but {self._target} has "
                f"{_listed(self.labels)}. Choose another target."
            )
        fitted = {}
        for name, value in labels.items():
            field = self._fields[name.lower()]
            try:
                fitted[field.name] = cast_label(value, field.type)
            except CANNOT:
                raise UnfitError(
                    f'{name} is "{spell(value)}", but that column of {self._target} holds {describe(field.type)}. '
                    "Give it a value of that type, or choose another target."
                ) from None
        return fitted

    def _fit_column(self, column: pa.ChunkedArray, field: pa.Field) -> pa.ChunkedArray:
        try:
            return cast_column(column, field.type)
        except CANNOT:
            raise UnfitError(
                f'The column "{field.name}" of {self._target} holds {describe(field.type)}, and the forecast has '
                f"{describe(roomy(column.type))} there, which would not fit without loss. Cast or round the column in "
                "`predict` and `fallback`. If it is the target's type that is wrong, give the right one from both "
                "and write to a new target: the first forecast fixes the types."
            ) from None


def label_schema(labels: Sequence[Labels]) -> pa.Schema:
    """Give the label columns that a new target would get."""
    names = list(dict.fromkeys(name for each in labels for name in each))
    if twins := _twins([*names, MODEL_ID]):
        raise TargetError(
            f"The keys, the params and {MODEL_ID} each get a column in the target, where {_listed(twins)} "
            "would be the same one. Rename the key or the param."
        )
    return pa.schema((name, label_type([each.get(name) for each in labels])) for name in names)


def first_schema(labels: pa.Schema, forecast: Forecast, siblings: Sequence[Forecast]) -> pa.Schema:
    """Give the columns of a new target. Siblings have a say where the forecast has only nulls or whole numbers."""
    own = own_rows(forecast)
    if not own.num_columns:
        raise UnfitError("The forecast has no columns but keys and params. Add a column with what was predicted.")
    others = [field for sibling in siblings if sibling.rows.num_rows for field in sibling.rows.schema]
    fields = []
    for field in own.schema:
        kind = roomy(field.type)
        for other in (roomy(each.type) for each in others if each.name.lower() == field.name.lower()):
            if _is_untyped(kind) or (kind, other) == (pa.int64(), pa.float64()):
                kind = other
        if _is_untyped(kind):
            raise UnfitError(
                f'The column "{field.name}" has only nulls and no type, and the first forecast fixes the target\'s '
                "types. Give it one, as in pa.nulls(len(rows), pa.float64())."
            )
        fields.append(pa.field(field.name, kind))
    return pa.schema([*labels, *fields, pa.field(MODEL_ID, pa.string())])


def own_rows(forecast: Forecast) -> pa.Table:
    """Give the user's columns, without those that only repeat a label."""
    rows = forecast.rows
    if twins := _twins(rows.column_names):
        raise UnfitError(f"The forecast's columns {_listed(twins)} have one name, apart from case. Rename one.")
    labels = {name.lower(): value for name, value in forecast.labels.items()}
    repeats = [name for name in rows.column_names if name.lower() in labels]
    if MODEL_ID in _folded(rows.column_names):
        raise UnfitError(f'The forecast has a column "{MODEL_ID}", which sweepfleet adds itself. Drop or rename it.')
    for name in repeats:
        if not _repeats(rows[name], labels[name.lower()]):
            raise UnfitError(
                f'The forecast\'s column "{name}" has the name of a key or param, but other values than '
                f'"{spell(labels[name.lower()])}". Drop or rename the column.'
            )
    return rows.drop_columns(repeats) if repeats else rows


def _repeats(column: pa.ChunkedArray, label: Value) -> bool:
    with suppress(*CANNOT):
        values = cast_column(column, roomy(column.type)).unique()
        return all(value == cast_label(label, values.type) for value in values)
    return False


def _is_untyped(kind: pa.DataType) -> bool:
    return pa.types.is_null(kind) or any(_is_untyped(kind.field(place).type) for place in range(kind.num_fields))


def _folded(names: Iterable[str]) -> set[str]:
    return {name.lower() for name in names}


def _twins(names: Sequence[str]) -> list[str]:
    counts = Counter(name.lower() for name in names)
    return [name for name in names if counts[name.lower()] > 1]


def _listed(names: Iterable[str]) -> str:
    return f"({', '.join(names)})"

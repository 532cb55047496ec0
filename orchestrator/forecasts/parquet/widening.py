"""Gives every file of a Parquet target new columns, since polars and DuckDB need the same ones in all of them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from sweepfleet.orchestrator.forecasts.casts import CANNOT, cast_column
from sweepfleet.orchestrator.forecasts.parquet import layout
from sweepfleet.orchestrator.forecasts.parquet.data_set import DataSet
from sweepfleet.orchestrator.forecasts.parquet.layout import Head, Part


class LossError(ValueError):
    """A file has values that the column with this name would lose in its new type."""


def can_cast(files: DataSet, field: pa.Field) -> bool:
    """Say whether a column's values all fit this type. The newest files come first, as they most likely have any."""

    def fits(name: str) -> bool:
        if (found := files.read(name)) is None:
            return True
        with files.parsing(name):
            rows = layout.rows_of(found[0], [field.name])
        with suppress(LossError):
            conformed(rows, pa.schema([field]))
            return True
        return False

    return all(files.threads.map(fits, reversed(files.parts())))


def rewrite_all(files: DataSet, head: Head, schema: pa.Schema, live_days: Sequence[str]) -> None:
    """Other batches may do the same at once, and may still be writing the old columns for the `live_days`."""
    for day in live_days:
        _fence(files, head, schema, day)
    list(files.threads.map(lambda name: _rewrite(files, head, schema, name), files.parts()))


def _fence(files: DataSet, head: Head, schema: pa.Schema, day: str) -> None:
    """Give a date an open part with the new columns, so that a batch with the old ones cannot create the next part."""
    number = max(map(layout.part_number, files.parts(layout.part_prefix(day))), default=0)
    empty = layout.encode(schema.empty_table(), Part(head.labels, day, {}, head.revision, is_open=True))
    while True:
        part = _rewrite(files, head, schema, name := layout.part_name(day, number))
        if part.is_open if part else files.swap(name, empty, None):
            return
        number += part is not None


def _rewrite(files: DataSet, head: Head, schema: pa.Schema, name: str) -> Part | None:
    while found := files.read(name):
        if (part := files.parse(name, found[0])).revision >= head.revision:
            return part
        with files.parsing(name):
            rows = layout.rows_of(found[0])
        part = replace(part, revision=head.revision)
        if files.swap(name, layout.encode(conformed(rows, schema), part), found[1]):
            return part
    return None


def conformed(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    arrays = []
    for each in schema:
        try:
            has_it = each.name in rows.column_names
            arrays.append(cast_column(rows[each.name], each.type) if has_it else pa.nulls(len(rows), each.type))
        except CANNOT:
            raise LossError(each.name) from None
    return pa.Table.from_arrays(arrays, schema=schema)

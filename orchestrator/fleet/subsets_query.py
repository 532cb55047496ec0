"""Turns the result of a fleet's subsets query into keys that find their rows again."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.units import counted
from sweepfleet.base.values import Kind, Value, as_value
from sweepfleet.cache.sql import Dialect, Query
from sweepfleet.orchestrator.fleet.subsets import MAX_SUBSETS, Subset

Ask = Callable[[Query, int], pa.Table]

_KINDS: tuple[tuple[Callable[[pa.DataType], bool], Kind | None], ...] = (
    (pa.types.is_string, "text"),
    (pa.types.is_large_string, "text"),
    (pa.types.is_integer, "integer"),
    (pa.types.is_floating, "float"),
    (pa.types.is_decimal, "decimal"),
    (pa.types.is_boolean, "boolean"),
    (pa.types.is_date, "date"),
    (pa.types.is_timestamp, "timestamp"),
    (pa.types.is_null, None),
)


class QueriedSubsets:
    """`rows` are the keys that can be bound, and `warnings` name the others."""

    def __init__(self, query: Query, dialect: Dialect, ask: Ask) -> None:
        table = ask(query, MAX_SUBSETS)
        self._schema = table.schema
        self.kinds = {column.name: _kind_of(column) for column in table.schema}
        for place, column in enumerate(table.schema):
            # Snowflake's timestamps have lost their nanoseconds by now, so the source must be asked.
            if (
                table
                and self.kinds[column.name] == "timestamp"
                and (dialect == "snowflake" or column.type.unit == "ns")
            ):
                _refuse_nanoseconds(column.name, ask(_with_nanoseconds(query, dialect, place, table.num_columns), 1))
        # A query without ORDER BY gives its rows in any order, and a batch should read the same each time.
        table = table.sort_by([(name, "ascending") for name in self.kinds])
        self.rows: list[dict[str, Value]] = []
        unusable = []
        for cells in zip(*table.columns, strict=True):
            row = dict(zip(self.kinds, cells, strict=True))
            try:
                self.rows.append({name: as_value(cell.as_py()) for name, cell in row.items()})
            except (SweepfleetError, OverflowError, ValueError):
                unusable.append(",".join(f"{name}={cell.cast(pa.string())}" for name, cell in row.items()))
        self.warnings = [_left_out(unusable)] if unusable else []
        if unusable and not self.rows:
            raise SweepfleetError(self.warnings[0])

    def as_queried(self, subset: Subset) -> Mapping[str, Any]:
        """Give a typed key as the query would: a column of 32-bit floats holds 2.1 as 2.0999999046325684."""
        narrow = [column.name for column in self._schema if column.type == pa.float32()]
        return {**subset.values, **{name: pa.scalar(subset.values[name], pa.float32()).as_py() for name in narrow}}


def _kind_of(column: pa.Field) -> Kind | None:
    for matches, kind in _KINDS:
        if matches(column.type):
            return kind
    raise SweepfleetError(f'The key column "{column.name}" is of type {column.type}. Cast it to text in `subsets`.')


def _with_nanoseconds(query: Query, dialect: Dialect, place: int, width: int) -> Query:
    names, key = ", ".join(f"k{n}" for n in range(width)), f"k{place}"
    finer = f"{key} <> date_trunc('microsecond', {key})"
    return replace(query, sql=f"select {key} from {query.bracketed(dialect)} as q({names}) where {finer} limit 1")


def _refuse_nanoseconds(name: str, found: pa.Table) -> None:
    if found:
        raise SweepfleetError(
            f"The key {name}={found[0][0].cast(pa.string())} has digits below a microsecond, which a subset's key "
            f"cannot hold. Write date_trunc('microsecond', {name}) for {name}, in `subsets` and in the query."
        )


def _left_out(labels: list[str]) -> str:
    return (
        f"The subsets query gives {counted(len(labels), 'key')} that cannot be bound in SQL, whose rows are not "
        f"trained: {'; '.join(labels[:5])}. A key must be finite, and a date must lie in the years 1 to 9999. "
        "Leave such rows out with WHERE, or turn their key into NULL in both queries."
    )

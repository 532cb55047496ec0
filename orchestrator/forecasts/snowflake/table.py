"""A Snowflake target's table: reads its columns, makes it, and widens it if sweepfleet made it."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress

import pyarrow as pa

from sweepfleet.cache.sources.snowflake.types import exact_type
from sweepfleet.orchestrator.forecasts.base import TargetError
from sweepfleet.orchestrator.forecasts.casts import widest
from sweepfleet.orchestrator.forecasts.columns import Columns
from sweepfleet.orchestrator.forecasts.snowflake.session import RefusedError, TargetSession
from sweepfleet.orchestrator.forecasts.snowflake.sql import definitions, literal, quoted, sql_type

_MADE_BY_US, _FIRST_FLEET = "Forecasts from sweepfleet, replaced by ", ", first written by "
_COMMENT = re.compile(rf'{_MADE_BY_US}(\[.*\])(?:{_FIRST_FLEET}(".*"))?')
# Snowflake cannot change a column's type, so a column of the new type takes its place. These end the two names.
_NEW, _OLD = "$SWEEPFLEET_NEW", "$SWEEPFLEET_OLD"


class TargetTable:
    """`alone` keeps other batches from changing the columns at the same time."""

    def __init__(
        self, name: str, parts: Sequence[str], session: TargetSession, alone: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self.sql_name = ".".join(map(quoted, parts))
        self.first_fleet: str | None = None
        self._has_signed = False
        self._name, self._parts, self._session, self._alone = name, parts, session, alone

    def columns(self, labels: Sequence[str]) -> Columns | None:
        """A table that the user made does not say which of its columns are labels, so it is taken to have these."""
        found = self._session.attempt(lambda: self._describe(labels))
        if found and any(name.endswith((_NEW, _OLD)) for name in found.schema.names):
            with self._alone():
                self._session.attempt(self._finish_retyping)
            return self.columns(labels)
        return found

    def create(self, schema: pa.Schema, labels: Sequence[str], fleet: str) -> None:
        create = f"create table if not exists {self.sql_name} ({definitions(schema)})"
        self._session.attempt(lambda: self._session.run(f"{create} comment = {_comment(labels, fleet)}"))

    def sign(self, columns: Columns, fleet: str) -> None:
        """Name the fleet in a table that release 0.2 made. A role that does not own the table goes on without that."""
        if not (self.first_fleet or columns.is_fixed or self._has_signed):
            self._has_signed = True
            sql = f"comment on table {self.sql_name} is {_comment(columns.labels, fleet)}"
            with suppress(RefusedError):
                self._session.attempt(lambda: self._session.run(sql))

    def can_retype(self, old: pa.Field, kind: pa.DataType) -> bool:
        name = quoted(old.name)
        changes = f"{name} is not null"
        if widest(old.type, kind) is not None:
            changes = f"{name}::{sql_type(kind)}::{sql_type(old.type)} <> {name}"
        try:
            sql = f"select 1 from {self.sql_name} where {changes} limit 1"
            return not self._session.attempt(lambda: self._session.run(sql).fetchall())
        except RefusedError:
            return False

    def widen(self, old: Columns, schema: pa.Schema) -> None:
        def alter() -> None:
            # If another batch was first, the caller looks at the columns again.
            if not self._schema().equals(old.schema):
                return
            for field in schema:
                if (known := old.fields.get(field.name.lower())) is None:
                    self._alter(f"add column if not exists {definitions(pa.schema([field]))}")
                elif known.type != field.type:
                    self._alter(f"add column if not exists {quoted(known.name + _NEW)} {sql_type(field.type)}")
            self._finish_retyping()

        with self._alone():
            self._session.attempt(alter)

    def _finish_retyping(self) -> None:
        """The columns' names say how far a change has come, so any batch can go on from where one was killed."""
        schema = self._schema()
        for name in {
            each.removesuffix(_NEW).removesuffix(_OLD) for each in schema.names if each.endswith((_NEW, _OLD))
        }:
            own, new, old = (quoted(name + end) for end in ("", _NEW, _OLD))
            if name + _OLD not in schema.names:
                self._copy(schema.field(name), schema.field(name + _NEW))
                self._alter(f"rename column {own} to {old}")
            if name + _NEW in schema.names:
                self._alter(f"rename column {new} to {own}")
            # Other batches may have added rows since the first copy.
            self._copy((now := self._schema()).field(name + _OLD), now.field(name))
            self._alter(f"drop column {old}")

    def _copy(self, source: pa.Field, to: pa.Field) -> None:
        old, new = quoted(source.name), quoted(to.name)
        # Between other types, the column has only nulls. Going by way of text lets even that cast compile.
        value = old if widest(source.type, to.type) is not None else f"{old}::VARCHAR"
        update = f"update {self.sql_name} set {new} = {value}::{sql_type(to.type)}"
        self._session.run(f"{update} where {new} is null and {old} is not null")

    def _alter(self, change: str) -> None:
        self._session.run(f"alter table {self.sql_name} {change}")

    def _describe(self, labels: Sequence[str]) -> Columns | None:
        found = self._session.run(
            f"select comment from {quoted(self._parts[0])}.information_schema.tables "
            "where table_catalog = ? and table_schema = ? and table_name = ?",
            list(self._parts),
        ).fetchall()
        if not found:
            return None
        if ours := _COMMENT.fullmatch(found[0][0] or ""):
            labels, self.first_fleet = json.loads(ours[1]), json.loads(ours[2] or "null")
        return Columns(self._name, self._schema(), labels, is_fixed=not ours)

    def _schema(self) -> pa.Schema:
        described = self._session.run(f"select * from {self.sql_name} limit 0").description
        kinds = {column.name: exact_type(column) for column in described}
        if unknown := [name for name, kind in kinds.items() if kind is None]:
            raise TargetError(
                f'The column "{unknown[0]}" of {self._name} has a type that forecasts cannot be written to. '
                "Use numbers, text, booleans, dates, times, timestamps, arrays and objects."
            )
        return pa.schema(kinds.items())


def _comment(labels: Sequence[str], fleet: str) -> str:
    return literal(f"{_MADE_BY_US}{json.dumps(list(labels))}{_FIRST_FLEET}{json.dumps(fleet)}")

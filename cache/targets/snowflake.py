"""A Snowflake table as a target. Rows are loaded into a temporary table, and swapped in by one transaction."""

import json
import re
import tempfile
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq
import tenacity
from snowflake.connector import errors

from sweepfleet.cache.sources import snowflake_sessions as sessions
from sweepfleet.cache.sources.base import SourceError, TransientError
from sweepfleet.cache.sources.snowflake_login import find_login
from sweepfleet.cache.sources.snowflake_types import exact_type, sql_type
from sweepfleet.cache.targets.base import MODEL_ID, TargetError, UnfitError
from sweepfleet.cache.targets.columns import Columns, Fitted
from sweepfleet.cache.targets.table import TableTarget

T = TypeVar("T")

BACK_OFF = tenacity.wait_exponential(multiplier=1, max=15)

_TRIES = 5
_COMMENT = "Forecasts from sweepfleet, replaced by "


class _RefusedError(TargetError):
    """Snowflake refused a statement, perhaps for the sake of one row."""


class SnowflakeTarget(TableTarget):
    def __init__(self, name: str, parts: Sequence[str], connection: str | None) -> None:
        super().__init__(name)
        self._parts, self._connection = parts, connection
        self._table = ".".join(map(_quoted, parts))
        self._session: sessions.Session | None = None
        self._scratch = ""

    def close(self) -> None:
        # The session has another schema now, so no query may have it. Its temporary objects end with it.
        if session := self._session:
            self._session = None
            sessions.discard(session)

    def _find_columns(self) -> Columns | None:
        return self._attempt(self._describe)

    def _describe(self) -> Columns | None:
        database, schema, table = self._parts
        found = self._run(
            f"select comment from {_quoted(database)}.information_schema.tables "
            "where table_catalog = ? and table_schema = ? and table_name = ?",
            [database, schema, table],
        ).fetchall()
        if not found:
            return None
        described = self._run(f"select * from {self._table} limit 0").description
        fields = [pa.field(column.name, exact_type(column) or pa.null()) for column in described]
        if unknown := [field.name for field in fields if not sql_type(field.type)]:
            raise TargetError(
                f'The column "{unknown[0]}" of {self.name} has a type that forecasts cannot be written to. '
                "Use numbers, text, booleans, dates, times and timestamps."
            )
        # A table that the user made does not say which of its columns are labels.
        labels, comment = self._labels.names, found[0][0] or ""
        if comment.startswith(_COMMENT):
            with suppress(ValueError):
                labels = json.loads(comment.removeprefix(_COMMENT))
        return Columns(self.name, pa.schema(fields), labels)

    def _offer_columns(self, schema: pa.Schema) -> None:
        if unknown := [field for field in schema if not sql_type(field.type)]:
            raise UnfitError(
                f'The column "{unknown[0].name}" is {unknown[0].type}, which cannot be written to Snowflake. '
                "Give numbers, text, booleans, dates, times or timestamps from `predict`."
            )
        comment = _literal(_COMMENT + json.dumps(self._labels.names))
        create = f"create table if not exists {self._table} ({_definitions(schema)}) comment = {comment}"
        try:
            self._attempt(lambda: self._run(create))
        except _RefusedError as error:
            self._try_writing()
            raise UnfitError(f"{self.name} cannot be made with the forecast's columns. {error.__cause__}") from None

    def _try_writing(self) -> None:
        if columns := self._columns:
            self._attempt(lambda: self._swap(self._table, columns, []))
            return
        # The table's own columns are not known yet, and a temporary one would need no right to create tables.
        probe = f"SWEEPFLEET_PROBE_{uuid.uuid4().hex.upper()}"
        schema = pa.schema([("LABEL", pa.string()), (MODEL_ID.upper(), pa.string())])
        self._attempt(lambda: self._run(f"create table if not exists {probe} ({_definitions(schema)})"))
        try:
            self._attempt(lambda: self._swap(probe, Columns(probe, schema, ["LABEL"]), []))
        finally:
            self._attempt(lambda: self._run(f"drop table if exists {probe}"))

    def _write(self, columns: Columns, forecasts: Sequence[Fitted]) -> list[str | None]:
        try:
            self._attempt(lambda: self._swap(self._table, columns, forecasts))
        except _RefusedError as error:
            if len(forecasts) == 1:
                self._try_writing()
                return [f"{error.__cause__} Make the forecast fit the types and constraints of {self.name}."]
            half = len(forecasts) // 2
            return self._write(columns, forecasts[:half]) + self._write(columns, forecasts[half:])
        return [None] * len(forecasts)

    def _swap(self, table: str, columns: Columns, forecasts: Sequence[Fitted]) -> None:
        """Replace the forecasts' rows. Doing it twice does no harm, so it may follow a commit whose answer was lost."""
        names = columns.schema.names
        self._load(_with_markers(columns.schema, forecasts))
        labels = {name.lower() for name in columns.labels}
        matches = [
            f"{table}.{_quoted(name)} is not distinct from markers.C{place}"
            for place, name in enumerate(names)
            if name.lower() in labels
        ]
        self._run("begin")
        try:
            # The DELETE locks the table until the commit, so two batches take turns.
            self._run(
                f"delete from {table} using (select * from {self._scratch} where MARKER) as markers "
                f"where {' and '.join(matches) or 'true'}"
            )
            inserted = self._run(
                f"insert into {table} ({', '.join(map(_quoted, names))}) "
                f"select {', '.join(f'C{place}' for place in range(len(names)))} from {self._scratch} where not MARKER"
            )
            _require_count(inserted.rowcount, sum(forecast.rows.num_rows for forecast in forecasts))
            self._run("commit")
        except BaseException:
            try:
                self._run("rollback")
            except Exception:
                # The next DDL statement on this session would commit the DELETE.
                self.close()
            raise

    def _load(self, rows: pa.Table) -> None:
        """Put these rows, and no others, into the temporary table."""
        self._run(f"create or replace temporary table {self._scratch} ({_definitions(rows.schema)})")
        with tempfile.TemporaryDirectory(prefix="sweepfleet-") as folder:
            file = Path(folder, f"{uuid.uuid4().hex}.parquet")
            pq.write_table(rows, file)
            self._run(f"put {_literal(f'file://{file}')} @{self._scratch} auto_compress = false overwrite = true")
        values = ", ".join(f"$1:{field.name}::{sql_type(field.type)}" for field in rows.schema)
        # Without logical types Snowflake misreads timestamps, and by default it takes binary values for text.
        self._run(
            f"copy into {self._scratch} from (select {values} from @{self._scratch}/{file.name}) "
            "file_format = (type = parquet use_logical_type = true binary_as_text = false null_if = ()) purge = true"
        )
        _require_count(self._run(f"select count(*) from {self._scratch}").fetchone()[0], rows.num_rows)

    def _run(self, sql: str, values: Sequence[str] | None = None) -> Any:
        assert self._session is not None
        return self._session.cursor().execute(sql, values)

    def _attempt(self, work: Callable[[], T]) -> T:
        """Do the work, from its start and in a new session if a fault may pass."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(TransientError),
            stop=tenacity.stop_after_attempt(_TRIES),
            wait=BACK_OFF,
            reraise=True,
        )
        try:
            return retrying(lambda: self._in_session(work))
        except SourceError as error:
            raise TargetError(f"The target {self.name} cannot be written. {error}") from None

    def _in_session(self, work: Callable[[], T]) -> T:
        login = find_login(self._connection)
        try:
            if self._session is None:
                self._session = sessions.take(login)
                self._prepare_session()
            return work()
        except (errors.Error, OSError) as error:
            self.close()
            explained = sessions.explain(error, login)
            if isinstance(explained, TransientError):
                raise explained from None
            raise _RefusedError(
                f"The target {self.name} cannot be written. {explained} Check that its database and schema exist, "
                "that the connection has a warehouse, and that its role may create the table, or select from it, "
                "insert and delete."
            ) from explained

    def _prepare_session(self) -> None:
        self._scratch = f"SWEEPFLEET_LOAD_{uuid.uuid4().hex.upper()}"
        self._run(f"use schema {'.'.join(map(_quoted, self._parts[:2]))}")
        self._run(f"create temporary stage {self._scratch}")


def _with_markers(schema: pa.Schema, forecasts: Sequence[Fitted]) -> pa.Table:
    """Give the rows under plain names, and a marker with the labels of each forecast, since one may have no rows."""
    markers = [pa.array([forecast.labels.get(field.name) for forecast in forecasts], field.type) for field in schema]
    rows = pa.concat_tables([pa.Table.from_arrays(markers, schema=schema), *(each.rows for each in forecasts)])
    is_marker = pa.chunked_array([pa.repeat(True, len(forecasts)), pa.repeat(False, rows.num_rows - len(forecasts))])
    return rows.rename_columns([f"C{place}" for place in range(len(schema))]).append_column("MARKER", is_marker)


def _require_count(found: int, sent: int) -> None:
    if found != sent:
        raise TransientError(f"Snowflake took {found:,} of {sent:,} rows, so none were replaced. Run again.")


def _definitions(schema: pa.Schema) -> str:
    # In capitals, a plain name can be queried without quotes.
    names = [name.upper() if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_$]*", name) else name for name in schema.names]
    return ", ".join(f"{_quoted(name)} {sql_type(kind)}" for name, kind in zip(names, schema.types, strict=True))


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _literal(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "''") + "'"

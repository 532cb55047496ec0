"""Writes a Snowflake target. Rows are loaded into a temporary table, and swapped in by one transaction."""

import sys
import tempfile
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from sweepfleet.base.values import key_of, spell
from sweepfleet.cache.sources import SnowflakeSource, fetch
from sweepfleet.cache.sources.base import SourceError, TransientError, blaming
from sweepfleet.cache.sources.snowflake.login import find_login
from sweepfleet.cache.sources.snowflake.sessions import BadValueError
from sweepfleet.cache.sql import Query
from sweepfleet.cache.store import Store
from sweepfleet.cache.store.leases import Lease
from sweepfleet.orchestrator.forecasts.base import MODEL_ID, RUN_DATE, ChangedError, TargetError
from sweepfleet.orchestrator.forecasts.casts import JSON
from sweepfleet.orchestrator.forecasts.columns import Columns, slot_of
from sweepfleet.orchestrator.forecasts.fitting import Placed
from sweepfleet.orchestrator.forecasts.rules import Author, Stamp
from sweepfleet.orchestrator.forecasts.snowflake.session import RefusedError, TargetSession
from sweepfleet.orchestrator.forecasts.snowflake.sql import definitions, literal, quoted, sql_type
from sweepfleet.orchestrator.forecasts.snowflake.stamps import StoredStamps
from sweepfleet.orchestrator.forecasts.snowflake.table import TargetTable
from sweepfleet.orchestrator.forecasts.target import Target


class SnowflakeTarget(Target):
    def __init__(
        self,
        name: str,
        author: Author,
        parts: Sequence[str],
        connection: str | None,
        store: Store,
        cancel: threading.Event,
    ) -> None:
        super().__init__(name, author)
        try:
            folder = f"targets/{key_of(find_login(connection).identity()['account'], parts)}"
        except SourceError as error:
            raise TargetError(f"The target {name} cannot be written. {error}") from None
        self._session = TargetSession(name, parts[:2], connection, cancel)
        self._table = TargetTable(name, parts, self._session, lambda: Lease(store, folder).held(cancel))
        self._stored, self._run = StoredStamps(store.locate(folder)), self._session.run
        self._columns, self._source, self._cancel = self._first, SnowflakeSource(connection), cancel
        # The rows that each forecast of a date would replace, when they were last counted.
        self._counts: dict[str, dict[str, int]] = {}

    @property
    def waiting_for(self) -> str | None:
        return self._session.waiting_for

    def close(self) -> None:
        self._session.close()
        self._stored.close()

    def _read_columns(self) -> Columns | None:
        found = self._table.columns(self._first.labels)
        self._columns = found or self._first
        return found

    def _create(self, schema: pa.Schema) -> None:
        self._table.create(schema, self._first.labels, self._author.fleet)

    def _can_have(self, field: pa.Field) -> bool:
        old = None if self._columns is self._first else self._columns.fields.get(field.name.lower())
        return bool(sql_type(field.type)) and (old is None or self._table.can_retype(old, field.type))

    def _widen(self, schema: pa.Schema) -> None:
        self._table.widen(self._columns, schema)

    def _days(self, after: str | None = None) -> set[str]:
        if (field := self._columns.fields.get(RUN_DATE)) is None or RUN_DATE not in map(
            str.lower, self._columns.labels
        ):
            return {""}
        later = f" where {quoted(field.name)} > cast(? as {sql_type(field.type)})" if after else ""
        sql = f"select distinct {quoted(field.name)} from {self._table.sql_name}{later}"
        found = self._session.attempt(lambda: self._run(sql, [after] if after else None).fetchall())
        return {spell(day) or "" for (day,) in found}

    def _rows(self, day: str) -> pa.Table:
        field, sql = self._columns.fields.get(RUN_DATE), f"select * from {self._table.sql_name}"
        if field and day:
            sql += f" where {quoted(field.name)} = cast(:day as {sql_type(field.type)})"
        query = Query(sql, {"day": day}, {"fleet": self._author.fleet})
        with blaming(f"Reading the target {self.name}"):
            return fetch(self._source, query, self._cancel, max_rows=sys.maxsize)

    def _is_stamped(self, day: str) -> bool:
        return bool(self._table.first_fleet or self._stored.read(day))

    def _stamps(self, day: str, placed: Sequence[Placed] | None = None) -> Mapping[str, Stamp]:
        """The table says which rows there are, and the stamps who wrote them."""
        stored, unknown = self._stored.read(day), Stamp(0, self._table.first_fleet)
        counts = self._session.attempt(lambda: self._count(day, placed))
        if placed is None:
            return {series: stored.get(series, unknown)._replace(rows=rows) for series, rows in counts.items()}
        self._counts[day], asked = counts, {each.slot.series for each in placed}
        if not asked.issuperset(counts):
            raise TargetError(
                f"{self.name} takes different keys for the same one, so a subset would replace another's rows. "
                "Give its key columns no collation."
            )
        known = (series for series in asked if series in stored or series in counts)
        return {series: stored.get(series, unknown)._replace(rows=counts.get(series, 0)) for series in known}

    def _count(self, day: str, placed: Sequence[Placed] | None) -> dict[str, int]:
        fields = [self._columns.fields[name.lower()] for name in self._columns.labels]
        keys, table = [f"target.{quoted(field.name)}" for field in fields], f"{self._table.sql_name} as target"
        labels, matches, values = self._matching(day, placed)
        sql = f"select {', '.join([*keys, 'count(*)'])} from {table}, {labels} where {matches}"
        found = self._run(f"{sql} group by {', '.join(keys)}" if keys else sql, values).fetchall()
        return {slot_of(dict(zip(self._columns.labels, row, strict=False))).series: row[-1] for row in found}

    def _matching(self, day: str, placed: Sequence[Placed] | None) -> tuple[str, str, list[str | None]]:
        """Give a list of labels, the condition that joins the target to it, and the values to bind in both."""
        names = [name.lower() for name in self._columns.labels]
        listed = [name for name in names if name != RUN_DATE and placed]
        # The date is compared with a constant, so that Snowflake reads no other date's rows.
        others = {name: f"labels.C{place}" for place, name in enumerate(listed)}
        others |= {RUN_DATE: "?"} if RUN_DATE in names else {}
        values = [spell(each.labels[name]) for each in placed or () for name in listed]
        fields = self._columns.fields
        matches = [
            f"target.{quoted(fields[name].name)} is not distinct from cast({other} as {sql_type(fields[name].type)})"
            for name, other in others.items()
        ]
        rows = ", ".join([f"(0{', ?' * len(listed)})"] * (len(placed) if placed else 1))
        labels = f"(values {rows}) as labels (ANY_ROW{''.join(f', C{place}' for place in range(len(listed)))})"
        return labels, " and ".join(matches) or "true", values + [day or None] * (RUN_DATE in names)

    def _try_writing(self, columns: Columns | None) -> None:
        def probe(table: str, model_id: str) -> None:
            self._load(pa.table({"C0": pa.array([], pa.string())}))
            self._run(f"insert into {table} ({quoted(model_id)}) select C0 from {self._session.scratch}")
            # Snowflake checks the right before it waits for the lock, and the training need not wait with it.
            self._run(f"delete from {table} where false", waits=False)

        if columns:
            self._session.attempt(lambda: probe(self._table.sql_name, columns.fields[MODEL_ID].name))
            return
        # The table's own columns are not known yet, and a temporary one would need no right to create tables.
        name = f"SWEEPFLEET_PROBE_{uuid.uuid4().hex.upper()}"
        self._session.attempt(lambda: self._run(f"create table if not exists {name} (MODEL_ID VARCHAR)"))
        try:
            self._session.attempt(lambda: probe(name, "MODEL_ID"))
        finally:
            self._session.attempt(lambda: self._run(f"drop table if exists {name}"))

    def _write(self, columns: Columns, day: str, fitted: Sequence[Placed]) -> Iterator[tuple[Placed, str | None]]:
        self._table.sign(columns, self._author.fleet)
        try:
            self._session.attempt(lambda: self._swap(day, fitted))
        except RefusedError as error:
            if (now := self._read_columns()) and not now.schema.equals(columns.schema):
                raise ChangedError from error
            if not isinstance(error.__cause__, BadValueError):
                raise
            if len(fitted) == 1:
                yield fitted[0], f"{error.__cause__} Make the forecast fit the types and constraints of {self.name}."
            else:
                yield from self._write(columns, day, fitted[: len(fitted) // 2])
                yield from self._write(columns, day, fitted[len(fitted) // 2 :])
        else:
            yield from ((each, None) for each in fitted)

    def _swap(self, day: str, fitted: Sequence[Placed]) -> None:
        """Replace the forecasts' rows. Doing it twice does no harm, so it may follow a commit whose answer was lost."""
        expected = sum(self._counts[day].get(each.slot.series, 0) for each in fitted)
        tables = [each.rows for each in fitted if each.rows]
        insert = self._prepare_insert(pa.concat_tables(tables, promote_options="default")) if tables else None
        labels, matches, values = self._matching(day, fitted)
        self._run("begin")
        try:
            # A DELETE locks the table until the commit, but Snowflake does not promise that of one that finds no row.
            if insert and not expected:
                expected = self._run(f"{insert} limit 1").rowcount
            delete = f"delete from {self._table.sql_name} as target using {labels} where {matches}"
            if self._run(delete, values).rowcount > expected:
                raise ChangedError
            if insert:
                _require_count(self._run(insert).rowcount, sum(map(len, tables)))
            self._stored.update(day, {each.slot.series: self._stamp(each) for each in fitted})
            self._run("commit")
        except BaseException:
            self._session.roll_back()
            raise

    def _prepare_insert(self, rows: pa.Table) -> str:
        """Load the rows, and give the statement that inserts them."""
        texts = [each.cast(pa.string()) if each.type == JSON else each for each in rows.columns]
        self._load(pa.table(texts, [f"C{place}" for place in range(len(texts))]))
        values = (f"parse_json(C{n})" if kind == JSON else f"C{n}" for n, kind in enumerate(rows.schema.types))
        into = f"{self._table.sql_name} ({', '.join(map(quoted, rows.column_names))})"
        return f"insert into {into} select {', '.join(values)} from {self._session.scratch}"

    def _load(self, rows: pa.Table) -> None:
        """Put these rows, and no others, into the temporary table."""
        scratch = self._session.scratch
        self._run(f"create or replace temporary table {scratch} ({definitions(rows.schema)})")
        with tempfile.TemporaryDirectory(prefix="sweepfleet-") as folder:
            file = Path(folder, f"{uuid.uuid4().hex}.parquet")
            pq.write_table(rows, file)
            self._run(f"put {literal(f'file://{file}')} @{scratch} auto_compress = false overwrite = true")
        values = ", ".join(f"$1:{field.name}::{sql_type(field.type)}" for field in rows.schema)
        # Without logical types Snowflake misreads timestamps, and by default it takes binary values for text.
        self._run(
            f"copy into {scratch} from (select {values} from @{scratch}/{file.name}) "
            "file_format = (type = parquet use_logical_type = true binary_as_text = false null_if = ()) purge = true"
        )
        _require_count(self._run(f"select count(*) from {scratch}").fetchone()[0], rows.num_rows)


def _require_count(found: int, sent: int) -> None:
    if found != sent:
        raise TransientError(f"Snowflake took {found:,} of {sent:,} rows, so none were replaced. Run again.")

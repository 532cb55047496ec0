"""Runs a query over a folder's files in DuckDB."""

import glob
import re
import tempfile
import threading
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import duckdb
import pyarrow as pa

from sweepfleet.base.background import in_background
from sweepfleet.cache.sources.base import CANCEL_POLL, SourceError, raise_if_cancelled, require_distinct
from sweepfleet.cache.sources.files.catalog import Table, fingerprint, mentions, tables_for, unknown_table
from sweepfleet.cache.sources.files.csv_table import CsvTable
from sweepfleet.cache.sources.files.delimited import tidy_name
from sweepfleet.cache.sources.types import conform
from sweepfleet.cache.sql import Query, bind

_MEMORY_LIMIT = "2GB"  # for all queries of a process together; joins and sorts spill to disk beyond it
_BATCH_ROWS = 16_384
# DuckDB expands a SELECT with a PIVOT into several statements.
_QUERIES = (duckdb.StatementType.SELECT, duckdb.StatementType.MULTI)

_opening = threading.Lock()
_converting = threading.Lock()
_csv_tables: dict[Path, tuple[object, CsvTable]] = {}
_file_groups: dict[Path, tuple[object, dict[str, Sequence[Path]]]] = {}


def check(folder: Path, query: Query) -> None:
    """Have DuckDB resolve the query's tables, columns and types, without running it."""
    sql, values = bind(query, "duckdb")
    with _session(folder, query.sql, sql, threading.Event()) as session:
        require_distinct([name for name, *_ in session.execute(f"DESCRIBE {sql}", values).fetchall()])


def computed_paths(folder: Path, query: Query) -> list[str]:
    """Give the paths that read_parquet(:file) and its like are given."""
    _, values = bind(query, "duckdb")
    # DuckDB refuses a value that the statement does not use.
    sql = "select " + ", ".join([*(f"${n + 1}" for n in range(len(values))), *mentions(query.sql).path_sql])
    with _session(folder, "select 1", sql, threading.Event()) as session:
        given = session.sql(sql, params=values).to_arrow_table().columns[len(values) :]
    return [str(path) for each in given for path in (each[0] if pa.types.is_list(each.type) else each)]


@contextmanager
def read(folder: Path, query: Query, cancel: threading.Event) -> Iterator[pa.RecordBatchReader]:
    sql, values = bind(query, "duckdb")
    with _session(folder, query.sql, sql, cancel) as session, _interrupting(session, cancel):
        result = session.sql(sql, params=values).to_arrow_reader(_BATCH_ROWS)
        require_distinct(result.schema.names)
        # DuckDB sums integers in 128 bits, which reach Arrow as decimals.
        schema = pa.schema((f.name, pa.int64() if f.type == pa.decimal128(38, 0) else f.type) for f in result.schema)

        def batches() -> Iterator[pa.RecordBatch]:
            try:
                for batch in result:
                    raise_if_cancelled(cancel)
                    yield conform(batch, schema)
            except (OSError, pa.ArrowException) as error:
                raise_if_cancelled(cancel)
                raise _explained(error, folder) from error

        with result:
            yield pa.RecordBatchReader.from_batches(schema, batches())


@contextmanager
def _session(folder: Path, written: str, sql: str, cancel: threading.Event) -> Iterator[duckdb.DuckDBPyConnection]:
    """Give a connection of one query's own, in which the tables that it names are views."""
    with _opening:
        session = _database().cursor()
    try:
        if session.extract_statements(sql)[-1].type not in _QUERIES:
            raise SourceError(f"The query must be a SELECT statement, and is: {written.strip():.200}")
        # The machine's zone would make the same files give different rows on different nodes.
        session.execute(f"SET TimeZone = 'UTC'; SET file_search_path = {_literal(str(folder))}")
        # Writers leave NaN out of a column's minimum and maximum, so those alone cannot settle a filter.
        session.execute("SET parquet_can_have_nan = true")
        in_use = []  # A CSV table's copy lasts as long as something refers to it.
        for table in tables_for(folder, written):
            if table.is_csv:
                in_use.append(_csv_table(table.path, cancel))
            rows = _select_csv(in_use[-1], written) if table.is_csv else _select_parquet(session, table)
            session.execute(f"CREATE TEMPORARY VIEW {_identifier(table.name)} AS {rows}")
        yield session
    except duckdb.Error as error:
        raise_if_cancelled(cancel)
        raise _explained(error, folder) from error
    finally:
        session.close()


@cache
def _database() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            # It goes by path, and /dev/fd/N names one file after another.
            "enable_external_file_cache": False,
            "memory_limit": _MEMORY_LIMIT,
            "temp_directory": str(Path(tempfile.gettempdir(), f"sweepfleet-spill-{uuid.uuid4().hex}")),
        }
    )


def _csv_table(path: Path, cancel: threading.Event) -> CsvTable:
    while not _converting.acquire(timeout=CANCEL_POLL):
        raise_if_cancelled(cancel)
    try:
        stamp = fingerprint(path)
        if path not in _csv_tables or _csv_tables[path][0] != stamp:
            _csv_tables[path] = (stamp, CsvTable(path, cancel))
        return _csv_tables[path][1]
    finally:
        _converting.release()


def _select_csv(table: CsvTable, sql: str) -> str:
    as_written = {tidy_name(name): name for name in reversed(mentions(sql).columns)}
    # A query that names a column bears out the line that was taken for the header.
    if table.header_doubt and not as_written.keys() & table.columns:
        raise SourceError(table.header_doubt)
    for name, use in mentions(sql).uses:
        if doubt := table.doubts.get((tidy_name(name), use)):
            raise SourceError(doubt)
    columns = []
    for name in table.columns:
        # An ambiguous column that the query does not name fails it only if * reaches it.
        value = f"error({_literal(doubt)})" if (doubt := table.doubts.get((name, "any"))) else _identifier(name)
        columns.append(f"{value} AS {_identifier(as_written.get(name, name))}")
    return f"SELECT {', '.join(columns)} FROM read_parquet({_literal(table.parquet)})"


def _select_parquet(session: duckdb.DuckDBPyConnection, table: Table) -> str:
    partitioned = any("=" in str(file.parent.relative_to(table.path)) for file in table.files if file != table.path)
    groups: dict[str, Sequence[Path]] = {"": table.files}
    if len(table.files) > 1:
        stamp = list(map(fingerprint, table.files))
        if (known := _file_groups.get(table.path)) is None or known[0] != stamp:
            known = _file_groups[table.path] = (stamp, _group_by_casts(session, table.files))
        groups = known[1]
    return " UNION ALL BY NAME ".join(
        f"SELECT * {casts} FROM read_parquet({_paths(files)}, union_by_name = true, hive_partitioning = {partitioned})"
        for casts, files in groups.items()
    )


def _group_by_casts(session: duckdb.DuckDBPyConnection, files: Sequence[Path]) -> dict[str, Sequence[Path]]:
    """DuckDB unites timestamps in nanoseconds, which reach only from 1677 to 2262. Past that, use microseconds."""
    sql = f"SELECT name, file_name, duckdb_type FROM parquet_schema({_paths(files)})"
    fine, coarse = defaultdict[str, dict[Path, str]](dict), defaultdict[str, list[Path]](list)
    for name, file, kind in session.execute(sql).fetchall():
        if kind in ("TIMESTAMP_NS", "TIMESTAMPTZ_NS"):
            fine[name][Path(file)] = kind.removesuffix("_NS")
        elif str(kind).startswith(("TIMESTAMP", "DATE")):
            coarse[name].append(Path(file))
    casts = defaultdict[Path, list[str]](list)
    for name in sorted(fine.keys() & coarse.keys()):
        column, rows = _identifier(name), f"read_parquet({_paths(coarse[name])}, union_by_name = true)"
        beyond = f"SELECT 1 FROM {rows} WHERE {column} NOT BETWEEN '1677-09-22' AND '2262-04-11' LIMIT 1"
        if name in session.sql(f"FROM {rows}").columns and session.execute(beyond).fetchall():
            for file, kind in fine[name].items():
                casts[file].append(f"{column}::{kind} AS {column}")
    groups = defaultdict[str, list[Path]](list)
    for file in files:
        groups[f"REPLACE ({', '.join(casts[file])})" if casts[file] else ""].append(file)
    return dict(groups)


def _paths(files: Sequence[Path]) -> str:
    return f"[{', '.join(_literal(glob.escape(str(file))) for file in files)}]"


@contextmanager
def _interrupting(session: duckdb.DuckDBPyConnection, cancel: threading.Event) -> Iterator[None]:
    def watch(done: threading.Event) -> None:
        # Again and again, since an interrupt that comes before the query has started is forgotten.
        while not done.wait(CANCEL_POLL):
            if cancel.is_set():
                session.interrupt()

    with in_background(watch):
        yield


def _explained(error: Exception, folder: Path) -> SourceError:
    message = str(error).replace("LINE 1: DESCRIBE ", "LINE 1:          ")
    if missing := re.search(r'Table with name "?(.+?)"? does not exist', message):
        return unknown_table(folder, missing[1])
    return SourceError(f"The query failed on the files in {folder}. {message}")


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'

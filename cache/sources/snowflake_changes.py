"""Asks Snowflake whether the tables and views that some queries read have changed."""

import logging
import threading
from collections.abc import Mapping, Sequence

from sqlglot import exp

from sweepfleet.base.values import key_of
from sweepfleet.cache.sources.base import Source, SourceError, is_about_the_query
from sweepfleet.cache.sources.transfer import fetch
from sweepfleet.cache.sql import Query
from sweepfleet.cache.sql.statement import parse

log = logging.getLogger(__name__)

# A function that sqlglot does not know may be the user's own, and read any table. The others travel in time.
_UNSEEN = (exp.Anonymous, exp.AnonymousAggFunc, exp.HistoricalData, exp.Changes)


def last_changes(
    source: Source, statements: Sequence[str], tag: Mapping[str, str], cancel: threading.Event
) -> list[str | None]:
    """One query answers for all the statements. Its tokens rise with each change, and are no times."""
    named = [tables_read(sql) for sql in statements]
    tables = sorted({table for each in named for table in each or ()})
    calls = (f"system$last_change_commit_time({exp.Literal.string(name).sql('snowflake')})" for name in tables)
    sql = "select " + ", ".join(f"{call} as t{n}" for n, call in enumerate(calls))
    tokens: dict[str, object] = {}
    try:
        if tables:
            [row] = fetch(source, Query(sql, {}, tag), cancel, max_rows=1).to_pylist()
            tokens = {table: token for table, token in zip(tables, row.values(), strict=True) if token is not None}
    except SourceError as error:
        if not is_about_the_query(error):
            raise
        log.info("Snowflake cannot say whether %s changed, so the rows are pulled. %s", ", ".join(tables), error)
    return [
        None if each is None or not each <= tokens.keys() else key_of({table: str(tokens[table]) for table in each})
        for each in named
    ]


def tables_read(sql: str) -> set[str] | None:
    """Name the tables and views that a query reads. None means that it may also read something else."""
    statement = parse(sql, "snowflake")
    if statement is None or statement.tree.root().find(*_UNSEEN):
        return None
    tree = statement.tree.root()
    # $name is a variable of the session.
    if any(not each.name.isdecimal() for each in tree.find_all(exp.Parameter)):
        return None
    if not all(isinstance(each.this, exp.Func) for each in tree.find_all(exp.TableFromRows)):
        return None
    tables = [table for table in tree.find_all(exp.Table) if not statement.cte_of(table)]
    if not all(isinstance(part, exp.Identifier) for table in tables for part in (table.this, *table.parts)):
        return None
    spans = [span for table in tables if (span := statement.span_of(table))]
    return {sql[start:end] for start, end in spans} if len(spans) == len(tables) else None

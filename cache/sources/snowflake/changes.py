"""Asks Snowflake whether the tables and views that some queries read have changed."""

import logging
import re
import threading
from collections.abc import Iterable, Mapping, Sequence

import sqlglot
from sqlglot import exp
from sqlglot.optimizer.qualify_tables import qualify_tables

from sweepfleet.base.values import key_of
from sweepfleet.cache.sources.base import Source, SourceError, is_about_the_query
from sweepfleet.cache.sources.transfer import fetch
from sweepfleet.cache.sql import Query
from sweepfleet.cache.sql.statement import parse

log = logging.getLogger(__name__)

# A function that sqlglot does not know may be the user's own, and read any table. The others travel in time.
_UNSEEN = (exp.Anonymous, exp.AnonymousAggFunc, exp.HistoricalData, exp.Changes)
_VIEW = re.compile(r"\s*create (or replace )?((secure|recursive|temporary) )*view\b", re.IGNORECASE)


def last_changes(
    source: Source, statements: Sequence[str], tag: Mapping[str, str], cancel: threading.Event
) -> list[str | None]:
    """One query answers for all the statements. Its tokens rise with each change, and are no times."""
    named = [tables_read(sql) for sql in statements]
    tokens = _ask(source, "system$last_change_commit_time({})", named, tag, cancel)
    return [
        None if each is None or not each <= tokens.keys() else key_of({table: tokens[table] for table in each})
        for each in named
    ]


def views(
    source: Source, statements: Sequence[str], tag: Mapping[str, str], cancel: threading.Event
) -> list[list[str] | None]:
    """A view's token follows the tables that it reads, but neither its own SQL nor the clock.

    This takes a query for each level of views.
    """
    named = [tables_read(sql) for sql in statements]
    if not any(named):
        return [None if each is None else [] for each in named]
    # GET_DDL takes a view for a table too.
    found = _ask(source, "get_ddl('table', {})", named, tag, cancel)
    own = {name: sql for name, sql in found.items() if _VIEW.match(sql)}
    inner = dict(zip(own, views(source, [_body(name, sql) for name, sql in own.items()], tag, cancel), strict=True))
    return [
        None
        if each is None or any(inner.get(name, []) is None for name in each)
        else [sql for name in sorted(each & own.keys()) for sql in (own[name], *(inner[name] or []))]
        for each in named
    ]


def _body(view: str, definition: str) -> str:
    """Give a view's query, whose tables lie in the view's own schema unless it names another."""
    try:
        home, body = exp.to_table(view, dialect="snowflake"), sqlglot.parse_one(definition, read="snowflake").expression
    except sqlglot.errors.SqlglotError:
        return definition
    return qualify_tables(body, home.args.get("db"), home.args.get("catalog")).sql("snowflake") if body else definition


def _ask(
    source: Source, call: str, named: Iterable[set[str] | None], tag: Mapping[str, str], cancel: threading.Event
) -> dict[str, str]:
    """Call a function on all the tables in one query. It gives nothing if it fails for any of them."""
    if not (tables := sorted({table for each in named for table in each or ()})):
        return {}
    calls = (call.format(exp.Literal.string(name).sql("snowflake")) for name in tables)
    sql = "select " + ", ".join(f"{each} as t{n}" for n, each in enumerate(calls))
    try:
        [row] = fetch(source, Query(sql, {}, tag), cancel, max_rows=1).to_pylist()
    except SourceError as error:
        if not is_about_the_query(error):
            raise
        log.info("Snowflake cannot answer `%s`. %s", sql, error)
        return {}
    return {table: str(value) for table, value in zip(tables, row.values(), strict=True) if value is not None}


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

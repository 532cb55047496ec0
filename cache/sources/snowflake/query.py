"""Runs a query on Snowflake, and downloads its chunks in parallel."""

import json
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

import pyarrow as pa

from sweepfleet.base.background import in_thread
from sweepfleet.base.errors import CancelledError
from sweepfleet.base.values import Value
from sweepfleet.cache.sources.base import CANCEL_POLL, SourceError, TransientError, raise_if_cancelled
from sweepfleet.cache.sources.snowflake import sessions
from sweepfleet.cache.sources.snowflake.login import Login, find_login
from sweepfleet.cache.sources.snowflake.types import Column, schema_of, to_table
from sweepfleet.cache.sources.types import conform
from sweepfleet.cache.sql import Query, bind

T = TypeVar("T")

CHUNKS_AT_ONCE = 4
_ABORT_WAIT = 1.5  # seconds
_TAG_VALUE_LENGTH = 140  # Snowflake refuses a tag of over 2,000 characters, and JSON may spell one with six.


@contextmanager
def read(connection: str | None, query: Query, cancel: threading.Event) -> Iterator[pa.RecordBatchReader]:
    sql, values = bind(query, "snowflake")
    login = find_login(connection)
    with _session(login, cancel) as session:
        columns, chunks = _outcome(in_thread(partial(_execute, session, sql, values, _tag(query))), login, cancel)
        tables = (table for table in _download(chunks, columns, login, cancel) if table.num_rows)
        first = list(islice(tables, 1))
        schema = schema_of(columns, first[0].schema if first else None)
        batches = (conform(batch, schema) for table in chain(first, tables) for batch in table.to_batches())
        yield pa.RecordBatchReader.from_batches(schema, batches)


@contextmanager
def _session(login: Login, cancel: threading.Event) -> Iterator[sessions.Session]:
    raise_if_cancelled(cancel)
    signing_in = in_thread(partial(sessions.take, login))
    try:
        session = _outcome(signing_in, login, cancel)
    except CancelledError:
        signing_in.add_done_callback(lambda late: None if late.exception() else sessions.discard(late.result()))
        raise
    try:
        yield session
    except BaseException as error:
        if isinstance(error, SourceError) and not isinstance(error, TransientError):
            sessions.give_back(login, session)
        else:
            wait([in_thread(partial(sessions.discard, session, abort=True))], _ABORT_WAIT)
        raise
    sessions.give_back(login, session)


def _execute(session: sessions.Session, sql: str, values: list[Value], tag: str) -> tuple[list[Column], list[Any]]:
    cursor = session.cursor()
    # On the statement, since the session goes on to serve other subsets.
    tagging = {"_statement_params" if sessions.IS_VERSION_4 else "statement_parameters": {"QUERY_TAG": tag}}
    cursor.execute(sql, list(map(_typed, values)) or None, **tagging)
    return list(cursor.description), list(cursor.get_result_batches() or [])


def _typed(value: Value) -> object:
    if isinstance(value, Decimal):
        # The connector would send a small one, or a zero with a scale, with an exponent: 0E-10.
        return "FIXED", format(value, "f")
    if not isinstance(value, datetime):
        return value
    # It would drop a timestamp's zone, and round it by way of a float. So give it the nanoseconds.
    elapsed = value - datetime(1970, 1, 1, tzinfo=UTC if value.tzinfo else None)
    return "TIMESTAMP_LTZ" if value.tzinfo else "TIMESTAMP_NTZ", elapsed // timedelta(microseconds=1) * 1000


def _tag(query: Query) -> str:
    tag = {"app": "sweepfleet"} | {key: value[:_TAG_VALUE_LENGTH] for key, value in query.tag.items()}
    return json.dumps(tag, ensure_ascii=False)


def _download(chunks: list[Any], columns: list[Column], login: Login, cancel: threading.Event) -> Iterator[pa.Table]:
    """Give the chunks in order, fetching only a few ahead, so that memory does not grow with the result."""
    ahead: deque[Future[pa.Table]] = deque()
    for chunk in chunks:
        ahead.append(in_thread(partial(to_table, chunk, columns)))
        if len(ahead) == CHUNKS_AT_ONCE:
            yield _outcome(ahead.popleft(), login, cancel)
    while ahead:
        yield _outcome(ahead.popleft(), login, cancel)


def _outcome(future: Future[T], login: Login, cancel: threading.Event) -> T:
    while not wait([future], CANCEL_POLL).done:
        raise_if_cancelled(cancel)
    try:
        return future.result()
    except SourceError:
        raise
    except Exception as error:
        raise sessions.explain(error, login) from None

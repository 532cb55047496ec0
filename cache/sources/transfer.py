"""Takes a small result from a source, and retries passing faults."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import tenacity

from sweepfleet.cache.sources.base import Source, SourceError, TransientError, UnreachableError, raise_if_cancelled
from sweepfleet.cache.sql import Query

if TYPE_CHECKING:
    import pyarrow as pa

log = logging.getLogger(__name__)
T = TypeVar("T")

TRIES = 5
BACK_OFF = tenacity.wait_exponential(multiplier=2) + tenacity.wait_random(0, 1)


def fetch(source: Source, query: Query, cancel: threading.Event, *, max_rows: int) -> pa.Table:
    """Give a small result whole, and refuse a larger one without reading it all."""
    import pyarrow as pa

    def attempt() -> pa.Table:
        with source.read(query, cancel) as reader:
            batches, rows = [], 0
            for batch in reader:
                batches.append(batch)
                rows += batch.num_rows
                if rows > max_rows:
                    raise SourceError(
                        f"This query may give at most {max_rows:,} {'row' if max_rows == 1 else 'rows'}, and gives "
                        f"more. Narrow it with DISTINCT, WHERE or an aggregate: {query.sql.strip():.300}"
                    )
            return pa.Table.from_batches(batches, reader.schema)

    return with_retries(attempt, cancel)


def columns(source: Source, query: Query, cancel: threading.Event | None = None) -> pa.Schema:
    """Give the names and types that a pull would have, without pulling a row."""
    return fetch(source, query.without_rows(source.dialect), cancel or threading.Event(), max_rows=0).schema


def with_retries(attempt: Callable[[], T], cancel: threading.Event) -> T:
    def pause(seconds: float) -> None:
        cancel.wait(seconds)

    def announce(state: tenacity.RetryCallState) -> None:
        log.warning("%s Trying again in %.0f s.", state.outcome and state.outcome.exception(), state.upcoming_sleep)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(TransientError),
        stop=tenacity.stop_after_attempt(TRIES),
        wait=BACK_OFF,
        sleep=pause,
        before=lambda _: raise_if_cancelled(cancel),
        before_sleep=announce,
        reraise=True,
    )
    try:
        return retrying(attempt)
    except TransientError as error:
        raise UnreachableError(
            f"{error} That was the last of {TRIES} tries. Check the network, and run again."
        ) from error

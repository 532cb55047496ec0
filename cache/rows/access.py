"""How a batch reaches its source: from the right machine, and within the limit on queries at once."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Protocol, TypeVar

import pyarrow as pa

from sweepfleet.cache import sources
from sweepfleet.cache.leases import Slots
from sweepfleet.cache.sources import Source
from sweepfleet.cache.sql import Query
from sweepfleet.cache.store import Store

T = TypeVar("T")


class SourceRunner(Protocol):
    """Runs `work` on the machine that speaks to the source. `work` gets an event that is set when it should stop."""

    def __call__(self, work: Callable[[threading.Event], T]) -> T: ...


class SourceAccess:
    """With `read_only`, nothing is written to the store, not even a lease."""

    def __init__(
        self,
        store: Store,
        source: Source,
        *,
        pulls: int,
        place: SourceRunner,
        cancel: threading.Event,
        read_only: bool = False,
    ) -> None:
        self.store, self.source, self.pulls, self.place, self.cancel = store, source, pulls, place, cancel
        self.read_only, self.began = read_only, time.time()
        self.identity, self.declared_zone = place(lambda _: (source.identity(), source.declared_zone()))
        self._slots, self._asking = Slots(store, "queries", pulls), threading.Lock()
        self._zone: str | None = None
        self._changes: dict[str, tuple[float, str | None]] = {}

    def slot(self) -> AbstractContextManager[None]:
        return nullcontext() if self.read_only else self._slots.held(self.cancel)

    def ask(self, work: Callable[[threading.Event], T]) -> T:
        with self.slot():
            return self.place(work)

    def query(self, query: Query, *, max_rows: int) -> pa.Table:
        return self.ask(partial(sources.fetch, self.source, query, max_rows=max_rows))

    def columns(self, query: Query) -> pa.Schema:
        return self.ask(partial(sources.columns, self.source, query))

    def zone(self) -> str:
        with self._asking:
            self._zone = self._zone or self.place(self.source.time_zone)
            return self._zone

    def last_change(self, query: Query, along_with: Sequence[str]) -> tuple[float, str | None]:
        """Give the source's token for the data that a query reads, after the time just before it was asked.

        It is asked once, and the same question covers the statements `along_with`.
        """
        with self._asking:
            if query.sql not in self._changes:
                asked, statements = time.time(), list({query.sql, *along_with} - self._changes.keys())
                tokens = self.place(partial(self.source.last_changes, statements, query.tag))
                self._changes |= {sql: (asked, token) for sql, token in zip(statements, tokens, strict=True)}
            return self._changes[query.sql]

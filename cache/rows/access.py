"""How a batch reaches its source: from the right machine, and within the limit on queries at once."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

import pyarrow as pa

from sweepfleet.cache import sources
from sweepfleet.cache.sources import Source
from sweepfleet.cache.sql import Query
from sweepfleet.cache.store import Store
from sweepfleet.cache.store.leases import Slots

T = TypeVar("T")


class SourceRunner(Protocol):
    """Runs `work` on the machine that speaks to the source. `work` gets an event that is set when it should stop."""

    def __call__(self, work: Callable[[threading.Event], T]) -> T: ...


@dataclass
class SourceAccess:
    """`pulls` is the limit on queries at once. With `read_only`, nothing is written to the store, not even a lease."""

    store: Store
    source: Source
    _: KW_ONLY
    pulls: int
    place: SourceRunner
    cancel: threading.Event
    read_only: bool = False

    def __post_init__(self) -> None:
        source, self.began = self.source, time.time()
        self.identity, self.declared_zone = self.place(lambda _: (source.identity(), source.declared_zone()))
        self._slots, self._asking = Slots(self.store, "queries", self.pulls), threading.Lock()
        self._zone: str | None = None
        self._counting, self.queries = threading.Lock(), 0
        self._answers: dict[str, dict[str, tuple[float, Any]]] = {}

    def slot(self) -> AbstractContextManager[None]:
        return nullcontext() if self.read_only else self._slots.held(self.cancel)

    def ask(self, work: Callable[[threading.Event], T]) -> T:
        with self.slot():
            return self.place(work)

    def pull(self, work: Callable[[threading.Event], T]) -> T:
        """Run a query for subsets' rows, and count it in `queries`. The caller holds a slot."""
        with self._counting:
            self.queries += 1
        return self.place(work)

    def query(self, query: Query, *, max_rows: int) -> pa.Table:
        return self.ask(partial(sources.fetch, self.source, query, max_rows=max_rows))

    def columns(self, query: Query) -> pa.Schema:
        return self.ask(partial(sources.columns, self.source, query))

    def zone(self) -> str:
        with self._asking:
            self._zone = self._zone or self.place(self.source.time_zone)
            return self._zone

    def ask_once(
        self,
        question: Callable[[Sequence[str], Mapping[str, str], threading.Event], Sequence[T]],
        query: Query,
        along_with: Sequence[str],
    ) -> tuple[float, T]:
        """Give the time just before the source was asked about a query, and its answer.

        The same question covers the statements `along_with`, whose answers are kept for later.
        """
        with self._asking:
            known = self._answers.setdefault(question.__name__, {})
            if query.sql not in known:
                asked, statements = time.time(), list({query.sql, *along_with} - known.keys())
                answers = self.place(partial(question, statements, query.tag))
                known |= {sql: (asked, answer) for sql, answer in zip(statements, answers, strict=True)}
            return known[query.sql]

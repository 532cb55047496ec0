"""What every source offers, and how it fails."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, ClassVar, Protocol

from sweepfleet.base.errors import CancelledError, SweepfleetError
from sweepfleet.base.values import Value
from sweepfleet.cache.sql import Dialect, Query

if TYPE_CHECKING:
    import pyarrow as pa

CANCEL_POLL = 0.1  # seconds


class SourceError(SweepfleetError):
    """The source could not answer a query."""


class LoginRefusedError(SourceError):
    """The source refused the sign-in. No other query will fare better, and trying on may lock the user out."""


class BadQueryError(SourceError):
    """The source could not compile the SQL, as when it names an unknown table."""


class UnreachableError(SourceError):
    """The source did not answer, however often it was asked."""


class TransientError(SourceError):
    """A fault of the network or the service, which another try may not meet."""


def is_about_the_query(error: SourceError) -> bool:
    """Say whether another query might succeed where this one failed."""
    return not isinstance(error, LoginRefusedError | UnreachableError)


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Say which of the fleet's queries a SourceError is about. Its type stays, since a batch acts on that."""
    try:
        yield
    except SourceError as error:
        raise type(error)(f"{what} fails. {error}") from error


class Source(Protocol):
    """A frozen, picklable pointer to data. It holds no secret: those are read where a query runs."""

    dialect: ClassVar[Dialect]

    def identity(self) -> dict[str, str]:
        """Say what, besides the query, decides which rows come back. Uses no network."""

    def declared_zone(self) -> str:
        """Name the time zone of queries or, if the settings leave it open, say who decides it. Uses no network."""

    def time_zone(self, cancel: threading.Event | None = None) -> str:
        """Sign in, and ask for the time zone of queries."""

    def check(self, query: Query) -> None:
        """Raise what can be known to be wrong without running the query. Uses no network."""

    def stamps(self, query: Query, keys: Sequence[Mapping[str, Value]]) -> Sequence[str | None]:
        """Give, for each subset's keys, a fingerprint of the local files that the query reads. Uses no network."""

    def last_changes(
        self, statements: Sequence[str], tag: Mapping[str, str], cancel: threading.Event
    ) -> Sequence[str | None]:
        """Give, for each statement, a token that changes with whatever `stamps` does not see. None means unknown."""

    def views(
        self, statements: Sequence[str], tag: Mapping[str, str], cancel: threading.Event
    ) -> Sequence[list[str] | None]:
        """Give, for each statement, the SQL of the views behind it. None means that one may read anything."""

    def read(self, query: Query, cancel: threading.Event) -> AbstractContextManager[pa.RecordBatchReader]:
        """Run the query once and stream its rows. Setting `cancel` aborts it with CancelledError."""


def raise_if_cancelled(cancel: threading.Event) -> None:
    if cancel.is_set():
        raise CancelledError("The query was cancelled.")


def require_distinct(columns: Sequence[str]) -> None:
    for name, count in Counter(columns).items():
        if count > 1:
            raise SourceError(f'The query gives {count} columns named "{name}". Give each its own name with AS.')

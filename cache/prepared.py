"""Prepared values in the store. They are pickles, which is safe to rely on only because they can be made again."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Event

from sweepfleet.base.record import Record
from sweepfleet.cache import mapped
from sweepfleet.cache.leases import Lease
from sweepfleet.cache.node_cache import NodeCache
from sweepfleet.cache.store import Blob, BlobWriter, DamagedRecordError, MissingFileError, Store

SUFFIX = ".pickle"
_MANIFEST = "manifest.json"


class Prepared(Record, frozen=True):
    snapshot: str
    file: Blob
    forced_by: str | None = None


def manifest(store: Store, key: str) -> Prepared | None:
    """A damaged one counts as none, since the value can be made again."""
    with suppress(DamagedRecordError):
        return store.read(f"prepared/{key}/{_MANIFEST}", Prepared)
    return None


def find(store: Store, key: str) -> Blob | None:
    return found.file if (found := manifest(store, key)) else None


def write(store: Store, key: str, value: object) -> Blob:
    def produce(writer: BlobWriter) -> None:
        with writer.open() as file:
            mapped.dump(value, file)

    return store.write_blob(f"prepared/{key}/{uuid.uuid4().hex}{SUFFIX}", produce)[0]


@contextmanager
def pinned(
    store: Store, cache: NodeCache, key: str, snapshot: str, make: Callable[[], Blob], forced_by: str | None = None
) -> Iterator[Path]:
    """Give a local copy of a prepared value. `make` is called only if nobody has stored a sound one.

    `forced_by` names a batch that takes no value but its own.
    """
    with ExitStack() as stack:

        def fetch() -> Path | None:
            try:
                if (found := manifest(store, key)) is None or forced_by not in (None, found.forced_by):
                    return None
                return stack.enter_context(cache.pinned(store, found.file, SUFFIX))
            except MissingFileError:
                return None

        if (path := fetch()) is None:
            with prepared_lease(store, key).held(Event()):
                if (path := fetch()) is None:
                    blob = make()
                    store.replace(
                        f"prepared/{key}/{_MANIFEST}", Prepared(snapshot=snapshot, file=blob, forced_by=forced_by)
                    )
                    path = stack.enter_context(cache.pinned(store, blob, SUFFIX))
        yield path


def prepared_lease(store: Store, key: str) -> Lease:
    return Lease(store, f"prepared/{key}")

"""Prepared values in the store. They are pickles, which is safe to rely on only because they can be made again."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from threading import Event
from typing import BinaryIO, NamedTuple

from sweepfleet.base.record import Record
from sweepfleet.cache import mapped
from sweepfleet.cache.node_cache import NodeCache
from sweepfleet.cache.store import Blob, BlobWriter, DamagedRecordError, MissingFileError, Store
from sweepfleet.cache.store.leases import Lease

SUFFIX = ".pickle"
_MANIFEST = "manifest.json"


class Prepared(Record, frozen=True):
    snapshot: str
    file: Blob
    forced_by: str | None = None
    saved: Blob | None = None


class PreparedFiles(NamedTuple):
    """What `prepare` returned, and what it gave to `data.save`."""

    value: Blob
    saved: Blob | None = None


def manifest(store: Store, key: str) -> Prepared | None:
    """A damaged one counts as none, since the value can be made again."""
    with suppress(DamagedRecordError):
        return store.read(f"prepared/{key}/{_MANIFEST}", Prepared)
    return None


def find(store: Store, key: str) -> Blob | None:
    return found.file if (found := manifest(store, key)) else None


def write(store: Store, key: str, value: object, saved: bytes | None = None) -> PreparedFiles:
    def blob(fill: Callable[[BinaryIO], object]) -> Blob:
        def produce(writer: BlobWriter) -> None:
            with writer.open() as file:
                fill(file)

        return store.write_blob(f"prepared/{key}/{uuid.uuid4().hex}{SUFFIX}", produce)[0]

    return PreparedFiles(blob(partial(mapped.dump, value)), blob(lambda file: file.write(saved)) if saved else None)


@contextmanager
def held(
    store: Store,
    cache: NodeCache,
    key: str,
    snapshot: str,
    make: Callable[[], PreparedFiles],
    forced_by: str | None = None,
) -> Iterator[tuple[Path, Path | None]]:
    """Give local copies of a prepared value and of what was saved. `make` is called only if nobody has sound ones.

    `forced_by` names a batch that takes no value but its own.
    """
    with ExitStack() as stack:

        def copy(value: Blob, saved: Blob | None) -> tuple[Path, Path | None]:
            local = stack.enter_context(cache.held(store, value, SUFFIX))
            return local, stack.enter_context(cache.held(store, saved, SUFFIX)) if saved else None

        def fetch() -> tuple[Path, Path | None] | None:
            try:
                if (found := manifest(store, key)) is None or forced_by not in (None, found.forced_by):
                    return None
                return copy(found.file, found.saved)
            except MissingFileError:
                return None

        if (copies := fetch()) is None:
            with prepared_lease(store, key).held(Event()):
                if (copies := fetch()) is None:
                    made = make()
                    record = Prepared(snapshot=snapshot, file=made.value, saved=made.saved, forced_by=forced_by)
                    store.replace(f"prepared/{key}/{_MANIFEST}", record)
                    copies = copy(*made)
        yield copies


def prepared_lease(store: Store, key: str) -> Lease:
    return Lease(store, f"prepared/{key}")

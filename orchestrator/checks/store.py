"""The store's lines that need no cluster."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from sweepfleet.cache.store import MissingFileError, Store, StoreError
from sweepfleet.orchestrator.checks.checklist import Checklist
from sweepfleet.orchestrator.checks.lines import EXCLUSIVE, WRITE
from sweepfleet.orchestrator.fleet.settings import Settings

_PATIENCE = 5


def impatient_store(settings: Settings) -> Store:
    return replace(settings.open_store(), patience=_PATIENCE)


@contextmanager
def checked_store(checklist: Checklist, settings: Settings) -> Iterator[str]:
    """Give the path of a file for the nodes to find. It lies among the leases, so `gc` frees one that is left."""
    store, witness = impatient_store(settings), f"leases/check-{uuid.uuid4().hex}/witness"
    try:
        checklist.attempt(WRITE, lambda _: _write(store, witness))
        checklist.attempt(EXCLUSIVE, lambda _: _create_exclusively(store), needs=[WRITE])
        yield witness
    finally:
        if checklist.passed(WRITE):
            with suppress(StoreError):
                store.delete_tree(witness.rpartition("/")[0])


def _write(store: Store, witness: str) -> str:
    folder, _, name = witness.rpartition("/")
    store.check_format()
    try:
        store.replace(witness, b"1")
    except MissingFileError:
        # This names the missing bucket.
        store.initialise()
        raise
    store.replace(f"{witness}-to-remove", b"1")
    store.delete(f"{witness}-to-remove")
    if store.read_bytes(witness) != b"1" or store.names(folder) != [name]:
        raise StoreError(
            f"The store {store.url} does not show at once what was written or removed. "
            "Use a folder (EFS too) or S3, with no cache in between."
        )
    return f"A file was written, read, listed and removed in {store.url}."


def _create_exclusively(store: Store) -> str:
    store.initialise()
    return "Of two writers of one file, the second is refused."

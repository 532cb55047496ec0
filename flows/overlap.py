"""Keeps scheduled runs from piling up, without ever skipping work that no running batch will do.

Prefect's concurrency limits cannot say this: they would hold back backfills, and tonight's run behind last night's.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from sweepfleet.base.record import Record
from sweepfleet.base.values import key_of
from sweepfleet.cache.store import StoreError
from sweepfleet.cache.store.leases import Lease
from sweepfleet.orchestrator.batch.spec import Request
from sweepfleet.orchestrator.journal.batches import SILENCE_SECONDS
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords


class _Started(Record, frozen=True):
    batch: str
    run_date: str
    time: float


@contextmanager
def unless_covered(records: FleetRecords, request: Request, batch: str) -> Iterator[str | None]:
    """Give the id of a running scheduled batch with the same request, for the same date or a later one.

    If there is none, give None, and let later runs find `batch` during the block.
    """
    store, run_date = records.store, request.scheduled_for or ""
    path = f"{records.folder}/scheduled/{key_of(repr(replace(request, scheduled_for=None, finish_by=None)))}.json"
    store.initialise()
    # Runs that are late all start at once.
    with Lease(store, f"scheduled/{records.fleet}").held(threading.Event()):
        last = store.read(path, _Started)
        covering = last.batch if last and last.run_date >= run_date and _is_running(records, last) else None
        if not covering:
            store.replace(path, mine := _Started(batch=batch, run_date=run_date, time=time.time()))
    try:
        yield covering
    finally:
        with suppress(StoreError):
            if not covering and store.read(path, _Started) == mine:
                store.delete(path)


def _is_running(records: FleetRecords, started: _Started) -> bool:
    state = records.batch(started.batch)
    return state.is_running if state else time.time() - started.time < SILENCE_SECONDS

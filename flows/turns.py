"""One scheduled batch of a fleet at a time.

A limit on the deployment would hold back backfills too, so this is a global limit that only scheduled runs take.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import httpx
from prefect import get_client, get_run_logger
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import GlobalConcurrencyLimitCreate, GlobalConcurrencyLimitUpdate
from prefect.concurrency.asyncio import ConcurrencySlotAcquisitionError
from prefect.concurrency.sync import concurrency
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound

from sweepfleet.base.record import Record
from sweepfleet.orchestrator.records.batches import SILENCE_SECONDS
from sweepfleet.orchestrator.records.fleet_records import FleetRecords

_LEASE_SECONDS = 120
# A run that has just taken the slot needs a moment to say so in the store.
_SETTLE_SECONDS = 3


class _Holder(Record, frozen=True):
    batch: str
    time: float


def limit_name(fleet: str) -> str:
    return f"sweepfleet-{fleet}-scheduled"


def ensure_limit(client: SyncPrefectClient, fleet: str) -> None:
    """A limit that exists is left as it is: its owner may have raised it."""
    try:
        client.read_global_concurrency_limit_by_name(limit_name(fleet))
    except ObjectNotFound:
        with suppress(ObjectAlreadyExists):
            client.create_global_concurrency_limit(GlobalConcurrencyLimitCreate(name=limit_name(fleet), limit=1))


@contextmanager
def turn(records: FleetRecords, batch: str) -> Iterator[str | None]:
    """Hold the fleet's slot during the block, or else give the id of the batch that holds it."""
    name, path, slot = limit_name(records.fleet), f"{records.folder}/scheduled.json", ExitStack()
    with get_client(sync_client=True) as client:
        ensure_limit(client, records.fleet)
        if not _take(slot, name):
            time.sleep(_SETTLE_SECONDS)
            holder = records.store.read(path, _Holder)
            if holder and _is_alive(records, holder):
                yield holder.batch
                return
            # A server that restarts forgets its leases but not its counts, and every later run would be skipped.
            get_run_logger().warning("The limit %s was held by no running batch, and has been reset.", name)
            client.update_global_concurrency_limit(name, GlobalConcurrencyLimitUpdate(active_slots=0))
            _take(slot, name)
    try:
        records.store.initialise()
        records.store.replace(path, _Holder(batch=batch, time=time.time()))
        yield None
    finally:
        with suppress(httpx.HTTPError, ObjectNotFound):
            slot.close()


def _take(slot: ExitStack, name: str) -> bool:
    try:
        slot.enter_context(
            concurrency(name, max_retries=0, lease_duration=_LEASE_SECONDS, raise_on_lease_renewal_failure=False)
        )
    except ConcurrencySlotAcquisitionError:
        return False
    return True


def _is_alive(records: FleetRecords, holder: _Holder) -> bool:
    state = records.batch(holder.batch)
    return state.is_running if state else time.time() - holder.time < SILENCE_SECONDS

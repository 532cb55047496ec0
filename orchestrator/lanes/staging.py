"""Copies a task's data from the store to the lane's node, and runs `prepare` if nobody has."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.cache import prepared
from sweepfleet.cache.data import Data, Staged
from sweepfleet.cache.node_cache import NodeCache
from sweepfleet.cache.store import Blob, Store
from sweepfleet.orchestrator.lanes.host import UserCode
from sweepfleet.orchestrator.lanes.messages import StoredRows
from sweepfleet.orchestrator.lanes.tasks import TaskContext


@contextmanager
def staged(context: TaskContext, cache: NodeCache) -> Iterator[Staged]:
    config, store, rows = context.config, context.config.store, context.task.rows
    with ExitStack() as pins:
        parquet = pins.enter_context(cache.pinned(store, rows.snapshot.file, ".parquet"))
        files = Staged(rows.subset, cache, parquet, rows.snapshot.memory, params=rows.params)
        if key := rows.prepared:

            def prepare(code: UserCode) -> Blob:
                return prepared.write(store, key, code["prepare"](Data(files)))

            make = partial(context.call, "prepare", prepare, config.prepare_timeout)
            value = prepared.pinned(store, cache, key, rows.snapshot.digest, make, config.forced_by)
            files = replace(files, prepared=pins.enter_context(value))
        yield files


def prefetch(store: Store, cache: NodeCache, rows: StoredRows) -> None:
    with suppress(SweepfleetError):
        value = prepared.find(store, rows.prepared) if rows.prepared else None
        for blob, suffix in ((rows.snapshot.file, ".parquet"), (value, prepared.SUFFIX)):
            if blob and cache.make_room(blob.size):
                with cache.pinned(store, blob, suffix):
                    pass

"""Copies a task's data from the store to the lane's node, and runs `prepare` if nobody has."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.cache import prepared
from sweepfleet.cache.data import Data, Saving, Staged
from sweepfleet.cache.node_cache import NodeCache
from sweepfleet.cache.snapshots import Snapshot
from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.lanes.host import UserCode
from sweepfleet.orchestrator.lanes.messages import StoredRows
from sweepfleet.orchestrator.lanes.tasks import TaskContext


@contextmanager
def staged(context: TaskContext, cache: NodeCache) -> Iterator[Staged]:
    config, store, rows = context.config, context.config.store, context.task.rows
    with ExitStack() as pins:
        files = pins.enter_context(on_this_node(store, cache, rows))
        if key := rows.prepared:

            def prepare(code: UserCode) -> prepared.PreparedFiles:
                value = code["prepare"](Data(files, saving=(saving := Saving())))
                return prepared.write(store, key, value, saving.content())

            make = partial(context.call, "prepare", prepare, config.prepare_timeout)
            copies = prepared.pinned(store, cache, key, rows.snapshot.digest, make, config.forced_by)
            value, saved = pins.enter_context(copies)
            files = replace(files, prepared=value, saved=saved)
        yield files


@contextmanager
def on_this_node(store: Store, cache: NodeCache, rows: StoredRows) -> Iterator[Staged]:
    """Give the snapshots alone."""
    with ExitStack() as pins:

        def copy(snapshot: Snapshot) -> tuple[Path, int]:
            return pins.enter_context(cache.pinned(store, snapshot.file, ".parquet")), snapshot.memory

        tables = {name: copy(table) for name, table in rows.tables.items()}
        yield Staged(rows.subset, cache, *copy(rows.snapshot), params=rows.params, tables=tables)


def prefetch(store: Store, cache: NodeCache, rows: StoredRows) -> None:
    with suppress(SweepfleetError):
        value = prepared.find(store, rows.prepared) if rows.prepared else None
        for blob, suffix in ((rows.snapshot.file, ".parquet"), (value, prepared.SUFFIX)):
            if blob and cache.make_room(blob.size):
                with cache.pinned(store, blob, suffix):
                    pass

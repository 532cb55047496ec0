"""Copies a subset's data from the store to the lane's node, and runs `prepare` if nobody has."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.values import Value
from sweepfleet.cache import mapped, prepared
from sweepfleet.cache.data import WORTH_MAPPING, Data, Saving, Staged
from sweepfleet.cache.node_cache import NodeCache
from sweepfleet.cache.rows.index import Snapshot
from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.lanes.host import UserCode
from sweepfleet.orchestrator.lanes.tasks import TaskContext
from sweepfleet.orchestrator.policy.stored import ChosenRows


@contextmanager
def for_training(context: TaskContext, rows: ChosenRows, *, is_packed: bool) -> Iterator[Staged]:
    config, store, key = context.config, context.config.store, context.visit.prepared
    with ExitStack() as stack:
        files = stack.enter_context(for_forecast(context, rows))
        if key and is_packed:
            # Nothing will ask for a small refit's value again.
            files = context.call("prepare", partial(prepare_here, files, context.scratch), config.prepare_timeout)
        elif key:
            make = partial(context.call, "prepare", partial(_prepare, files, store, key), config.prepare_timeout)
            copies = prepared.held(store, context.cache, key, rows.snapshot.digest, make, config.forced_by)
            value, saved = stack.enter_context(copies)
            files = replace(files, prepared=value, saved=saved)
        yield files


def for_forecast(context: TaskContext, rows: ChosenRows) -> AbstractContextManager[Staged]:
    visit = context.visit
    return on_this_node(context.config.store, context.cache, context.scratch, visit.subset, visit.params, rows)


@contextmanager
def on_this_node(
    store: Store, cache: NodeCache, scratch: Path, subset: Subset, params: Mapping[str, Value], rows: ChosenRows
) -> Iterator[Staged]:
    """Give the snapshots alone. A tiny one goes to `scratch`, since the node cache would cost more than it saves."""
    with ExitStack() as stack:

        def copy(snapshot: Snapshot) -> tuple[Path, int]:
            if snapshot.memory >= WORTH_MAPPING:
                return stack.enter_context(cache.held(store, snapshot.file, ".parquet")), snapshot.memory
            if not (file := scratch / f"{snapshot.file.checksum}.parquet").exists():
                store.download(snapshot.file, file)
                file.chmod(0o444)
            return file, snapshot.memory

        tables = {name: copy(table) for name, table in rows.tables.items()}
        yield Staged(subset.values, cache, *copy(rows.snapshot), params=params, tables=tables)


def prepare_here(files: Staged, folder: Path, code: UserCode) -> Staged:
    """Keep what `prepare` gives in a folder, and not in the store."""
    value = code["prepare"](Data(files, saving=(saving := Saving())))
    with (folder / "prepared.pickle").open("wb") as file:
        mapped.dump(value, file)
    if content := saving.content():
        (folder / "saved.pickle").write_bytes(content)
    return replace(files, prepared=folder / "prepared.pickle", saved=folder / "saved.pickle" if content else None)


def prefetch(store: Store, cache: NodeCache, snapshot: Snapshot, key: str | None) -> None:
    """`key` is that of a prepared value."""
    with suppress(SweepfleetError):
        value = prepared.find(store, key) if key else None
        for blob, suffix in ((snapshot.file, ".parquet"), (value, prepared.SUFFIX)):
            if blob and cache.make_room(blob.size):
                with cache.held(store, blob, suffix):
                    pass


def _prepare(files: Staged, store: Store, key: str, code: UserCode) -> prepared.PreparedFiles:
    value = code["prepare"](Data(files, saving=(saving := Saving())))
    return prepared.write(store, key, value, saving.content())

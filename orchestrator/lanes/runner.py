"""The runner: a zero-CPU actor on the lane's node that makes the visits of one block after another."""

import fcntl
import logging
import pickle
import shutil
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import ray

from sweepfleet.cache.node_cache import NodeCache, locked, node_folder, remove_if_unused
from sweepfleet.cache.rows.index import Snapshot
from sweepfleet.cache.store import DiskFullError
from sweepfleet.orchestrator.capacity import LaneShape
from sweepfleet.orchestrator.lanes import staging, trash
from sweepfleet.orchestrator.lanes.block import Block
from sweepfleet.orchestrator.lanes.drain import DrainWatch
from sweepfleet.orchestrator.lanes.environment import WITHOUT_TASK_EVENTS, host_environment
from sweepfleet.orchestrator.lanes.faults import (
    Shortage,
    disk_has_no_room,
    failure_of,
)
from sweepfleet.orchestrator.lanes.health import Health
from sweepfleet.orchestrator.lanes.host import Host
from sweepfleet.orchestrator.lanes.host_slot import HostSlot, UnloadableError
from sweepfleet.orchestrator.lanes.messages import BlockResult, LaneConfig, Visit, VisitResult
from sweepfleet.orchestrator.lanes.packed import BlockFiles
from sweepfleet.orchestrator.lanes.tasks import TaskContext
from sweepfleet.orchestrator.lanes.tune_adapter import controller
from sweepfleet.orchestrator.lanes.tune_adapter.trainable import keep_staging_in
from sweepfleet.orchestrator.lanes.visit import visit
from sweepfleet.orchestrator.lanes.watchdog import Watchdog

# A user's searcher that imports Ax and torch as it is first used adds half of this.
_ALLOWED_GROWTH = 1024 * 2**20
_FULL_DISK_SECONDS = 30


class Runner:
    """`run` is called from one thread at a time. The other methods are called beside it."""

    def __init__(self, config: LaneConfig, shape: LaneShape, host_options: Sequence[dict[str, Any]]) -> None:
        self._config, self._shape, self._host_options = config, shape, host_options
        self._node = str(ray.get_runtime_context().get_node_id())
        self._drain = DrainWatch(self._node)
        self._held, self._closed = ExitStack(), threading.Event()
        self._slots: list[HostSlot] = []
        self._context: TaskContext | None = None
        self._block: Block | None = None

    def start(self) -> list[str]:
        """Return, with any warnings, once the lane is warm."""
        config, warnings = self._config, controller.check()
        folder = node_folder(config.node_dir)
        self._cache = NodeCache(folder / "cache", config.node_cache)
        # Scratch folders are locked while their runners live, so the unlocked ones were left by a crash.
        for leftover in (folder / "scratch").glob("*"):
            remove_if_unused(leftover)
        if disk_has_no_room(folder) and not self._make_room():
            raise DiskFullError(f"The disk of {folder} has no space left. Free some, or set cluster.node_dir.")
        self._scratch = folder / "scratch" / uuid.uuid4().hex[:8]
        self._held.enter_context(locked(self._scratch, fcntl.LOCK_SH))
        self._work = self._scratch / "work"
        keep_staging_in(self._work)

        code = config.code.deliver(self._scratch / "project")
        variables = code.environment() | host_environment(self._shape)
        for options in self._host_options:
            watchdog = Watchdog(config.idle_seconds, has_gpu=self._shape.trial.gpu > 0)
            runtime_env = {"env_vars": variables | watchdog.environment()}
            host = ray.remote(Host).options(**options, **WITHOUT_TASK_EVENTS, runtime_env=runtime_env)
            spawn = partial(host.remote, code, self._work)
            self._slots.append(HostSlot(spawn, config.for_hosts, self._shape.trial.memory, watchdog))
        code.install()
        try:
            self._tuning = SimpleNamespace(**code.load(config.for_runner))
        except Exception as error:
            raise UnloadableError.of(failure_of(error)) from None
        logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
        self._health = Health(_ALLOWED_GROWTH)
        for slot in self._slots:
            slot.wait()
        return warnings

    def go_on_for(self, config: LaneConfig) -> None:
        self._config = config

    def run(self, pickled_visits: bytes, can_grow: frozenset[Shortage]) -> BlockResult:
        config, visits, is_spent = self._config, pickle.loads(pickled_visits), False
        self._block = block = Block(visits, BlockFiles(config.store, config.models_folder, config.logs_folder))
        while not (is_spent or self._closed.is_set()) and (wanted := block.next()):
            block.add(wanted.position, result := self._visit(wanted, can_grow, block.files))
            # A lane on a disk that stays full would take one subset after another, and fail them all.
            is_spent = any(fault.shortage == "disk" for fault in result.faults) and not self._make_room()
        return BlockResult(block.end(), None, self._cache.checksums(), is_spent or not self._health.is_sound())

    def progress(self) -> tuple[int | None, BlockResult | None]:
        """Give the current visit's finished trials, once its data is staged, and what an overdue block gives up."""
        return context.trials if (context := self._context) else None, self._block.cut() if self._block else None

    def prefetch(self, snapshot: Snapshot, prepared: str | None) -> None:
        """Copy another subset's data to this node, while a task runs."""
        staging.prefetch(self._config.store, self._cache, snapshot, prepared)

    def close(self) -> None:
        """Stop the hosts and remove the scratch files. The lane's group is removed next."""
        self._closed.set()
        for slot in self._slots:
            slot.close()
        if hasattr(self, "_scratch"):
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _visit(self, wanted: Visit, can_grow: frozenset[Shortage], files: BlockFiles) -> VisitResult:
        lane = (self._config, self._shape, self._node, self._slots, self._tuning, self._work, self._closed, self._drain)
        self._context = context = TaskContext(wanted, can_grow, files, self._cache, *lane)
        try:
            visit(context)
        finally:
            self._context = None
            with suppress(OSError):
                trash.discard(self._work.rename(self._scratch / uuid.uuid4().hex))
        return context.result

    def _make_room(self) -> bool:
        """Empty the node cache and, if that is not enough, wait a while for whoever filled the disk."""
        self._cache.evict_unused()
        deadline = time.monotonic() + _FULL_DISK_SECONDS
        while disk_has_no_room(self._cache.root.parent):
            if self._closed.wait(0.2) or time.monotonic() > deadline:
                return False
        return True

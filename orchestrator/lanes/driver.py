"""The driver: a zero-CPU actor on the lane's node that stages each task's data and runs the task."""

import fcntl
import logging
import shutil
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any

import ray
from ray.exceptions import RayError

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.cache.node_cache import NodeCache, locked, node_folder, remove_if_unused
from sweepfleet.cache.store import DamagedRecordError, DiskFullError, MissingFileError, StoreError
from sweepfleet.orchestrator.capacity import LaneShape
from sweepfleet.orchestrator.lanes import staging
from sweepfleet.orchestrator.lanes.drain import DrainWatch
from sweepfleet.orchestrator.lanes.environment import WITHOUT_TASK_EVENTS, host_environment
from sweepfleet.orchestrator.lanes.faults import (
    FailureError,
    InfrastructureFault,
    classify,
    disk_has_no_room,
    failure_of,
)
from sweepfleet.orchestrator.lanes.health import Health
from sweepfleet.orchestrator.lanes.host import LOG, Host
from sweepfleet.orchestrator.lanes.host_slot import HostSlot, UnloadableError
from sweepfleet.orchestrator.lanes.messages import LaneConfig, StoredRows, TaskResult
from sweepfleet.orchestrator.lanes.output import captured, read_log
from sweepfleet.orchestrator.lanes.tasks import Task, TaskContext
from sweepfleet.orchestrator.lanes.tune_adapter import controller
from sweepfleet.orchestrator.lanes.tune_adapter.trainable import keep_staging_in
from sweepfleet.orchestrator.lanes.watchdog import Watchdog
from sweepfleet.orchestrator.records.fleet_records import damage
from sweepfleet.orchestrator.records.models import Failure

# A user's searcher that imports Ax and torch as it is first used adds half of this.
_ALLOWED_GROWTH = 1024 * 2**20
_FULL_DISK_SECONDS = 30


class Driver:
    """`run` is called from one thread at a time. The other methods are called beside it."""

    def __init__(self, config: LaneConfig, shape: LaneShape, host_options: Sequence[dict[str, Any]]) -> None:
        self._config, self._shape, self._host_options = config, shape, host_options
        self._node = str(ray.get_runtime_context().get_node_id())
        self._drain = DrainWatch(self._node)
        self._held, self._closed = ExitStack(), threading.Event()
        self._slots: list[HostSlot] = []
        self._context: TaskContext | None = None

    def start(self) -> list[str]:
        """Return, with any warnings, once the lane is warm."""
        config, warnings = self._config, controller.check()
        folder = node_folder(config.node_dir)
        self._cache = NodeCache(folder / "cache", config.node_cache)
        # Scratch folders are locked while their drivers live, so the unlocked ones were left by a crash.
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
            self._tuning = SimpleNamespace(**code.load(config.for_driver))
        except Exception as error:
            raise UnloadableError.of(failure_of(error)) from None
        logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
        self._health = Health(_ALLOWED_GROWTH)
        for slot in self._slots:
            slot.wait()
        return warnings

    def run(self, task: Task) -> TaskResult:
        self._context = context = TaskContext(
            task,
            self._config,
            self._shape,
            self._node,
            self._slots,
            self._tuning,
            self._work,
            self._closed,
            self._drain,
        )
        result, began, log = context.result, time.monotonic(), self._work / LOG
        try:
            self._work.mkdir()
            with captured(log), staging.staged(context, self._cache) as staged:
                result.staging_seconds = time.monotonic() - began
                result.value = task.run(context, staged)
        except MissingFileError:
            result.snapshot_missing = True
        except Exception as error:
            failure = self._failure(task, controller.original(error))
            if isinstance(failure, InfrastructureFault) and failure.shortage in (None, "disk", *task.can_grow):
                result.faults.append(failure)
            else:
                result.failure = failure
        finally:
            self._context = None
            shutil.rmtree(self._work, ignore_errors=True)
        # A lane on a disk that stays full would take one subset after another, and fail them all.
        is_stuck = any(fault.shortage == "disk" for fault in result.faults) and not self._make_room()
        result.cached, result.driver_spent = self._cache.checksums(), is_stuck or not self._health.is_sound()
        return result

    def trials_finished(self) -> int | None:
        """None while the data is being staged."""
        return context.trials if (context := self._context) else None

    def prefetch(self, rows: StoredRows) -> None:
        """Copy another subset's data to this node, while a task runs."""
        staging.prefetch(self._config.store, self._cache, rows)

    def close(self) -> None:
        """Stop the hosts and remove the scratch files. The lane's group is removed next."""
        self._closed.set()
        for slot in self._slots:
            slot.close()
        if hasattr(self, "_scratch"):
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _make_room(self) -> bool:
        """Empty the node cache and, if that is not enough, wait a while for whoever filled the disk."""
        self._cache.evict_unused()
        deadline = time.monotonic() + _FULL_DISK_SECONDS
        while disk_has_no_room(self._cache.root.parent):
            if self._closed.wait(0.2) or time.monotonic() > deadline:
                return False
        return True

    def _failure(self, task: Task, error: BaseException) -> Failure:
        """Say how an exception ends its task, or raise it if it would end every other task too."""
        if isinstance(error, DamagedRecordError):
            return damage(error)
        if isinstance(error, StoreError | UnloadableError | RayError):
            raise error from None
        if isinstance(error, DiskFullError):
            return InfrastructureFault.of("Disk full", str(error), shortage="disk")
        if isinstance(error, SweepfleetError):
            failure = Failure.of("", str(error))
        else:
            failure = error.args[0] if isinstance(error, FailureError) else classify(error)
        output = read_log(self._work / LOG) + (failure.traceback or "").encode()
        return failure if failure.log else failure.with_log(task.attempt.save_log("sweep", output))

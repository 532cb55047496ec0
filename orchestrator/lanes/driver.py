"""The driver: a zero-CPU actor on the lane's node that stages each sweep's data and runs its Tuner."""

import fcntl
import logging
import math
import shutil
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.cache import prepared
from sweepfleet.cache.data import Data, Staged, TrainPlacement
from sweepfleet.cache.node_cache import NodeCache, locked, node_folder, remove_if_unused
from sweepfleet.cache.store import Blob, MissingFileError, StoreError
from sweepfleet.orchestrator import search
from sweepfleet.orchestrator.capacity import LaneShape, draining_nodes, train_placement
from sweepfleet.orchestrator.lanes import tune_adapter
from sweepfleet.orchestrator.lanes.health import Health
from sweepfleet.orchestrator.lanes.host import LOG, Host
from sweepfleet.orchestrator.lanes.host_slot import HostSlot, UnloadableError
from sweepfleet.orchestrator.lanes.messages import Fault, InfrastructureFault, Job, LaneConfig, Report, Rows
from sweepfleet.orchestrator.lanes.output import captured, read_log
from sweepfleet.orchestrator.lanes.recorder import Recorder
from sweepfleet.orchestrator.lanes.sweep import Site, Sweep, Tuning
from sweepfleet.orchestrator.records.models import Failure

# Ax alone adds half of this once it is first used.
_ALLOWED_GROWTH = 1024 * 2**20
_DRAIN_CHECK_SECONDS = 2
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS")

DRIVER_ENVIRONMENT = {
    # The default loggers would write files that nobody reads, and TensorBoard's imports torch.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_MAX_PENDING_TRIALS_PG": "1",
    "TUNE_RESULT_BUFFER_LENGTH": "1",
    **dict.fromkeys(_THREAD_VARIABLES, "1"),
}


class _StagingError(Exception):
    def __init__(self, outcome: Failure | InfrastructureFault) -> None:
        self.outcome = outcome


class Driver:
    """`sweep` runs in one thread at a time. The other methods are called beside it."""

    def __init__(self, config: LaneConfig, shape: LaneShape, host_options: Sequence[dict[str, Any]]) -> None:
        self._config, self._shape, self._host_options = config, shape, host_options
        self._node = str(ray.get_runtime_context().get_node_id())
        self._held = ExitStack()
        self._slots: list[HostSlot] = []
        self._sweep: Sweep | None = None
        self._recorder: Recorder | None = None
        self._drain_checked = (0.0, False)

    def start(self) -> None:
        """Return once the lane is warm."""
        config = self._config
        tune_adapter.check()
        folder = node_folder(config.node_dir)
        self._cache = NodeCache(folder / "cache", config.node_cache)
        # Scratch folders are locked while their drivers live, so the unlocked ones were left by a crash.
        for leftover in (folder / "scratch").glob("*"):
            remove_if_unused(leftover)
        self._scratch = folder / "scratch" / uuid.uuid4().hex[:8]
        self._held.enter_context(locked(self._scratch, fcntl.LOCK_SH))
        self._work = self._scratch / "work"
        tune_adapter.keep_staging_in(self._work)

        code = config.code.deliver(self._scratch / "project")
        threads = str(max(1, math.floor(self._shape.trial.cpu)))
        variables = code.environment() | dict.fromkeys(_THREAD_VARIABLES, threads)
        if self._shape.actors:
            # Tune would look for room for a trial's actors in a second bundle, and such a lane has only one.
            variables["TUNE_DISABLE_RESOURCE_CHECKS"] = "1"
        for options in self._host_options:
            host = ray.remote(Host).options(**options, runtime_env={"env_vars": variables})
            spawn = lambda host=host: host.remote(config.rules, code, self._work)  # noqa: E731
            self._slots.append(HostSlot(spawn, config.for_hosts, self._shape.trial.memory))
        code.install()
        try:
            self._tuning: Tuning = code.load(config.for_driver)
        except Exception as error:
            raise UnloadableError.of(Fault.of(error)) from None
        logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
        self._health = Health(_ALLOWED_GROWTH)
        for slot in self._slots:
            slot.wait()
        # A sweep's first trials need no model, so they run while the searcher's library is imported.
        threading.Thread(target=search.preload, args=(self._tuning.search,), daemon=True).start()

    def sweep(self, job: Job) -> Report:
        report, began = Report(), time.monotonic()
        self._work.mkdir()
        log = self._work / LOG
        try:
            with captured(log), self._staged(job) as staged:
                report.staging_seconds = time.monotonic() - began
                self._tune(job, staged, report)
        except _StagingError as error:
            if isinstance(error.outcome, InfrastructureFault):
                report.losses.append(error.outcome)
            else:
                report.failure = error.outcome
        except MissingFileError:
            report.snapshot_missing = True
        except Exception as error:
            cause = tune_adapter.original(error)
            if isinstance(cause, StoreError | UnloadableError | RayError):
                raise cause from None
            own = Failure.of("", str(cause)) if isinstance(cause, SweepfleetError) else Fault.of(cause).failure
            report.failure = own.with_log(job.attempt.save_log("sweep", read_log(log) + (own.traceback or "").encode()))
        finally:
            self._sweep = self._recorder = None
            shutil.rmtree(self._work, ignore_errors=True)
        report.cached = self._cache.checksums()
        report.driver_spent = not self._health.is_sound()
        return report

    def trials_finished(self) -> int | None:
        """None while the data is being staged."""
        recorder = self._recorder
        return len(recorder.finished) if recorder else None

    def prefetch(self, rows: Rows) -> None:
        """Copy another subset's data to this node, while a sweep trains."""
        store = self._config.store
        with suppress(SweepfleetError):
            value = prepared.find(store, rows.prepared) if rows.prepared else None
            for blob, suffix in ((rows.snapshot.file, ".parquet"), (value, prepared.SUFFIX)):
                if blob and self._cache.make_room(blob.size):
                    with self._cache.pinned(store, blob, suffix):
                        pass

    def close(self) -> None:
        """Stop the hosts and remove the scratch files. The lane's group is removed next."""
        if sweep := self._sweep:
            sweep.abort()
        for slot in self._slots:
            slot.close()
        if hasattr(self, "_scratch"):
            shutil.rmtree(self._scratch, ignore_errors=True)

    @contextmanager
    def _staged(self, job: Job) -> Iterator[Staged]:
        store, rows = self._config.store, job.rows
        with ExitStack() as pins:
            parquet = pins.enter_context(self._cache.pinned(store, rows.snapshot.file, ".parquet"))
            staged = Staged(rows.subset, self._cache, parquet, rows.snapshot.memory)
            if key := rows.prepared:
                value = prepared.pinned(
                    store, self._cache, key, rows.snapshot.digest, lambda: self._prepare(job, key, Data(staged))
                )
                yield replace(staged, prepared=pins.enter_context(value))
            else:
                yield staged

    def _prepare(self, job: Job, key: str, data: Data) -> Blob:
        slot, folder = self._slots[0], self._work / "prepare"
        slot.wait()
        slot.peak = 0
        answer = slot.host.prepare.remote(data, folder, self._config.store, key)
        while not ray.wait([answer], timeout=0.1)[0]:
            slot.watch_memory()
        outcome: Blob | Failure | InfrastructureFault
        try:
            made = ray.get(answer)
            outcome = (
                made
                if isinstance(made, Blob)
                else InfrastructureFault(made.failure, made.shortage)
                if made.shortage
                else made.failure
            )
            if not ray.get(slot.host.finish.remote()):
                slot.replace()
        except RayTaskError as error:
            raise error.cause from None
        except RayError as error:
            outcome = slot.loss(error)
        if isinstance(outcome, Blob):
            job.attempt.save_log("prepare", read_log(folder / LOG))
            return outcome
        failure = outcome.failure if isinstance(outcome, InfrastructureFault) else outcome
        log = job.attempt.save_log("prepare", read_log(folder / LOG) + (failure.traceback or "").encode())
        if isinstance(outcome, InfrastructureFault) and outcome.shortage in (None, *job.can_grow):
            raise _StagingError(outcome.with_log(log))
        raise _StagingError(failure.with_log(log))

    def _tune(self, job: Job, staged: Staged, report: Report) -> None:
        shape, rules = self._shape, self._config.rules

        def data_for(folder: Path) -> Data:
            if not shape.workers_per_trial:
                return Data(staged)
            shares_gpu = 0 < shape.trial.gpu < 1
            return Data(staged, TrainPlacement(train_placement(shape, self._node), shares_gpu, folder / "train"))

        site = Site(self._slots, self._work, data_for, self._is_draining, shape)
        self._recorder = Recorder(job.attempt, rules, batch=self._config.batch, node=self._node)
        self._sweep = Sweep(job, rules, self._tuning, site, self._recorder, report)
        self._sweep.run()

    def _is_draining(self) -> bool:
        if time.monotonic() - self._drain_checked[0] > _DRAIN_CHECK_SECONDS:
            self._drain_checked = (time.monotonic(), self._node in draining_nodes())
        return self._drain_checked[1]

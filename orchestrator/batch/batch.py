"""A batch that runs in this process, on a thread of its own, while its caller watches."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

from sweepfleet.base.errors import CancelledError, SweepfleetError
from sweepfleet.base.units import parse_duration
from sweepfleet.cache.snapshots import Snapshots
from sweepfleet.cache.store import StoreError
from sweepfleet.orchestrator.batch.board import Board
from sweepfleet.orchestrator.batch.history import SweepHistory
from sweepfleet.orchestrator.batch.lane_pool import Crew, LanePool
from sweepfleet.orchestrator.batch.outcomes import ALIKE_FAILURES, Outcomes, Stage
from sweepfleet.orchestrator.batch.pipeline import Pipeline
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.batch.stay import Stays
from sweepfleet.orchestrator.capacity import NodeType, lane_for
from sweepfleet.orchestrator.cluster.connection import Cluster
from sweepfleet.orchestrator.cluster.preflight import Preflight
from sweepfleet.orchestrator.lanes import shipping
from sweepfleet.orchestrator.lanes.lane import Lane
from sweepfleet.orchestrator.lanes.messages import LaneConfig, Rules
from sweepfleet.orchestrator.lanes.sweep import Tuning
from sweepfleet.orchestrator.records.batches import BatchState, new_batch_id
from sweepfleet.orchestrator.records.fleet_records import FleetRecords
from sweepfleet.orchestrator.records.models import Failure

_BEAT_SECONDS = 0.5
_PLACING_BEAT_SECONDS = 0.05


class Batch:
    """Starts as it is made. It knows nothing of Prefect, which only watches it."""

    def __init__(self, spec: BatchSpec, batch: str | None = None) -> None:
        self.records: FleetRecords = spec.records
        self._spec, self._id = spec, batch or new_batch_id()
        self._board = Board(self._id, spec.fleet)
        # Halted, a batch starts nothing new. Cancelled, it also stops what is running.
        self._halted, self._cancelled = threading.Event(), threading.Event()
        self._wake, self._ended = threading.Event(), threading.Event()
        self._error: BaseException | None = None
        threading.Thread(target=self._run, name="sweepfleet-batch", daemon=True).start()

    def state(self) -> BatchState:
        return self._board.state()

    def wait(self, timeout: float) -> bool:
        """Say whether the batch has ended, and has given back all that it held."""
        return self._ended.wait(timeout)

    def cancel(self) -> None:
        if not self._ended.is_set():
            self._board.update(cancelled=True)
            self._stop()

    def raise_if_broken(self) -> None:
        """Raise what ended the batch as a whole, if anything did."""
        if self._error:
            raise self._error

    def _run(self) -> None:
        began = False
        try:
            with Cluster(self._spec.settings, self._cancelled) as cluster, ExitStack() as stack:
                outfit, types = self._outfit(cluster), cluster.node_types()
                lane_for(self._spec.fleet.resources, types, data_bytes=0)
                self._spec.store.initialise()
                stack.enter_context(self._board.saved_in(self.records))
                began = True
                self._execute(cluster, outfit, types)
        except CancelledError:
            pass
        except BaseException as error:
            self._break(error)
        self._board.end()
        if began:
            with suppress(StoreError):
                FleetRecords(replace(self._spec.store, patience=5), self.records.fleet).save_batch(self.state())
        self._ended.set()

    def _execute(self, cluster: Cluster, outfit: LaneConfig, types: tuple[NodeType, ...]) -> None:
        spec, board, limits = self._spec, self._board, self._spec.settings.limits
        witness = self.records.batch_path(self._id)
        preflight = Preflight(spec.store, witness, spec.settings.cluster.runtime_env, self._cancelled)
        if not cluster.is_embedded:
            preflight.check_all()
        snapshots = Snapshots(
            spec.store, spec.source, pulls=limits.pulls, place=cluster.at_source, cancel=self._cancelled
        )
        subsets = spec.list_subsets(lambda query, max_rows: snapshots.query(query, max_rows=max_rows))
        board.warn(spec.warnings)
        board.list_subsets(subsets)

        history = SweepHistory(spec)
        outcomes = Outcomes(spec, self._id, board, history, self._give_up)
        stays = Stays(spec, self._id, types, snapshots, board, history, outcomes)
        pipeline = Pipeline(stays, self._halted, self._break, self._wake.set)

        def start(lane: Lane) -> None:
            if not cluster.is_embedded:
                preflight.check(filter(None, [lane.node()]))
            lane.start(outfit)

        def open_pool() -> LanePool:
            cluster.connect()
            crew = Crew(
                start, pipeline.sweep, lambda lane, work: lane.prefetch(stays.rows(work)), self._break, self._wake.set
            )
            return LanePool(self._id, spec.request.priority, limits, types, board, crew)

        pipeline.begin(subsets)
        self._serve(pipeline, open_pool)

    def _serve(self, pipeline: Pipeline, open_pool: Callable[[], LanePool]) -> None:
        """Keep the lanes fed until every subset has ended. A batch with nothing to train never opens a pool."""
        pool: LanePool | None = None
        tended = 0.0
        with ExitStack() as stack:
            stack.enter_context(closing(pipeline))
            try:
                while self._board.unfinished and not self._cancelled.is_set():
                    self._wake.clear()
                    if self._halted.is_set():
                        pipeline.waiting.drain()
                        if not (pool and pool.is_busy):
                            break
                    elif time.monotonic() - tended > _BEAT_SECONDS:
                        pipeline.tend()
                        tended = time.monotonic()
                    if pool is None and pipeline.waiting.counts():
                        pool = stack.enter_context(closing(open_pool()))
                    if pool:
                        pool.step(pipeline.waiting, more_to_come=pipeline.more_to_come)
                    self._wake.wait(_PLACING_BEAT_SECONDS if pool and pool.is_placing else _BEAT_SECONDS)
            finally:
                self._stop()

    def _outfit(self, cluster: Cluster) -> LaneConfig:
        spec, fleet, project = self._spec, self._spec.fleet, self._spec.project
        timeout = None if fleet.trial_timeout is None else parse_duration(fleet.trial_timeout, "trial_timeout")
        every = parse_duration(fleet.checkpoint_every, "checkpoint_every")
        tuning = Tuning(spec.space, fleet.search, fleet.scheduler, fleet.stop, fleet.callbacks)
        return LaneConfig(
            batch=self._id,
            rules=Rules(fleet.name, fleet.metric, fleet.mode, fleet.trials, fleet.patience, timeout, every),
            store=spec.store,
            node_dir=spec.settings.cluster.node_dir,
            node_cache=spec.settings.limits.node_cache,
            runtime_env=spec.settings.cluster.runtime_env,
            code=shipping.Code.of(project, spec.identity.sources, same_machine=cluster.is_embedded),
            for_driver=shipping.dump(tuning, project, "The space, the searcher, the scheduler or a callback"),
            for_hosts=shipping.dump((fleet.train, fleet.prepare), project, "`train` or `prepare`"),
        )

    def _give_up(self, stage: Stage, failure: Failure) -> None:
        reason = f"The first {ALIKE_FAILURES} subsets all failed alike, so the rest were not started."
        self._board.update(stopped_early=reason)
        if stage == "pull":
            self._break(SweepfleetError(f"{reason} {failure.summary}"))
        self._halted.set()

    def _break(self, error: BaseException) -> None:
        if not self._error and not self.state().cancelled:
            self._error = error
            self._board.update(error=str(error) if isinstance(error, SweepfleetError) else repr(error))
        self._stop()

    def _stop(self) -> None:
        self._halted.set()
        self._cancelled.set()
        self._wake.set()

"""A batch in this process: one thread owns its state, feeds events to `step`, and hands the commands to executors."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial

from sweepfleet.base.errors import CancelledError, SweepfleetError
from sweepfleet.cache.rows.snapshots import Snapshots
from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.batch.executors.early_imports import importing_early
from sweepfleet.orchestrator.batch.executors.finder import Finder
from sweepfleet.orchestrator.batch.executors.forecast_writer import ForecastWriter, open_writer
from sweepfleet.orchestrator.batch.executors.lane_executor import LaneExecutor
from sweepfleet.orchestrator.batch.executors.lane_messages import lane_config
from sweepfleet.orchestrator.batch.executors.norm import StoredNorm
from sweepfleet.orchestrator.batch.executors.publisher import Publisher
from sweepfleet.orchestrator.batch.executors.scorer import expect_forecasts, score
from sweepfleet.orchestrator.batch.executors.subset_reader import SubsetReader
from sweepfleet.orchestrator.batch.executors.unlisted import came_and_went
from sweepfleet.orchestrator.batch.executors.warm_lanes import WarmLanes
from sweepfleet.orchestrator.batch.loop import check_steps, metering
from sweepfleet.orchestrator.batch.loop import messages as m
from sweepfleet.orchestrator.batch.loop.deadline_steps import FIX
from sweepfleet.orchestrator.batch.loop.state import BatchRules, LoopState
from sweepfleet.orchestrator.batch.loop.step import begin, step
from sweepfleet.orchestrator.batch.progress import kept_saved, progress_of
from sweepfleet.orchestrator.batch.running import RunningBatch
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.capacity import Prices, lane_for
from sweepfleet.orchestrator.cluster.connection import Cluster
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.batches import BatchState
from sweepfleet.orchestrator.journal.timings import read_timings, timings_path

_TICK_SECONDS = 0.5
_LAST_SECONDS = 2


class Batch(RunningBatch):
    """Starts as it is made. It knows nothing of Prefect, which only watches it."""

    def __init__(self, spec: BatchSpec, batch: str | None = None, warm: WarmLanes | None = None) -> None:
        self._warm = warm
        self._events: queue.SimpleQueue[m.Event] = queue.SimpleQueue()
        self._state: LoopState | None = None
        self._is_saved = False
        self._writer: ForecastWriter | None = None
        self._snapshots: Snapshots | None = None
        # This cuts short whatever waits for the source or the cluster.
        self._abort, self._is_overdue = threading.Event(), threading.Event()
        super().__init__(spec, batch)

    def state(self) -> BatchState:
        if (shown := self._shown).ended:
            return shown
        if self._snapshots:
            shown = shown.model_copy(update={"queries": self._snapshots.queries})
        return progress_of(self._state, shown, self._writer.waiting_for if self._writer else None)

    def cancel(self) -> None:
        super().cancel()
        self._events.put(m.Interrupted())
        self._abort.set()

    def _run(self) -> None:
        try:
            with suppress(CancelledError), ExitStack() as stack:
                self._abort_at_the_deadline(stack)
                self._set_up_and_loop(stack)
            if self._is_overdue.is_set() and self._state is None:
                raise SweepfleetError(f"The deadline came before any subset could begin. {FIX}")
        except BaseException as error:
            self._error = self._error or (None if self._cancelled.is_set() else error)
        self._shown = self.state().at_end(self._error, cancelled=self._cancelled.is_set())
        records = replace(self.records, store=replace(self._spec.store, patience=5))
        with suppress(SweepfleetError):
            # If a batch could not even reach its cluster, `status` must not take the night before for the last.
            if self._is_saved or (self._error and records.store.check_format() and records.last_batch("training")):
                records.save_batch(self._shown)
                self._save_timings(records.store)
        self._ended.set()

    def _save_timings(self, store: Store) -> None:
        ended = self._shown
        is_usual = ended.trains and not (ended.no_promote or ended.cancelled or ended.error or self._warm)
        if is_usual and self._state and (timings := metering.timings_after(self._state, ended)):
            store.replace(timings_path(ended.fleet), timings, durable=False)

    def _abort_at_the_deadline(self, stack: ExitStack) -> None:
        """The loop ends by itself. This ends a wait for the source or the target, before or after the loop."""

        def abort() -> None:
            self._is_overdue.set()
            self._abort.set()

        if (deadline := self._spec.request.finish_by) and (left := deadline - time.time()) > 0:
            timer = threading.Timer(left - min(_LAST_SECONDS, left / 10), abort)
            timer.daemon = True
            timer.start()
            stack.callback(timer.cancel)

    def _loop(
        self, first: Callable[[], tuple[LoopState, tuple[m.Command, ...]]], execute: Callable[[m.Command], None]
    ) -> LoopState:
        """`first` is called here, so that no caller keeps the first state of every subset in memory."""
        state, commands = first()
        state = state.warn(self._spec.warnings)
        # Time is measured on a clock that cannot jump, and counted from the time of day.
        epoch, next_tick = state.now - time.monotonic(), 0.0
        while not state.has_ended:
            self._state = state
            for command in commands:
                execute(command)
            if state.stopping and not state.is_out_of_time:
                self._abort.set()
            event = None
            if (pause := next_tick - time.monotonic()) > 0:
                with suppress(queue.Empty):
                    event = self._events.get(timeout=pause)
            if event is None:
                event, next_tick = m.Tick(), time.monotonic() + _TICK_SECONDS
            state, commands = step(state, event, epoch + time.monotonic())
        self._state, self._error = state, state.error
        return state

    def _set_up_and_loop(self, stack: ExitStack) -> None:
        """Refuse what cannot work before anything is pulled, then list the subsets and run them."""
        spec, batch, settings, tell = self._spec, self._shown.id, self._spec.settings, self._events.put
        cluster = stack.enter_context(Cluster(settings, self.records.batch_path(batch), self._abort))
        config, types = lane_config(spec, batch, same_machine=cluster.is_embedded), cluster.node_types()
        request, predicts = spec.request, spec.target is not None
        rules = BatchRules(batch, spec.policy, settings.limits, types, request.priority, request.trains, predicts)
        rules = replace(rules, prices=Prices.of(settings.cluster, types), deadline=request.finish_by)
        imports = importing_early(config, spec, lane_for(rules.resources, types, data_bytes=0))
        config = self._warm.configure(config, imports) if self._warm else stack.enter_context(imports)
        spec.store.initialise()
        stack.enter_context(kept_saved(self.records, self.state))
        self._is_saved = True
        cluster.check_nodes()
        pulls = settings.limits.pulls
        snapshots = Snapshots(spec.store, spec.source, pulls=pulls, place=cluster.at_source, cancel=self._abort)
        self._snapshots, norm = snapshots, StoredNorm(spec)
        subsets = norm.list_subsets(lambda query, max_rows: snapshots.query(query, max_rows=max_rows))
        rules = replace(rules, checks=norm.checks(subsets), timings=read_timings(spec.store, spec.fleet.name))
        if rules.checks.refuses_the_list:
            # Nothing is pulled, and the store goes on listing the subsets that are missing.
            self._state, _ = begin(rules, subsets, {}, time.time())
            return
        writer = stack.enter_context(open_writer(spec, subsets, tell, self._abort)) if spec.target else None
        self._writer = writer
        listed = self.records.summary().listed
        spec.describe_fleet(subsets)
        self._shown = self._shown.model_copy(update=came_and_went(self.records, listed, subsets))
        expect_forecasts(spec, batch)
        reader = SubsetReader(spec, snapshots, subsets)
        executors = stack.enter_context(ExitStack())
        finder = executors.enter_context(closing(Finder(reader, snapshots, subsets, tell)))
        publisher = executors.enter_context(closing(Publisher(self._shown, reader, tell)))
        lanes = LaneExecutor(config, cluster, reader, tell, self._warm)
        executors.callback(lanes.close)
        executors.callback(self._abort.set)

        def execute(command: m.Command) -> None:
            match command:
                case m.LookUp():
                    finder.execute(command)
                case m.PullRows():
                    finder.execute(command)
                    lanes.get_ready()
                case m.Publish():
                    publisher.execute(command)
                case m.WriteForecast():
                    assert writer is not None
                    writer.execute(command)
                case _:
                    lanes.execute(command)

        if self._is_overdue.is_set():
            raise CancelledError
        state = self._loop(partial(begin, rules, subsets, reader.usage, time.time()), execute)
        executors.close()
        # The actuals of a bad load are as bad as its rows.
        if not (state.error or state.cancelled or state.gate.has_stopped_the_batch):
            norm.update(partial(check_steps.norm_after, state))
            self._score(snapshots, subsets)

    def _score(self, snapshots: Snapshots, subsets: list[Subset]) -> None:
        # The executors have stopped, so from here on only a cancel or the deadline cuts anything short.
        self._abort.clear()
        if self._state and self._spec.scores and not (self._error or self._cancelled.is_set()):
            try:
                if self._is_overdue.is_set():
                    raise CancelledError
                standing = score(self._spec, snapshots, subsets, self._shown.id)
            except CancelledError:
                late = "The deadline left no time to score the forecasts. The next batch scores them."
                self._state = self._state.warn([] if self._cancelled.is_set() else [late])
                return
            self._shown = self._shown.model_copy(update={"accuracy": standing})
            if standing.error:
                self._state = self._state.warn([f"Scoring failed. {standing.error}"])

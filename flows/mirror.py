"""Shows a batch in a Prefect flow run: a task run for each subset, and the artifacts.

The batch does not wait for Prefect. A subset's task run starts when its sweep gets a lane, or when it ends without
one, so that a thousand subsets need only as many threads as there are lanes.
"""

import logging
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from contextvars import copy_context
from typing import Any

from prefect import State, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.states import Cancelled, Completed, Failed

from sweepfleet.flows.artifacts import Artifacts
from sweepfleet.flows.cancellation import cancellation
from sweepfleet.flows.pace import Pace
from sweepfleet.flows.server import Attendance
from sweepfleet.orchestrator.batch.running import RunningBatch
from sweepfleet.orchestrator.launch import BatchCancelledError
from sweepfleet.orchestrator.records.batches import FINAL_STATES, BatchState, SubsetState
from sweepfleet.orchestrator.records.summary import Result, raise_if_failed, summarise

_POLL_SECONDS = 0.2
_SUBSETS_POLLED_PER_SECOND = 20_000
_MAX_THREADS = 1_000
# Task runs for subsets that have ended already are made this many at a time.
_CATCHING_UP = 2
_CATCHING_UP_SECONDS = 2
# A task run is three events, and Prefect Cloud takes 2,000 a minute. These figures allow 1,740.
_AT_ONCE, _PER_SECOND = 100, 8
_MAX_WITHOUT_WORK = 100


def mirror(batch: RunningBatch, server: Attendance) -> Result:
    """Follow a batch to its end, from inside a flow run. Raises if a subset failed, once the others have finished."""
    artifacts, task_runs = Artifacts(batch.records), _TaskRuns(batch)
    ended = False
    with ExitStack() as ending, cancellation() as cancelled:
        # Prefect cancels by a signal that raises here, and leaves the task runs' threads running.
        # Each of these steps is taken, from the last up, even if a second signal cuts one short.
        ending.callback(lambda: artifacts.finish(batch.state()) if server.answers(wait=ended) else None)
        ending.callback(lambda: task_runs.close(batch.state()))
        ending.callback(batch.stop)
        while not cancelled.is_set():
            ended = batch.wait(0)
            state = batch.state()
            caught_up = task_runs.update(state)
            artifacts.update(state)
            if ended and (not server.answers() or caught_up):
                break
            pause = max(_POLL_SECONDS, len(state.subsets) / _SUBSETS_POLLED_PER_SECOND)
            task_runs.pause(_CATCHING_UP_SECONDS) if ended else batch.wait(pause)
    if cancelled.is_set():
        raise BatchCancelledError("Cancelled in Prefect. Finished trials are kept, and the next run goes on from them.")
    if task_runs.left_out:
        get_run_logger().info("%s more subsets had no work to do, and have no task run.", f"{task_runs.left_out:,}")
    for warning in filter(None, (*state.warnings, state.stopped_early)):
        get_run_logger().warning("%s", warning)
    batch.raise_if_broken()
    return raise_if_failed(summarise(state, batch.records.store))


class _TaskRuns:
    def __init__(self, batch: RunningBatch) -> None:
        self._store = batch.records.store
        self._threads = ThreadPoolExecutor(_MAX_THREADS, "sweepfleet-task")
        self._catching_up = ThreadPoolExecutor(_CATCHING_UP, "sweepfleet-task")
        self._unseen = list(range(len(batch.state().subsets)))
        self._outcomes: dict[int, Future[SubsetState]] = {}
        self._active: set[Future[Any]] = set()
        self._pace, self._closing = Pace(_AT_ONCE, _PER_SECOND), threading.Event()
        self._without_work = 0
        logging.getLogger("prefect.task_runs").addFilter(_without_empty_traceback)

        @task(name="subset", task_run_name="{subset}", cache_policy=NO_CACHE, persist_result=False)
        def follow(subset: str, position: int) -> State[Any]:
            return self._state_of(self._outcomes[position].result())

        self._task = follow

    @property
    def left_out(self) -> int:
        return max(0, self._without_work - _MAX_WITHOUT_WORK)

    def update(self, state: BatchState) -> bool:
        """Start and end task runs to match the batch. Returns whether none is left to end."""
        unseen = []
        for position in self._unseen:
            subset = state.subsets[position]
            if subset.state == "running":
                self._start(self._threads, subset, position)
            elif subset.state not in FINAL_STATES:
                unseen.append(position)
            elif subset.state not in ("unchanged", "empty", "skipped", "not_run"):
                self._start(self._catching_up, subset, position)
            elif not (subset.state == "not_run" and (state.cancelled or state.error)):
                self._without_work += 1
                if not self.left_out:
                    self._start(self._catching_up, subset, position)
        self._unseen = unseen
        for position, outcome in list(self._outcomes.items()):
            if not outcome.done() and state.subsets[position].state in FINAL_STATES:
                outcome.set_result(state.subsets[position])
        return not self._active

    def pause(self, seconds: float) -> None:
        wait(list(self._active), timeout=seconds)

    def close(self, state: BatchState) -> None:
        self._closing.set()
        self._catching_up.shutdown(wait=False, cancel_futures=True)
        for position, outcome in list(self._outcomes.items()):
            if not outcome.done():
                outcome.set_result(state.subsets[position])
        self._threads.shutdown()
        self._catching_up.shutdown()

    def _start(self, threads: ThreadPoolExecutor, subset: SubsetState, position: int) -> None:
        def ended(future: "Future[Any]") -> None:
            self._outcomes.pop(position)
            self._active.discard(future)

        def run() -> None:
            self._closing.wait(self._pace.delay())
            self._task(subset.label, position, return_state=True)

        self._outcomes[position] = Future()
        future = threads.submit(copy_context().run, run)
        self._active.add(future)
        future.add_done_callback(ended)

    def _state_of(self, subset: SubsetState) -> State[Any]:
        if error := subset.error:
            log = f"Its output is in {self._store.locate(error.log)}" if error.log else None
            if details := "\n".join(filter(None, (error.traceback, log))):
                get_run_logger().error("%s", details)
            return Failed(message=error.summary)
        if subset.state == "empty":
            return Completed(name="Empty", message="The query gave no rows.")
        if subset.state == "skipped":
            return Completed(name="Skipped", message=subset.reason)
        if subset.score is None:
            return Cancelled(name="NotRun", message="The batch stopped before this subset had finished.")
        message = f"Score {subset.score:.6g} after {subset.trials} trials."
        return Completed(name="Unchanged" if subset.state == "unchanged" else "Completed", message=message)


def _without_empty_traceback(record: logging.LogRecord) -> bool:
    """Prefect logs a failed task run with the exception at hand. Ours have none, which prints as "NoneType: None"."""
    if record.exc_info == (None, None, None):
        record.exc_info = None
    return True

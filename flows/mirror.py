"""Shows a batch in a Prefect flow run: task runs for its subsets, its artifacts, and its failures in the log.

The batch does not wait for Prefect. A subset's task run starts when it gets a lane, or when it ends without one, so
that a thousand subsets need only as many threads as there are lanes.
"""

import logging
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from contextvars import copy_context
from typing import Any

from prefect import State, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.states import Cancelled, Completed, Failed

from sweepfleet.base.units import counted
from sweepfleet.cache.store import Store
from sweepfleet.flows.artifacts import Artifacts
from sweepfleet.flows.cancellation import cancellation
from sweepfleet.flows.rationing import Rationing, SubsetStep
from sweepfleet.flows.server import Attendance
from sweepfleet.orchestrator.batch.running import RunningBatch
from sweepfleet.orchestrator.fleet.subsets import label_of
from sweepfleet.orchestrator.journal.batches import STATES, BatchState, ForecastState, SubsetState
from sweepfleet.orchestrator.launch import BatchCancelledError
from sweepfleet.orchestrator.results.overview import forecast_causes, in_words, poll_seconds, training_causes
from sweepfleet.orchestrator.results.summary import Result, raise_if_failed, summarise

_POLL_SECONDS = 0.2
_MAX_THREADS = 1_000
# Task runs for subsets that have ended already are made this many at a time.
_CATCHING_UP = 2
_CATCHING_UP_SECONDS = 2
_CAUSES_LOGGED = 10


def mirror(batch: RunningBatch, server: Attendance) -> Result:
    """Follow a batch to its end, from inside a flow run. Raises if a subset failed, once the others have finished."""
    artifacts, task_runs = Artifacts(batch.records), _TaskRuns(batch.records.store)
    ended, warned = False, 0
    with ExitStack() as ending, cancellation() as cancelled:
        # Prefect cancels by a signal that raises here, and leaves the task runs' threads running.
        # Each of these steps is taken, from the last up, even if a second signal cuts one short.
        ending.callback(lambda: artifacts.finish(batch.state()) if server.answers(wait=ended) else None)
        ending.callback(lambda: task_runs.close(batch.state()))
        ending.callback(batch.stop)
        while not (ended or cancelled.is_set()):
            ended = batch.wait(0)
            task_runs.update(state := batch.state())
            for warning in state.warnings[warned:]:
                get_run_logger().warning("%s", warning)
            warned = len(state.warnings)
            if not ended:
                artifacts.update(state)
                batch.wait(poll_seconds(state, _POLL_SECONDS))
        while not cancelled.is_set() and server.answers() and not task_runs.wait(_CATCHING_UP_SECONDS):
            pass
    if cancelled.is_set():
        raise BatchCancelledError("Cancelled in Prefect. Finished trials are kept, and the next run goes on from them.")
    _log_ending(state, task_runs.rationing, batch.records.store)
    batch.raise_if_broken()
    return raise_if_failed(summarise(state, batch.records.store))


def _log_ending(state: BatchState, rationing: Rationing, store: Store) -> None:
    logger, left_out = get_run_logger(), rationing.left_out()
    if left_out:
        kinds = ", ".join(f"{count:,} {ration}" for ration, count in left_out.items())
        total = counted(sum(left_out.values()), "task run")
        logger.info("Left out, to spare Prefect's server: %s (%s). `sweepfleet status` has every subset.", total, kinds)
    if state.stopped_early:
        logger.warning("%s", state.stopped_early)
    for noun, causes in (("subset", training_causes(state)), ("forecast", forecast_causes(state))):
        for cause in causes[:_CAUSES_LOGGED]:
            failed, first, log = counted(len(cause.subsets), noun), label_of(cause.subsets[0][0]), cause.example.log
            output = f"\nIts output is in {store.locate(log)}" if log else ""
            logger.warning("%s failed, such as %s: %s%s", failed, first, cause.headline, output)


class _TaskRuns:
    def __init__(self, store: Store) -> None:
        self.rationing, self._store = Rationing(), store
        self._threads = ThreadPoolExecutor(_MAX_THREADS, "sweepfleet-task")
        self._catching_up = ThreadPoolExecutor(_CATCHING_UP, "sweepfleet-task")
        self._outcomes: dict[SubsetStep, Future[SubsetState | ForecastState]] = {}
        self._active: set[Future[Any]] = set()
        logging.getLogger("prefect.task_runs").addFilter(_without_empty_traceback)

        @task(name="subset", task_run_name="{subset}", cache_policy=NO_CACHE, persist_result=False)
        def training(subset: str, position: int) -> State[Any]:
            return self._state_of(self._outcomes[SubsetStep(position, False)].result())

        @task(name="forecast", task_run_name="forecast {subset}", cache_policy=NO_CACHE, persist_result=False)
        def forecast(subset: str, position: int) -> State[Any]:
            return self._state_of(self._outcomes[SubsetStep(position, True)].result())

        self._training, self._forecast = training, forecast

    def update(self, state: BatchState) -> None:
        """Start and end task runs to match the batch."""
        for step in self.rationing.due(state):
            threads = self._threads if step.of(state).state == "running" else self._catching_up
            self._start(threads, step, state.subsets[step.position].label)
        for step, outcome in list(self._outcomes.items()):
            if not outcome.done() and (state.ended or step.of(state).state not in STATES[:4]):
                outcome.set_result(step.of(state))

    def wait(self, seconds: float) -> bool:
        """Say whether every task run has ended."""
        return not wait(list(self._active), timeout=seconds).not_done

    def close(self, state: BatchState) -> None:
        self._catching_up.shutdown(wait=False, cancel_futures=True)
        for step, outcome in list(self._outcomes.items()):
            if not outcome.done():
                outcome.set_result(step.of(state))
        self._threads.shutdown()
        self._catching_up.shutdown()

    def _start(self, threads: ThreadPoolExecutor, step: SubsetStep, label: str) -> None:
        def ended(future: "Future[Any]") -> None:
            self._outcomes.pop(step)
            self._active.discard(future)

        def run() -> None:
            (self._forecast if step.is_forecast else self._training)(label, step.position, return_state=True)

        self._outcomes[step] = Future()
        future = threads.submit(copy_context().run, run)
        self._active.add(future)
        future.add_done_callback(ended)

    def _state_of(self, step: SubsetState | ForecastState) -> State[Any]:
        if error := step.error:
            log = f"Its output is in {self._store.locate(error.log)}" if error.log else None
            if details := "\n".join(filter(None, (error.traceback, log))):
                get_run_logger().error("%s", details)
            return Failed(message=error.summary)
        if step.state == "suspect":
            return Failed(name="Suspect", message=step.reason)
        if step.state == "empty":
            return Completed(name="Empty", message="The query gave no rows.")
        if step.state == "skipped":
            return Completed(name="Skipped", message=step.reason)
        if step.state == "kept":
            return Completed(name="Kept", message=step.reason)
        if isinstance(step, ForecastState) and step.state in ("done", "fallback"):
            message = f"Wrote {counted(step.rows, 'row')} from {step.model or 'the fallback'}."
            return Completed(name="Completed" if step.state == "done" else "Fallback", message=message)
        if isinstance(step, ForecastState) or step.score is None:
            return Cancelled(name="NotRun", message="The batch stopped before this subset had finished.")
        name, message = "Completed", f"Score {step.score:.6g} after {counted(step.trials, 'trial')}."
        if verdict := step.held_back:
            name, message = "HeldBack", f"{message} {in_words(verdict)}."
        return Completed(name="Unchanged" if step.state == "unchanged" else name, message=message)


def _without_empty_traceback(record: logging.LogRecord) -> bool:
    """Prefect logs a failed task run with the exception at hand. Ours have none, which prints as "NoneType: None"."""
    if record.exc_info == (None, None, None):
        record.exc_info = None
    return True

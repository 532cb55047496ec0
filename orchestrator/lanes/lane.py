"""A lane, as its batch sees it: a placement group with a runner in it."""

import pickle
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from sweepfleet.base.errors import CancelledError, SweepfleetError
from sweepfleet.cache.rows.index import Snapshot
from sweepfleet.orchestrator.capacity import LanePermit, Reservation
from sweepfleet.orchestrator.lanes.environment import RUNNER_ENVIRONMENT, WITHOUT_TASK_EVENTS
from sweepfleet.orchestrator.lanes.faults import Shortage
from sweepfleet.orchestrator.lanes.messages import OVERDUE_SECONDS, BlockResult, LaneConfig, Visit
from sweepfleet.orchestrator.lanes.runner import Runner

_PLACEMENT_POLL_SECONDS = 0.05
_POLL_SECONDS = 1
_CLOSE_SECONDS = 3
# Blocks have a thread of their own, since each thread that has run one keeps the memory of its packs.
_RUNNER = ray.remote(concurrency_groups={"blocks": 1})(Runner)  # type: ignore[call-overload]


class LaneLostError(Exception):
    """The lane's runner or node has died."""


class Lane:
    """`close` may be called from any thread, and makes the other methods raise CancelledError."""

    def __init__(self, permit: LanePermit) -> None:
        self._permit = permit
        self._reservation: Reservation | None = None
        self._runner: Any = None
        self._closed, self._lock = threading.Event(), threading.Lock()

    def place(self) -> str:
        """Reserve the lane's slice of a node. Returns that node's id, however long the autoscaler takes."""
        while True:
            with self._lock:
                if node := self._reserved().node():
                    return node
            self._closed.wait(_PLACEMENT_POLL_SECONDS)

    def start(self, config: LaneConfig) -> list[str]:
        """Start the lane's processes on its node. Returns, with any warnings, once they are warm.

        A lane that has started already goes on for another batch, which must have the same code.
        """
        if self._runner:
            self._await(self._runner.go_on_for.remote(config))
            return []
        shape, variables = self._permit.shape, {**config.runtime_env.get("env_vars", {}), **RUNNER_ENVIRONMENT}
        with self._lock:
            reservation, runtime_env = self._reserved(), {**config.runtime_env, "env_vars": variables}
            hosts = [reservation.for_host(index) for index in range(shape.parallel_trials)]
            options = {**reservation.for_runner(), **WITHOUT_TASK_EVENTS}
            runner = _RUNNER.options(**options, max_concurrency=3, runtime_env=runtime_env)
            self._runner = runner.remote(config, shape, hosts)
        return list(self._await(self._runner.start.remote()))

    def run(
        self,
        visits: Sequence[Visit],
        can_grow: frozenset[Shortage],
        on_trials: Callable[[int], None],
        on_cut: Callable[[BlockResult], None],
    ) -> BlockResult:
        """Run a block. If it becomes overdue, `on_cut` gets all of it but the visit that is going on."""
        asked: ray.ObjectRef[Any] | None = None
        # A block of many has nothing to tell until it is overdue.
        first_poll = time.monotonic() + (OVERDUE_SECONDS if len(visits) > 1 else 0)

        def poll(timeout: float | None = _POLL_SECONDS) -> None:
            nonlocal asked
            if time.monotonic() < first_poll:
                return
            asked = asked or self._runner.progress.remote()
            # An answer that is late is not dropped, since it may hold results.
            if ray.wait([asked], timeout=timeout)[0]:
                answer, asked = asked, None
                with suppress(RayError):
                    trials, cut = ray.get(answer)
                    if trials is not None:
                        on_trials(trials)
                    if cut:
                        on_cut(cut)

        # Ray's own pickler would call back into Python for each object.
        running = self._runner.run.options(concurrency_group="blocks").remote(pickle.dumps(visits), can_grow)
        result: BlockResult = self._await(running, poll)
        if asked:
            poll(None)
        return result

    def prefetch(self, snapshot: Snapshot, prepared: str | None) -> None:
        self._runner.prefetch.remote(snapshot, prepared)

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            if self._runner:
                ray.wait([self._runner.close.remote()], timeout=_CLOSE_SECONDS)
            if self._reservation:
                self._reservation.release()

    def _reserved(self) -> Reservation:
        if self._closed.is_set():
            raise CancelledError
        self._reservation = self._reservation or Reservation(self._permit)
        return self._reservation

    def _await(self, answer: "ray.ObjectRef[Any]", meanwhile: Callable[[], None] = lambda: None) -> Any:
        while not ray.wait([answer], timeout=_POLL_SECONDS)[0] and not self._closed.is_set():
            meanwhile()
        if self._closed.is_set():
            raise CancelledError
        try:
            return ray.get(answer)
        except RayError as error:
            if isinstance(error, RayTaskError) and isinstance(error.cause, SweepfleetError):
                raise error.cause from None
            raise LaneLostError(str(error)) from None

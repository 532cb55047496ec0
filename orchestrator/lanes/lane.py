"""A lane, as its batch sees it: a placement group with a driver in it."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from sweepfleet.base.errors import CancelledError, SweepfleetError
from sweepfleet.orchestrator.capacity import LanePermit, Reservation
from sweepfleet.orchestrator.lanes.driver import DRIVER_ENVIRONMENT, Driver
from sweepfleet.orchestrator.lanes.messages import Job, LaneConfig, Report, Rows

_POLL_SECONDS = 1
_CLOSE_SECONDS = 3
_DRIVER = ray.remote(Driver)


class LaneLostError(Exception):
    """The lane's driver or node has died."""


class Lane:
    def __init__(self, permit: LanePermit) -> None:
        self.id, self.shape = permit.id, permit.shape
        self._reservation = Reservation(permit)
        self._driver: Any = None
        self._closed = threading.Event()

    def node(self) -> str | None:
        return self._reservation.node()

    def start(self, config: LaneConfig) -> None:
        """Once the lane has a node, start its processes there and wait until they are warm."""
        hosts = [self._reservation.for_host(index) for index in range(self.shape.parallel_trials)]
        # Hosts, and whatever trials start, inherit the driver's runtime environment.
        runtime_env = {
            **config.runtime_env,
            "env_vars": {**config.runtime_env.get("env_vars", {}), **DRIVER_ENVIRONMENT},
        }
        driver = _DRIVER.options(**self._reservation.for_driver(), max_concurrency=4, runtime_env=runtime_env)
        self._driver = driver.remote(config, self.shape, hosts)
        self._await(self._driver.start.remote())

    def sweep(self, job: Job, on_progress: Callable[[int], None]) -> Report:
        def poll() -> None:
            with suppress(RayError):
                finished = ray.get(self._driver.trials_finished.remote(), timeout=_POLL_SECONDS)
                if finished is not None:
                    on_progress(finished)

        report: Report = self._await(self._driver.sweep.remote(job), poll)
        return report

    def prefetch(self, rows: Rows) -> None:
        self._driver.prefetch.remote(rows)

    def close(self) -> None:
        self._closed.set()
        if self._driver:
            ray.wait([self._driver.close.remote()], timeout=_CLOSE_SECONDS)
        self._reservation.release()

    def _await(self, answer: "ray.ObjectRef[Any]", meanwhile: Callable[[], None] = lambda: None) -> Any:
        while not ray.wait([answer], timeout=_POLL_SECONDS)[0] and not self._closed.is_set():
            meanwhile()
        if self._closed.is_set():
            raise CancelledError
        try:
            return ray.get(answer)
        except RayTaskError as error:
            if isinstance(error.cause, SweepfleetError):
                raise error.cause from None
            raise LaneLostError(str(error)) from None
        except RayError as error:
            raise LaneLostError(str(error)) from None

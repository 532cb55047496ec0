"""The place for one host in a lane, as the driver sees it, with whichever host lives there now."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil
import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.units import format_size
from sweepfleet.cache.store import StoreError
from sweepfleet.orchestrator.lanes.faults import InfrastructureFault, classify
from sweepfleet.orchestrator.lanes.health import private_memory
from sweepfleet.orchestrator.lanes.host import HostReport
from sweepfleet.orchestrator.records.models import Failure

_MAX_FAILED_STARTS = 3


class UnloadableError(SweepfleetError):
    """No task can run on this node, so the batch stops."""

    @classmethod
    def of(cls, failure: Failure) -> "UnloadableError":
        if not failure.traceback:
            return cls(failure.summary)
        return cls(
            f"The fleet's code cannot be loaded on the node: {failure.summary}. A library must be in the "
            "nodes' image or in cluster.runtime_env, and a project file under the project's folder.\n"
            f"{failure.traceback}"
        )


class HostSlot:
    def __init__(self, spawn: Callable[[], Any], payload: bytes, memory: int) -> None:
        self._spawn, self._payload, self._memory = spawn, payload, memory
        self._failed_starts = 0
        self._closed = False
        self.peak: int
        self._start()

    def is_ready(self, timeout: float = 0) -> bool:
        """Say whether the host is warm and alive. One that died while idle is replaced, and no trial is blamed."""
        if self._process is None and ray.wait([self._loading], timeout=timeout)[0]:
            self._finish_loading()
        if self._process is not None and not _is_alive(self._process):
            self.replace()
        return self._process is not None

    def wait(self) -> None:
        while not self.is_ready(timeout=1):
            pass

    def finished(self, answer: "ray.ObjectRef[Any]") -> tuple[str, ...]:
        """Take the answer to `Host.finish`, and replace a host that is dead or unfit. Returns its warnings."""
        report = found if isinstance(found := self.receive(answer), HostReport) else HostReport(sound=False)
        if not report.sound:
            self.replace()
        return report.warnings

    def replace(self) -> None:
        self.kill()
        if not self._closed:
            self._start()

    def close(self) -> None:
        self._closed = True
        self.kill()

    def kill(self) -> None:
        ray.kill(self.host)

    def watch_memory(self) -> None:
        with suppress(psutil.Error):
            if self._process is not None:
                self.peak = max(self.peak, private_memory(self._process))

    def receive(self, answer: "ray.ObjectRef[Any]") -> Any:
        """Give a host's answer, or why it died. The kernel kills without a word, so its memory is the only clue."""
        try:
            return ray.get(answer)
        except RayTaskError as error:
            if isinstance(error.cause, StoreError):
                raise error.cause from None
            # The answer could not be pickled, or the task's folder could not be made.
            return classify(error.cause)
        except RayError as error:
            if not isinstance(error, OutOfMemoryError) and self.peak <= self._memory:
                return InfrastructureFault.of("Host died", "the process that ran it crashed or was killed", str(error))
            used = f"the host used {format_size(self.peak)}, and {format_size(self._memory)} was planned"
            message = f"{used}. Raise Resources(memory=...)."
            return InfrastructureFault.of("Out of memory", message, str(error), shortage="memory")

    def _start(self) -> None:
        self.host = self._spawn()
        self.peak = 0
        self._process: psutil.Process | None = None
        self._loading = self.host.load.remote(self._payload, self._memory)

    def _finish_loading(self) -> None:
        try:
            answer = ray.get(self._loading)
        except RayError:
            self._failed_starts += 1
            if self._failed_starts >= _MAX_FAILED_STARTS:
                raise
            self.replace()
            return
        if isinstance(answer, Failure):
            raise UnloadableError.of(answer)
        self._failed_starts = 0
        try:
            self._process = psutil.Process(answer)
        except psutil.NoSuchProcess:
            self.replace()


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

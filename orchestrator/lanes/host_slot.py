"""The place for one host in a lane, as the runner sees it, with whichever host lives there now."""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil
import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.units import format_size
from sweepfleet.cache.store import StoreError
from sweepfleet.orchestrator.journal.models import Failure
from sweepfleet.orchestrator.lanes.faults import InfrastructureFault, classify
from sweepfleet.orchestrator.lanes.health import private_memory
from sweepfleet.orchestrator.lanes.host import SHOW_STACKS, HostAnswer, HostReport, UserCode
from sweepfleet.orchestrator.lanes.host_line import RunnerEnd
from sweepfleet.orchestrator.lanes.watchdog import Timeout, Watchdog

T = TypeVar("T")

_MAX_FAILED_STARTS = 3
_WATCH_SECONDS = 0.1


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
    """Every call of the user's code goes the same way: `begin`, `watch` while it runs, and `receive`."""

    def __init__(self, spawn: Callable[[], Any], payload: bytes, memory: int, watchdog: Watchdog) -> None:
        self._spawn, self._payload, self._memory, self.watchdog = spawn, payload, memory, watchdog
        self._failed_starts = 0
        self._closed = False
        self.peak: int
        self._report: HostReport | None
        self._start()

    def is_ready(self, timeout: float = 0) -> bool:
        """Say whether the host is warm and alive. One that died while idle is replaced, and no trial is blamed."""
        if self._process is None and ray.wait([self._loading], timeout=timeout)[0]:
            self._finish_loading()
        elif self._process is None and (objection := self.watchdog.objection()):
            raise UnloadableError(f"The fleet's code cannot be loaded on the node: {objection}")
        if self._process is not None and not _is_alive(self._process):
            self.replace()
        return self._process is not None

    def wait(self) -> None:
        while not self.is_ready(timeout=1):
            pass

    def call(self, name: str, function: Callable[[UserCode], T], folder: Path, timeout: Timeout) -> T | Failure:
        """Run a function under the watchdog, with its output and temporary files in `folder`, and reset the host."""
        self.wait()
        self.peak = 0
        self.begin(name, timeout)
        answer = self.line.ask("call", function, folder)
        try:
            value: T | Failure = self.result(answer)
        finally:
            self.finished(self.finish(answer))
        return value

    def finish(self, last: Future[Any] | None) -> Future[Any]:
        """Have the host reset itself, unless its `last` answer says that it has."""
        return last if last and self._report else self.line.ask("finish")

    def finished(self, answer: Future[Any]) -> tuple[str, ...]:
        """Take what `finish` gave, and replace a host that is dead or unfit. Returns its warnings."""
        if self._report is None:
            self.begin("the reset of the host", Timeout(""))
            self.result(answer)
        report, self._report = self._report or HostReport(sound=False), None
        if not report.sound:
            self.replace()
        return report.warnings

    def replace(self) -> None:
        self.kill()
        if not self._closed:
            # The next host needs its memory, and is forked only if this one has gone.
            psutil.wait_procs(filter(None, [self._process]), timeout=1)
            self._start()

    def close(self) -> None:
        self._closed = True
        self.kill()

    def kill(self) -> None:
        ray.kill(self._host)

    def interrupt(self) -> None:
        """End the host's call at once, by killing the host with its children."""
        with suppress(psutil.Error):
            for process in [self._process, *self._process.children(recursive=True)] if self._process else ():
                with suppress(psutil.Error):
                    process.kill()
        self.kill()

    def begin(self, call: str, timeout: Timeout) -> None:
        """Start the clock for the call that the host is at now."""
        self.watchdog.begin(call, timeout)
        self._timed_out: Failure | None = None

    def note_memory(self) -> None:
        with suppress(psutil.Error):
            if self._process is not None:
                self.peak = max(self.peak, private_memory(self._process))

    def watch(self) -> None:
        """Note the host's memory, and kill the host if its call has hung."""
        self.note_memory()
        if self._process and not self._timed_out and (objection := self.watchdog.objection()):
            self._timed_out = Failure.of("Timeout", objection)
            _show_stacks(self._process)
            self.interrupt()

    def result(self, answer: Future[Any]) -> Any:
        """Watch the host until it answers, and then `receive`."""
        while not wait([answer], _WATCH_SECONDS).done:
            self.watch()
        return self.receive(answer)

    def receive(self, answer: Future[Any]) -> Any:
        """Give a host's answer, or why it died. The kernel kills without a word, so its memory is the only clue."""
        try:
            received: HostAnswer = answer.result()
        except RayTaskError as error:
            return classify(error.cause)
        except RayError as error:
            if self._timed_out:
                return self._timed_out
            if not isinstance(error, OutOfMemoryError) and self.peak <= self._memory:
                return InfrastructureFault.of("Host died", "the process that ran it crashed or was killed", str(error))
            used = f"the host used {format_size(self.peak)}, and {format_size(self._memory)} was planned"
            message = f"{used}. Raise Resources(memory=...)."
            return InfrastructureFault.of("Out of memory", message, str(error), shortage="memory")
        except Exception as error:
            # The answer could not be unpickled.
            return classify(error)
        if isinstance(received.value, StoreError):
            raise received.value
        self._report = received.report
        return received.value

    def _start(self) -> None:
        self._host = self._spawn()
        self.peak = 0
        self._report = None
        self.begin("its import", Timeout(""))
        self._process: psutil.Process | None = None
        self._loading = self._host.load.remote(self._payload, self._memory)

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
        pid, self.watchdog.gpus, address = answer
        self.line = RunnerEnd(address, self._host.serve.remote().future())
        try:
            self._process = self.watchdog.host = psutil.Process(pid)
        except psutil.NoSuchProcess:
            self.replace()


def _show_stacks(host: psutil.Process) -> None:
    """Have the host write its stacks into the call's log."""
    with suppress(psutil.Error):
        host.send_signal(SHOW_STACKS)
        time.sleep(_WATCH_SECONDS)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

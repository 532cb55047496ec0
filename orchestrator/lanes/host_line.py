"""The socket between a runner and one of its hosts. They share a node, and a call through Ray costs five times the CPU.

Ray still starts the host, and tells of its death, since the host answers from within one task that never returns.
"""

import os
import shutil
import socket
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ray import cloudpickle


class HostEnd:
    def __init__(self) -> None:
        # Only this user can enter the folder. The path of a socket may have about a hundred characters.
        self.address = f"{tempfile.mkdtemp(prefix='sf-', dir='/tmp')}/host"
        self._listener = socket.create_server(self.address, family=socket.AF_UNIX)

    def serve(self, host: object, on_error: Callable[[Exception], object]) -> None:
        """Call the host's methods as the runner asks. `on_error` gives the answer to a call that raises."""
        with self._listener:
            connection = Connection(self._listener.accept()[0].detach())
        while True:
            question = connection.recv_bytes()
            try:
                answer = _answer(host, question)
            except Exception as error:
                answer = cloudpickle.dumps(on_error(error))
            connection.send_bytes(answer)


def _answer(host: object, question: bytes) -> bytes:
    method, arguments = cloudpickle.loads(question)
    return cloudpickle.dumps(getattr(host, method)(*arguments))  # type: ignore[no-any-return]


class RunnerEnd:
    """`serving` is the host's task. Once that has ended, each call that has no answer raises what it raised."""

    def __init__(self, address: str, serving: Future[Any]) -> None:
        self._serving, self._socket = serving, socket.socket(socket.AF_UNIX)
        self._waiting: deque[Future[Any]] = deque()
        self._lock, self._has_ended = threading.Lock(), False
        with suppress(ConnectionError):
            self._socket.connect(address)
        shutil.rmtree(Path(address).parent)
        self._connection = Connection(os.dup(self._socket.fileno()))
        # A process that the host has forked may keep the other end open.
        serving.add_done_callback(lambda _: self._hang_up())
        threading.Thread(target=self._read, name="sweepfleet-host", daemon=True).start()

    def ask(self, method: str, *arguments: object) -> Future[Any]:
        answer, question = Future[Any](), cloudpickle.dumps((method, arguments))
        with self._lock:
            if self._has_ended:
                answer.set_exception(self._serving.exception())
                return answer
            self._waiting.append(answer)
        with suppress(OSError):
            self._connection.send_bytes(question)
        return answer

    def _read(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                content, answer = self._connection.recv_bytes(), self._waiting.popleft()
                try:
                    answer.set_result(cloudpickle.loads(content))
                except Exception as error:
                    answer.set_exception(error)
        death = self._serving.exception()
        with self._lock:
            self._has_ended = True
            while self._waiting:
                self._waiting.popleft().set_exception(death)

    def _hang_up(self) -> None:
        with self._socket, suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

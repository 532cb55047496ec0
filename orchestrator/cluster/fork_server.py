"""A process that imports libraries once, and is then forked for each process of Ray's that needs them.

Importing Ray, Tune and torch takes each lane seconds of CPU, and a fork takes milliseconds and shares the memory.
"""

import importlib
import json
import os
import runpy
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

from sweepfleet.base.importing import lasting_imports


@dataclass(frozen=True)
class Template:
    """One kind of process. Each template is forked from the one before it, and so has that one's modules too."""

    modules: Sequence[str]
    variables: Mapping[str, str]
    """Libraries read these as they are imported, so a process that has other values is started in the usual way."""
    once_for: str | None = None
    """A variable. Only one process at a time is forked for each value of it, and not the actors that inherit it."""


@contextmanager
def serving(templates: Sequence[Template], environment: Mapping[str, str]) -> Iterator[list[str]]:
    """Give a socket for each template at once. Whoever connects to one waits for its imports."""
    # The path of a socket may have about a hundred characters.
    with tempfile.TemporaryDirectory(prefix="sf-", dir="/tmp") as folder:
        addresses = [f"{folder}/{number}" for number in range(len(templates))]
        with ExitStack() as sockets:
            listeners = [sockets.enter_context(socket.create_server(each, family=socket.AF_UNIX)) for each in addresses]
            plan = [(each.fileno(), asdict(template)) for each, template in zip(listeners, templates, strict=True)]
            server = psutil.Popen(
                [sys.executable, "-P", "-m", __name__, folder, json.dumps(plan)],
                env={**environment, **templates[0].variables},
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[each.fileno() for each in listeners],
                # A signal to this process's group must not reach it.
                start_new_session=True,
            )
        try:
            yield addresses
        finally:
            _kill_descendants(server)
            server.kill()
            server.communicate()


def _kill_descendants(process: psutil.Process) -> None:
    with suppress(psutil.Error):
        for each in process.children(recursive=True):
            with suppress(psutil.Error):
                each.kill()


def _serve(plan: list[tuple[int, dict[str, Any]]]) -> dict[str, Any] | None:
    """Returns a request in each forked process, and None in a server once the batch's process has gone."""
    (descriptor, fields), *later = plan
    template, listener = Template(**fields), socket.socket(fileno=descriptor)
    _load(template)
    if later and os.fork() == 0:
        listener.close()
        return _serve(later)
    for each, _ in later:
        os.close(each)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    served: dict[str | None, int] = {}
    with listener:
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            with listener.accept()[0] as client, client.makefile("rb") as stream, suppress(OSError, ValueError):
                request: dict[str, Any] = json.load(stream)
                mark = template.once_for and request["environment"].get(template.once_for)
                is_taken = mark and mark in served and psutil.pid_exists(served[mark])
                if template.variables.items() <= request["environment"].items() and not is_taken:
                    served[mark] = os.fork()
                    if served[mark] == 0:
                        return {**request, "client": client.dup()}
    _kill_descendants(psutil.Process())
    return None


def _load(template: Template) -> None:
    os.environ.update(template.variables)
    if "numpy" in sys.modules:
        # An earlier template has imported these, with its own number of threads.
        import pyarrow
        from threadpoolctl import threadpool_limits

        threadpool_limits(threads := int(os.environ["OMP_NUM_THREADS"]))
        pyarrow.set_cpu_count(threads)
    with lasting_imports():
        for module in template.modules:
            # The process that needs it will say what is wrong.
            with suppress(Exception):
                importlib.import_module(module)


def _become(command: list[str], environment: Mapping[str, str], client: socket.socket) -> None:
    """If this process ends before it has answered, the client starts one in the usual way."""

    def answer() -> None:
        with client:
            client.sendall(b"1")

    # Ray ends a process together with its group.
    os.setpgid(0, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), sys.stdin.fileno())
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = [each for each in environment.get("PYTHONPATH", "").split(os.pathsep) if each not in ("", *sys.path)]
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if "ray" in sys.modules:
        from sweepfleet.orchestrator.capacity.ray_internals import after_fork

        after_fork(answer)
    else:
        answer()
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    if forked := _serve(json.loads(sys.argv[2])):
        _become(**forked)
    else:
        shutil.rmtree(sys.argv[1], ignore_errors=True)

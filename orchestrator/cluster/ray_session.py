"""This process's connection to Ray: the user's own, a joined cluster, or one started on this machine."""

import logging
import os
import secrets
import shutil
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import ray

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.overrides import environment_set
from sweepfleet.orchestrator.capacity import this_machine
from sweepfleet.orchestrator.capacity.ray_internals import on_loopback, without_crash_handler, without_notices
from sweepfleet.orchestrator.fleet.settings import ClusterSettings

# Rows reach trials through files, so the object store carries only small messages.
_OBJECT_STORE_BYTES = 256 * 2**20


class _Shared:
    """Batches in threads of one process share the connection, which the last of them closes."""

    lock = threading.Lock()
    users = 0
    settings: ClusterSettings | None = None
    closing = ExitStack()


def is_embedded(settings: ClusterSettings) -> bool:
    """Say whether a batch with these settings runs on a Ray that sweepfleet starts on this machine."""
    return settings.address is None and (_Shared.users > 0 or not ray.is_initialized())


@contextmanager
def connected(settings: ClusterSettings) -> Iterator[None]:
    with _Shared.lock:
        ours = _Shared.users > 0 or not ray.is_initialized()
        if _Shared.users and _Shared.settings and _Shared.settings.address != settings.address:
            raise SweepfleetError("Another batch in this process uses another cluster. Run each in its own process.")
        if ours and not _Shared.users:
            _Shared.closing.enter_context(_connection(settings))
            _Shared.settings = settings
        _Shared.users += ours
    try:
        yield
    finally:
        with _Shared.lock:
            _Shared.users -= ours
            if ours and not _Shared.users:
                _Shared.closing.close()


@contextmanager
def _connection(settings: ClusterSettings) -> Iterator[None]:
    # Ray's processes die with the thread that started them. Off the main thread, Ray also leaves signals alone.
    with ThreadPoolExecutor(1, "sweepfleet-ray") as thread, without_notices(), ExitStack() as cleanup:
        cleanup.enter_context(without_crash_handler())
        joining: Future[None] = thread.submit(_join if settings.address else _start, settings, cleanup)
        try:
            joining.result()
            yield
        finally:
            thread.submit(ray.shutdown).result()


def _join(settings: ClusterSettings, _: ExitStack) -> None:
    try:
        ray.init(settings.address, log_to_driver=False, logging_level=logging.CRITICAL)
    except Exception as error:
        detail = str(error).strip() or type(error).__name__
        if "token" in detail.lower() or "authenticat" in type(error).__name__.lower():
            detail = "it refused the token. Set RAY_AUTH_TOKEN, or RAY_AUTH_TOKEN_PATH, to the cluster's."
        raise SweepfleetError(
            f'The Ray cluster at cluster.address = "{settings.address}" cannot be joined: {detail}'
        ) from None


def _start(_: ClusterSettings, cleanup: ExitStack) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if not (os.environ.get("RAY_AUTH_TOKEN_PATH") or Path("~/.ray/auth_token").expanduser().exists()):
        # Ray would write one into the home folder, and announce that. It remembers the token, so this one stays set.
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    # Ray puts sockets in here, and their paths may have about a hundred characters.
    folder = tempfile.mkdtemp(prefix="sf-", dir="/tmp")
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    cleanup.callback(_end_stragglers, folder)
    machine = this_machine()
    # Each lane's processes have an environment of their own, so any that Ray started in advance would go unused.
    with on_loopback(), environment_set(RAY_enable_worker_prestart="0"):
        ray.init(
            "local",
            num_cpus=int(machine.cpu),
            num_gpus=int(machine.gpu),
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.CRITICAL,
            _memory=machine.memory,
            _temp_dir=folder,
        )


def _end_stragglers(folder: str) -> None:
    """Ray's agents outlive `ray.shutdown()` by some seconds. Their command lines name this Ray's own folder."""
    stragglers = []
    for process in psutil.process_iter(["cmdline"]):
        if any(f"{folder}/" in argument for argument in process.info["cmdline"] or ()):
            with suppress(psutil.Error):
                process.kill()
                stragglers.append(process)
    psutil.wait_procs(stragglers, timeout=1)

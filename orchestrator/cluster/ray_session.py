"""This process's connection to Ray: the user's own, a joined cluster, or one started on this machine."""

import logging
import os
import re
import resource
import secrets
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import ray

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.overrides import environment_set, steady_environment
from sweepfleet.base.units import format_size
from sweepfleet.orchestrator.capacity import this_machine
from sweepfleet.orchestrator.capacity.ray_internals import (
    LOOPBACK,
    is_ray_client,
    on_loopback,
    without_crash_handler,
    without_notices,
    without_uv,
)
from sweepfleet.orchestrator.cluster import fork_client, janitor
from sweepfleet.orchestrator.fleet.settings import ClusterSettings

# Rows reach trials through files, so the object store carries only small messages.
_OBJECT_STORE_BYTES = 256 * 2**20
_EMBEDDED_SWITCHES = {
    # Each lane's processes have an environment of their own, so any that Ray started in advance would go unused.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # There is no dashboard to show these.
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
}


class _Shared:
    """Batches in threads of one process share the connection, which the last of them closes."""

    lock = threading.Lock()
    users = 0
    settings: ClusterSettings | None = None
    closing = ExitStack()


def is_embedded(settings: ClusterSettings) -> bool:
    """Say whether a batch with these settings runs on a Ray that sweepfleet starts on this machine."""
    return settings.address is None and (_Shared.users > 0 or not ray.is_initialized())


def embedded_environment() -> dict[str, str]:
    """Give the variables with which a Ray on this machine starts its processes."""
    with steady_environment:
        return {**os.environ, **LOOPBACK, **_EMBEDDED_SWITCHES}


def refuse_ray_client(address: str | None, named_in: str = "cluster.address") -> None:
    """Over Ray Client, a batch could neither read the nodes' use nor outlast a dropped connection."""
    if address and address.lower().startswith("ray://"):
        host = re.sub(r".*@|:\d*$", "", urlsplit(address).netloc)
        raise SweepfleetError(
            f"{named_in} is a ray:// address, and sweepfleet does not run over Ray Client. "
            f'Use the Jobs API: cluster.address = "http://{host}:8265".'
        )


@contextmanager
def connected(settings: ClusterSettings) -> Iterator[None]:
    refuse_ray_client(settings.address)
    if settings.address == "auto":
        refuse_ray_client(os.environ.get("RAY_ADDRESS"), "RAY_ADDRESS")
    if is_ray_client():
        refuse_ray_client("ray://HEAD", "What this program gave to ray.init")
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
    # Older releases announce a change of default on every start.
    warnings.filterwarnings("ignore", "Tip: In future versions of Ray", FutureWarning)
    # Ray's processes die with the thread that started them. Off the main thread, Ray also leaves signals alone.
    with ThreadPoolExecutor(1, "sweepfleet-ray") as thread, without_notices(), ExitStack() as cleanup:
        cleanup.enter_context(without_crash_handler())
        cleanup.enter_context(without_uv())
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
            detail = (
                "it refused the token. Set RAY_AUTH_TOKEN, or RAY_AUTH_TOKEN_PATH, to the cluster's, "
                "and RAY_AUTH_MODE=token."
            )
        raise SweepfleetError(
            f'The Ray cluster at cluster.address = "{settings.address}" cannot be joined: {detail}'
        ) from None


def _require_room_in_a_file() -> None:
    """Ray's object store is one file. If that may not be made, Ray says only that it timed out."""
    limit, needed = resource.getrlimit(resource.RLIMIT_FSIZE)[0], _OBJECT_STORE_BYTES + 2**20
    if 0 <= limit < needed:
        raise SweepfleetError(
            f"Ray cannot start on this machine: it needs a file of {format_size(needed)}, and `ulimit -f` limits "
            f"files to {format_size(limit)}. Raise that limit, as with `ulimit -f unlimited`."
        )


def _start(_: ClusterSettings, cleanup: ExitStack) -> None:
    _require_room_in_a_file()
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if not (os.environ.get("RAY_AUTH_TOKEN_PATH") or Path("~/.ray/auth_token").expanduser().exists()):
        # Ray would write one into the home folder, and announce that. It remembers the token, so this one stays set.
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    folder = cleanup.enter_context(janitor.tended_folder())
    machine = this_machine()
    with on_loopback(fork_client.__file__, {janitor.MARK: folder}), environment_set(**_EMBEDDED_SWITCHES):
        try:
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
        except Exception as error:
            said = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".") or type(error).__name__
            raise SweepfleetError(
                f"Ray did not start on this machine: {said}. That happens when the machine is very busy, "
                "or short of memory or of room in /tmp. Run the same command again."
            ) from None

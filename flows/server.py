"""The Prefect API that a flow run reports to: the one that is configured, or a temporary one on loopback."""

import fcntl
import logging
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from urllib.parse import urlsplit

import httpx
from prefect import get_client
from prefect.settings import (
    PREFECT_API_URL,
    PREFECT_CLIENT_MAX_RETRIES,
    get_current_settings,
    temporary_settings,
)

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.overrides import attributes_set, steady_environment
from sweepfleet.cache.node_cache import locked
from sweepfleet.flows.prefect_internals import INTERNAL_LOGGER, send_queued

_START_SECONDS = 180
_RESTART_SECONDS = 60
_ANSWER_SECONDS = 5
_SERVER_SETTINGS = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    # Nobody is there to be told of automations, and matching events against them costs CPU.
    "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": "false",
    "PREFECT_SERVER_UI_ENABLED": "false",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
}


@contextmanager
def prefect_api() -> Iterator[None]:
    if get_current_settings().api.url:
        require_server()
        yield
        return
    with _temporary_server() as url, _settings({PREFECT_API_URL: url}):
        try:
            yield
        finally:
            # Left alone, these would try the stopped server again when this process exits.
            send_queued(5)


def require_server() -> None:
    """Refuse to go on unless the configured Prefect API answers."""
    url = urlsplit(get_current_settings().api.url or "")
    if not url.netloc:
        raise SweepfleetError(
            "No Prefect server is configured. Start one (`prefect server start`), and set PREFECT_API_URL."
        )
    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            shown = url._replace(netloc=url.netloc.rpartition("@")[2]).geturl()
            raise SweepfleetError(
                f"The Prefect server at {shown} cannot be reached ({type(error).__name__}). "
                "Start it, correct PREFECT_API_URL, or unset that to run without a server."
            )


def impatient() -> AbstractContextManager[object]:
    """Prefect's client tries each request for a minute, which adds up to many at the end of a flow run."""
    return _settings({PREFECT_CLIENT_MAX_RETRIES: 2})


class Attendance:
    """Whether the server is there to hear how a batch ends. One that is restarting has `patience` seconds."""

    def __init__(self, patience: float = _RESTART_SECONDS) -> None:
        self._patience = patience
        self.given_up = False

    def answers(self, *, wait: bool = True) -> bool:
        deadline = time.monotonic() + (self._patience if wait else 0)
        with (
            _settings({PREFECT_CLIENT_MAX_RETRIES: 0}),
            get_client({"timeout": _ANSWER_SECONDS}, sync_client=True) as client,
        ):
            while not self.given_up and _is_absence(client.api_healthcheck()):
                self.given_up = time.monotonic() >= deadline
                time.sleep(0 if self.given_up else 1)
        return not self.given_up


def _is_absence(error: Exception | None) -> bool:
    """A server that asks for a slower pace is there. A proxy answers 502 or 503 for one that is not."""
    return error.response.is_server_error if isinstance(error, httpx.HTTPStatusError) else error is not None


@contextmanager
def without_console_logs() -> Iterator[None]:
    """Keep Prefect's lines off the terminal. They still go to its API."""

    def is_not_prefects(record: logging.LogRecord) -> bool:
        return not record.name.startswith(("prefect", "EventsWorker", "websockets"))

    loggers = [logging.getLogger(name) for name in ("", "prefect", "prefect.flow_runs", "prefect.task_runs")]
    loggers.append(logging.getLogger(INTERNAL_LOGGER))
    consoles = {each for logger in loggers for each in logger.handlers if isinstance(each, logging.StreamHandler)}
    for console in consoles:
        console.addFilter(is_not_prefects)
    try:
        # Otherwise Prefect prints a line whenever its server is not there to take the logs.
        with attributes_set(logging, raiseExceptions=False):
            yield
    finally:
        for console in consoles:
            console.removeFilter(is_not_prefects)


@contextmanager
def _settings(updates: dict[Any, Any]) -> Iterator[None]:
    with ExitStack() as stack:
        with steady_environment:
            stack.enter_context(temporary_settings(updates))
        yield


@contextmanager
def _temporary_server() -> Iterator[str]:
    settings = get_current_settings()
    with steady_environment:
        environment = {**os.environ, **settings.to_environment_variables(exclude_unset=True), **_SERVER_SETTINGS}
    with tempfile.TemporaryFile() as log, ExitStack() as stack:
        # Two servers that set up the one database at the same time both fail.
        with locked(settings.home, fcntl.LOCK_EX):
            with socket.create_server(("127.0.0.1", 0)) as listener:
                url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
                server = subprocess.Popen(
                    # -P keeps the current folder, where the user may have a flows/ or a cache/, off the path.
                    [sys.executable, "-P", "-m", f"{__package__}.temporary_server", str(listener.fileno())],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    env=environment,
                    pass_fds=[listener.fileno()],
                    # Ctrl-C must not end it before the flow run has been told.
                    start_new_session=True,
                )
            stack.enter_context(server)
            try:
                httpx.get(f"{url}/health", timeout=_START_SECONDS, trust_env=False).raise_for_status()
            except BaseException as error:
                server.kill()
                if not isinstance(error, httpx.HTTPError):
                    raise
                log.seek(0)
                raise SweepfleetError(
                    f"Prefect's temporary server did not start. If its database in {settings.home} is from another "
                    f"version, set PREFECT_HOME to a new folder.\n{log.read().decode(errors='replace')[-1500:]}"
                ) from None
        yield url

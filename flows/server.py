"""The Prefect server that a flow run reports to, and what to do while it is away."""

import logging
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from urllib.parse import urlsplit

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, get_current_settings, temporary_settings

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.overrides import attributes_set, steady_environment
from sweepfleet.flows.prefect_internals import INTERNAL_LOGGER

_RESTART_SECONDS = 60
_ANSWER_SECONDS = 5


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


@contextmanager
def server_client() -> Iterator[SyncPrefectClient]:
    require_server()
    try:
        with get_client(sync_client=True) as client:
            yield client
    except httpx.HTTPStatusError as error:
        status = error.response.status_code
        fix = "Set PREFECT_API_KEY or PREFECT_API_AUTH_STRING." if status in (401, 403) else "Check PREFECT_API_URL."
        raise SweepfleetError(f"The Prefect server answered {status}: {error.response.text:.300} {fix}") from None
    except httpx.HTTPError as error:
        raise SweepfleetError(f"The Prefect server went away ({type(error).__name__}). Try again.") from None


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

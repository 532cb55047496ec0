"""Follows a batch that was started from Python or from the command line, in a flow run if a server could show one."""

import os
import signal
import sys
import threading
from pathlib import Path

from sweepfleet.base.overrides import steady_environment
from sweepfleet.orchestrator.batch.running import RunningBatch
from sweepfleet.orchestrator.results.summary import Result, raise_if_failed, summarise

_SIGNAL_POLL_SECONDS = 0.2


def follow_to_end(batch: RunningBatch) -> Result:
    """Raises if a subset failed, once the others have finished."""
    with steady_environment:
        has_server = _has_server()
    if has_server:
        with steady_environment:
            from sweepfleet.flows.flow import follow

        return follow(batch)
    _wait(batch)
    batch.raise_if_broken()
    return raise_if_failed(summarise(batch.state(), batch.records.store))


def _has_server() -> bool:
    """Importing Prefect takes over a second, so it is asked only if a source of its settings may name a server."""
    home = Path(os.environ.get("PREFECT_HOME", "~/.prefect")).expanduser()
    files = (home / "profiles.toml", Path("prefect.toml"), Path("pyproject.toml"), Path(".env"))
    texts = (
        file.name.encode() + file.read_bytes().lower() for file in files if os.access(file, os.R_OK) and file.is_file()
    )
    is_named = any(name.upper().startswith(("PREFECT_API", "PREFECT_PROFILE", "PREFECT__")) for name in os.environ)
    if not ("prefect" in sys.modules or is_named or any(b"prefect" in text for text in texts)):
        return False
    from prefect.runtime import flow_run
    from prefect.settings import get_current_settings

    return flow_run.id is not None or bool(get_current_settings().api.url)


def _wait(batch: RunningBatch) -> None:
    """As in a flow run, a SIGTERM that would end this process first stops the batch, with its queries and its job."""
    is_main = threading.current_thread() is threading.main_thread()
    is_fatal = is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    received: list[int] = []
    if is_fatal:
        signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        while not (received or batch.wait(_SIGNAL_POLL_SECONDS)):
            pass
    finally:
        if is_fatal:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if received:
        batch.stop()
        signal.raise_signal(signal.SIGTERM)

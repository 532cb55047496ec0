"""Notices that the flow run has been cancelled in Prefect.

A Prefect worker signals the runs that it started. No one would tell `sweepfleet run`, or a run whose worker is gone.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from uuid import UUID

from prefect import get_client
from prefect.runtime import flow_run

_POLL_SECONDS = 2


@contextmanager
def cancellation() -> Iterator[threading.Event]:
    """Give an event that is set once this flow run, or its parent, is cancelled."""
    cancelled, over = threading.Event(), threading.Event()

    def watch() -> None:
        while not over.wait(_POLL_SECONDS):
            # A server that is away has cancelled nothing.
            with suppress(Exception), get_client(sync_client=True) as client:
                runs = [UUID(each) for each in (flow_run.id, flow_run.parent_flow_run_id) if each]
                states = [client.read_flow_run(each).state for each in runs]
                if any(state and (state.is_cancelling() or state.is_cancelled()) for state in states):
                    cancelled.set()
                    return

    threading.Thread(target=copy_context().run, args=(watch,), name="sweepfleet-cancellation", daemon=True).start()
    try:
        yield cancelled
    finally:
        over.set()

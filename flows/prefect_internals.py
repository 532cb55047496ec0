"""All that sweepfleet asks of Prefect beyond its public API: the queues in which events and logs wait to be sent."""

import logging
from contextlib import suppress
from typing import Any

from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker

INTERNAL_LOGGER = "prefect._internal"


def drop_queued() -> None:
    """Prefect would try each event for several seconds, and keep this process from exiting until it had tried all."""
    logging.getLogger(f"{INTERNAL_LOGGER}.concurrency").addFilter(_is_no_count_of_the_dropped)
    kinds: tuple[Any, ...] = (EventsWorker, APILogWorker)
    for service in {service for kind in kinds for service in list(kind._instances.values())}:
        loop, task, done = service._loop, service._task, service._done_event
        if loop and task and done:
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(task.cancel)
                # Closing a connection to a silent server takes its own time, which nobody need wait for.
                loop.call_soon_threadsafe(done.set)


def _is_no_count_of_the_dropped(record: logging.LogRecord) -> bool:
    return "pending items" not in str(record.msg)

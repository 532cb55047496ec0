"""A flow run's artifacts: its progress, and its table of winners."""

import re
import shlex
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any, cast
from uuid import UUID

from prefect import get_run_logger
from prefect.artifacts import create_progress_artifact, create_table_artifact, update_progress_artifact

from sweepfleet.orchestrator.records.batches import FINAL_STATES, BatchState
from sweepfleet.orchestrator.records.fleet_records import FleetRecords

_PROGRESS_SECONDS = 5
_MAX_ROWS = 2_000


class Artifacts:
    def __init__(self, records: FleetRecords) -> None:
        self._records = records
        self._key = re.sub(r"[^a-z0-9]+", "-", records.fleet.lower())
        self._progress: UUID | None = None
        self._shown: tuple[float, str] | None = None
        self._due = 0.0
        self._writing: threading.Thread | None = None

    def update(self, state: BatchState) -> None:
        """Return at once, since a silent server holds a request for minutes."""
        if time.monotonic() >= self._due and not (self._writing and self._writing.is_alive()):
            self._writing = threading.Thread(
                target=copy_context().run, args=(self._show_progress, state), name="sweepfleet-progress", daemon=True
            )
            self._writing.start()
            self._due = time.monotonic() + _PROGRESS_SECONDS

    def finish(self, state: BatchState) -> None:
        if self._writing:
            self._writing.join()
        self._show_progress(state)
        failed_first = sorted(state.subsets, key=lambda subset: subset.state != "failed")
        rows: list[dict[str, Any]] = [
            {
                "subset": subset.label,
                "status": subset.state,
                "score": subset.score,
                "trials": subset.trials,
                # The table does not wrap, so a column of errors beside the configurations would be out of sight.
                "winner or error": _spec(subset.config) if subset.config else subset.error and subset.error.summary,
            }
            for subset in failed_first[:_MAX_ROWS]
        ]
        whole = "" if len(rows) == len(state.subsets) else f" These are the first {_MAX_ROWS:,}."
        report = f"sweepfleet report {state.fleet} --store {shlex.quote(self._records.store.url)}"
        get_run_logger().info("For the trials, the timeline and the failures, run: %s", report)
        description = (
            f"Winners by {state.metric}.{whole} For the trials, the timeline and the failures, run `{report}`."
        )
        with _tolerated():
            create_table_artifact(rows, key=f"{self._key}-winners", description=description)

    def _show_progress(self, state: BatchState) -> None:
        counts = state.counts()
        ended = sum(count for name, count in counts.items() if name in FINAL_STATES and name != "not_run")
        words = ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.items())
        shown = (100 * ended / len(state.subsets), f"{words} ({state.waiting_for})" if state.waiting_for else words)
        if shown != self._shown:
            with _tolerated():
                if self._progress is None:
                    self._progress = cast(UUID, create_progress_artifact(shown[0], f"{self._key}-progress", shown[1]))
                else:
                    update_progress_artifact(self._progress, *shown)
                self._shown = shown


def _spec(config: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value:{'.4g' if isinstance(value, float) else ''}}" for name, value in config.items())


@contextmanager
def _tolerated() -> Iterator[None]:
    """Artifacts only show what the store holds, so a Prefect server that is away must not end the batch."""
    try:
        yield
    except Exception as error:
        get_run_logger().warning("An artifact could not be written: %r", error)

"""Holds a running batch's state, for all its threads, and keeps a copy of it in the store."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from sweepfleet.base.processes import Process
from sweepfleet.cache.store import StoreError
from sweepfleet.orchestrator.fleet.definition import Fleet
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.records.batches import FINAL_STATES, BatchState, LaneState, Span, SubsetState
from sweepfleet.orchestrator.records.fleet_records import FleetRecords

_HEARTBEAT_SECONDS = 20
# A long list is saved less often, so that the bytes written per second stay the same.
_SUBSETS_SAVED_PER_SECOND = 500


class Board:
    def __init__(self, batch: str, fleet: Fleet) -> None:
        now = time.time()
        self._state = BatchState(
            id=batch,
            fleet=fleet.name,
            metric=fleet.metric,
            mode=fleet.mode,
            trials=fleet.trials,
            process=Process.current(),
            started=now,
            updated=now,
        )
        self._subsets: list[SubsetState] = []
        self._lanes: dict[str, LaneState] = {}
        self._lock = threading.RLock()
        self._changes = 0
        self.unfinished = 0

    def state(self) -> BatchState:
        with self._lock:
            current = {"subsets": tuple(self._subsets), "lanes": tuple(self._lanes.values()), "updated": time.time()}
            return self._state.model_copy(update=current)

    def list_subsets(self, subsets: Sequence[Subset]) -> None:
        with self._changing():
            self._subsets = [SubsetState(subset=subset.json) for subset in subsets]
            self.unfinished = len(subsets)

    def subset(self, position: int) -> SubsetState:
        return self._subsets[position]

    def update(self, **fields: Any) -> None:
        if any(getattr(self._state, name) != value for name, value in fields.items()):
            with self._changing():
                self._state = self._state.model_copy(update=fields)

    def warn(self, warnings: Sequence[str]) -> None:
        with self._lock:
            self.update(warnings=tuple(dict.fromkeys((*self._state.warnings, *warnings))))

    def update_subset(self, position: int, **fields: Any) -> None:
        """A subset that has reached a final state stays as it is."""
        with self._changing():
            if self._subsets[position].state not in FINAL_STATES:
                self._subsets[position] = self._subsets[position].model_copy(update=fields)
                self.unfinished -= self._subsets[position].state in FINAL_STATES

    def open_lane(self, lane: str, hosts: int) -> None:
        with self._changing():
            self._lanes[lane] = LaneState(id=lane, hosts=hosts, opened=time.time())

    def update_lane(self, lane: str, **fields: Any) -> None:
        with self._changing():
            self._lanes[lane] = self._lanes[lane].model_copy(update=fields)

    @contextmanager
    def span(self, lane: str, position: int) -> Iterator[dict[str, float]]:
        """Show a sweep on a lane. What the block puts in the dict is added to the span."""
        span = Span(subset=position, started=time.time())
        earlier, measured = self._lanes[lane].spans, dict[str, float]()
        self.update_lane(lane, spans=(*earlier, span))
        try:
            yield measured
        finally:
            self.update_lane(lane, spans=(*earlier, span.model_copy(update={**measured, "ended": time.time()})))

    def end(self) -> None:
        for position in range(len(self._subsets)):
            self.update_subset(position, state="not_run", reason=None)
        self.update(ended=time.time(), waiting_for=None)

    @contextmanager
    def saved_in(self, records: FleetRecords) -> Iterator[None]:
        """Keep the store's copy up to date during the block. The caller saves the last one."""
        records.save_batch(self.state())
        stop = threading.Event()
        thread = threading.Thread(target=self._keep_saving, args=(records, stop), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def _keep_saving(self, records: FleetRecords, stop: threading.Event) -> None:
        saved, saved_at = self._changes, time.monotonic()
        while not stop.wait(max(1, len(self._subsets) / _SUBSETS_SAVED_PER_SECOND)):
            if self._changes != saved or time.monotonic() - saved_at > _HEARTBEAT_SECONDS:
                saved, saved_at = self._changes, time.monotonic()
                with suppress(StoreError):
                    records.save_batch(self.state())

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            self._changes += 1
            yield

"""A block as its runner sees it: the visits that are left, and the results that the batch has not been given yet."""

import threading
import time
from collections import deque
from collections.abc import Sequence

from sweepfleet.orchestrator.lanes.messages import BLOCK_SECONDS, OVERDUE_SECONDS, BlockResult, Visit, VisitResult
from sweepfleet.orchestrator.lanes.packed import BlockFiles

_MAX_FORECAST_BYTES = 64 * 2**20


class Block:
    """One thread makes the visits. Another may `cut` the block, so that a slow visit holds up no other subset."""

    def __init__(self, visits: Sequence[Visit], files: BlockFiles) -> None:
        self.files, self._left, self._lock = files, deque(visits), threading.Lock()
        self._began, self._bytes = time.monotonic(), 0
        self._results: dict[int, VisitResult] = {}
        self._current: int | None = None

    def next(self) -> Visit | None:
        with self._lock:
            is_over = time.monotonic() - self._began > BLOCK_SECONDS or self._bytes > _MAX_FORECAST_BYTES
            if not self._left or (is_over and self._results):
                return None
            visit = self._left.popleft()
            self._current = visit.position
            return visit

    def add(self, position: int, result: VisitResult) -> None:
        with self._lock:
            self._results[position], self._current = result, None
            self._bytes += result.forecast.size if result.forecast else 0

    def cut(self) -> BlockResult | None:
        """If the block is overdue, give up all of it but the visit that is going on."""
        with self._lock:
            is_overdue = time.monotonic() - self._began > OVERDUE_SECONDS
            if not is_overdue or self._current is None or not (self._left or self._results):
                return None
            self._left.clear()
            return BlockResult(self._take(), going_on=self._current)

    def end(self) -> dict[int, VisitResult]:
        with self._lock:
            self._current = None
            return self._take()

    def _take(self) -> dict[int, VisitResult]:
        self.files.flush()
        results, self._results = self._results, {}
        return results

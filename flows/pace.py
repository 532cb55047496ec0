"""Spreads out what would otherwise reach a server all at once."""

import threading
import time
from collections.abc import Callable


class Pace:
    """A token bucket: it lets `at_once` through together, and then `per_second`."""

    def __init__(self, at_once: int, per_second: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._at_once, self._per_second, self._clock = at_once, per_second, clock
        self._tokens, self._filled = float(at_once), clock()
        self._lock = threading.Lock()

    def delay(self) -> float:
        """Take a turn, and give the seconds until it comes."""
        with self._lock:
            now = self._clock()
            self._tokens = min(self._at_once, self._tokens + (now - self._filled) * self._per_second) - 1
            self._filled = now
            return max(0, -self._tokens / self._per_second)

"""Spreads out what would otherwise reach a server all at once."""

import time
from collections.abc import Callable


class Pace:
    """A token bucket for one thread: it lets `at_once` through together, and then `per_second`."""

    def __init__(self, at_once: int, per_second: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._at_once, self._per_second, self._clock = at_once, per_second, clock
        self._tokens, self._filled = float(at_once), clock()

    def take(self, *, leaving: int = 0) -> bool:
        """Take a turn if one is free now, besides so many that are kept for something more urgent."""
        now = self._clock()
        self._tokens, self._filled = min(self._at_once, self._tokens + (now - self._filled) * self._per_second), now
        is_free = self._tokens >= leaving + 1
        self._tokens -= is_free
        return is_free

"""Notices that a lane's node is about to go, as after a spot notice."""

import math
import time

from sweepfleet.orchestrator.capacity import draining_nodes

_CHECK_SECONDS = 2


class DrainWatch:
    """It lasts as long as the lane, so that many short tasks ask the cluster no more often than a long one."""

    def __init__(self, node: str) -> None:
        self._node, self._draining, self._checked = node, False, -math.inf

    def is_draining(self) -> bool:
        if not self._draining and time.monotonic() - self._checked > _CHECK_SECONDS:
            self._checked, self._draining = time.monotonic(), self._node in draining_nodes()
        return self._draining

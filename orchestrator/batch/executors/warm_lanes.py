"""What a backtest's nights hand on to each other, so that Ray and the lanes start only once."""

import threading
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace

from sweepfleet.orchestrator.capacity import DispatcherLine, Grant, LanePermit, LaneRequest
from sweepfleet.orchestrator.lanes.lane import Lane
from sweepfleet.orchestrator.lanes.messages import LaneConfig


class WarmLanes(ExitStack):
    """For batches of one fleet's code, one after another. The dispatcher takes them for one long batch.

    `connection` keeps Ray up, and may outlast this.
    """

    def __init__(self, connection: ExitStack) -> None:
        super().__init__()
        self.connection, self._name, self._lock = connection, uuid.uuid4().hex, threading.Lock()
        self._config: LaneConfig | None = None
        self._dispatcher: DispatcherLine | None = None
        self._idle: dict[str, tuple[LanePermit, Lane, str]] = {}

    def configure(self, config: LaneConfig, importing_early: AbstractContextManager[LaneConfig]) -> LaneConfig:
        """Only the first batch imports anything."""
        self._config = self._config or self.enter_context(importing_early)
        return replace(config, runtime_env=self._config.runtime_env)

    def restate(self, request: LaneRequest, connect: Callable[[], DispatcherLine]) -> Grant:
        """Grant the idle lanes first. They go if the batch wants others, or if the dispatcher needs their room."""
        if self._dispatcher is None:
            self._dispatcher = connect()
            self.callback(self._dispatcher.leave)
            self.callback(lambda: self._close(*self._idle))
        wanted, again = dict(request.wanted), []
        with self._lock:
            idle = list(self._idle.values())
        for permit, _, batch in idle:
            shape = next((shape for shape, count in wanted.items() if count and permit.shape.holds(shape)), None)
            # A batch cannot open one lane twice.
            if shape and batch != request.batch:
                wanted[shape] -= 1
                again.append(permit)
        spare = [permit for permit, _, _ in idle if permit not in again]
        if any(wanted.values()):
            self._close(*(permit.id for permit in spare))
            spare = []
        held = (
            *request.held,
            *map(LanePermit.as_held, again),
            *(replace(each.as_held(), busy=False) for each in spare),
        )
        held = tuple({lane.id: lane for lane in held}.values())
        still_wanted = tuple((shape, count) for shape, count in wanted.items() if count)
        grant = self._dispatcher.restate(replace(request, batch=self._name, held=held, wanted=still_wanted))
        self._close(*grant.give_back)
        return replace(grant, open=(*(each for each in again if each.id not in grant.give_back), *grant.open))

    def keep(self, permit: LanePermit, lane: Lane, batch: str) -> None:
        with self._lock:
            self._idle[permit.id] = permit, lane, batch

    def take(self, permit: LanePermit) -> Lane | None:
        with self._lock:
            return self._idle.pop(permit.id)[1] if permit.id in self._idle else None

    def _close(self, *names: str) -> None:
        with self._lock:
            lanes = [self._idle.pop(name)[1] for name in names if name in self._idle]
        for lane in lanes:
            lane.close()

"""A batch's lanes: it asks the dispatcher for them, binds waiting sweeps to them, and gives them back."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from sweepfleet.base.errors import CancelledError, SweepfleetError
from sweepfleet.base.units import format_duration
from sweepfleet.orchestrator.batch.board import Board
from sweepfleet.orchestrator.batch.work import Waiting, Work
from sweepfleet.orchestrator.capacity import DispatcherClient, Grant, HeldLane, LanePermit, LaneRequest, NodeType
from sweepfleet.orchestrator.cluster.connection import NoNodeError
from sweepfleet.orchestrator.fleet.settings import Limits
from sweepfleet.orchestrator.lanes.lane import Lane, LaneLostError

# A warm lane is kept this long while the batch's next subset is being pulled, unless another batch wants its room.
_LINGER_SECONDS = 10
# A lane meant for a node that exists is placed at once, unless an outside job got there first.
_OVERDUE_SECONDS = 2
_PLACEMENT_SECONDS = 15
_MAX_FAILED_STARTS = 5


@dataclass(frozen=True)
class Crew:
    """What the pool has done on a lane's thread. `sweep` returns the checksums on the node, or None to end the lane."""

    start: Callable[[Lane], None]
    sweep: Callable[[Lane, Work], frozenset[str] | None]
    prefetch: Callable[[Lane, Work], None]
    on_error: Callable[[BaseException], None]
    wake: Callable[[], None]


@dataclass(eq=False)
class _Held:
    lane: Lane
    permit: LanePermit
    state: Literal["placing", "starting", "idle", "busy", "over"] = "placing"
    since: float = field(default_factory=time.monotonic)
    node: str | None = None
    cached: frozenset[str] = frozenset()
    promised: str | None = None

    def become(self, state: Literal["starting", "idle", "busy", "over"]) -> None:
        self.since, self.state = time.monotonic(), state


class LanePool:
    """`step` and `close` are called from one thread. Each lane that is starting or busy has a thread of its own."""

    def __init__(
        self, batch: str, priority: int, limits: Limits, types: tuple[NodeType, ...], board: Board, crew: Crew
    ) -> None:
        self._claim = partial(LaneRequest, batch, priority, limits.sweeps, limits.nodes, types)
        self._limits, self._board, self._crew = limits, board, crew
        self._dispatcher = DispatcherClient()
        self._held: list[_Held] = []
        self._threads: list[threading.Thread] = []
        self._failed_starts = 0
        self._without_node_since: float | None = None

    @property
    def is_busy(self) -> bool:
        return any(held.state == "busy" for held in self._held)

    @property
    def is_placing(self) -> bool:
        return any(held.state == "placing" for held in self._held)

    def step(self, waiting: Waiting, *, more_to_come: bool) -> None:
        for held in list(self._held):
            self._advance(held)
        # A lane that ends its sweep from here on waits for the next claim, which may hand its room to a newcomer.
        idle = [held for held in self._held if held.state == "idle"]
        wanted = waiting.counts()
        for held in [held for held in self._held if held.state in ("placing", "starting")]:
            if shape := next(
                (shape for shape, count in wanted.items() if count and held.lane.shape.holds(shape)), None
            ):
                wanted[shape] -= 1
            elif held.state == "placing" or not more_to_come:
                self._give_back(held)
        lanes = tuple(HeldLane(each.lane.id, each.lane.shape, each.node, busy=each not in idle) for each in self._held)
        grant = self._dispatcher.restate(self._claim(lanes, tuple(item for item in wanted.items() if item[1])))

        for held in [held for held in self._held if held.lane.id in grant.give_back]:
            self._give_back(held)
        for held in idle:
            lingers = more_to_come and time.monotonic() - held.since < _LINGER_SECONDS
            if held in self._held and not self._bind(held, waiting) and not lingers:
                self._give_back(held)
        for permit in grant.open:
            self._held.append(_Held(Lane(permit), permit))
            self._board.open_lane(permit.id, permit.shape.parallel_trials)
        self._explain(grant, is_waiting=bool(waiting.counts()))

    def close(self) -> None:
        for held in list(self._held):
            self._give_back(held)
        for thread in self._threads:
            thread.join()
        self._dispatcher.leave()

    def _advance(self, held: _Held) -> None:
        if held.state == "placing":
            held.node = held.lane.node()
            if held.node:
                self._board.update_lane(held.lane.id, node=held.node, placed=time.time())
                self._run(held, "starting", lambda: self._start(held))
            elif time.monotonic() - held.since > (_PLACEMENT_SECONDS if held.permit.node else self._limits.node_wait):
                held.become("over")
        if held.state == "over":
            self._give_back(held)

    def _start(self, held: _Held) -> bool:
        try:
            self._crew.start(held.lane)
        except LaneLostError as error:
            self._failed_starts += 1
            if self._failed_starts >= _MAX_FAILED_STARTS and not any(each.state == "busy" for each in self._held):
                raise SweepfleetError(f"{self._failed_starts} lanes in a row died as they started: {error}") from None
            return False
        self._failed_starts = 0
        self._board.update_lane(held.lane.id, ready=time.time())
        return True

    def _bind(self, held: _Held, waiting: Waiting) -> bool:
        lane = held.lane
        neighbours = [each for each in self._held if each.node == held.node]
        promised = {each.promised for each in self._held if each is not held and each.promised}
        here = frozenset().union(*(each.cached for each in neighbours), filter(None, [held.promised])) - promised
        if (work := waiting.next_for(lane.shape, here=here, elsewhere=promised)) is None:
            return False
        waiting.remove(work)
        following = waiting.next_for(lane.shape, here=here, elsewhere=promised)
        held.promised = following.snapshot.file.checksum if following else None

        def sweep() -> bool:
            if following:
                self._crew.prefetch(lane, following)
            cached = self._crew.sweep(lane, work)
            held.cached = cached or held.cached
            return cached is not None

        self._run(held, "busy", sweep)
        return True

    def _run(self, held: _Held, state: Literal["starting", "busy"], task: Callable[[], bool]) -> None:
        def run() -> None:
            survived = False
            try:
                survived = task()
            except CancelledError:
                pass
            except BaseException as error:
                self._crew.on_error(error)
            held.become("idle" if survived else "over")
            self._crew.wake()

        held.become(state)
        self._spawn(run)

    def _give_back(self, held: _Held) -> None:
        def close() -> None:
            held.lane.close()
            self._board.update_lane(held.lane.id, closed=time.time())

        self._held.remove(held)
        self._spawn(close)

    def _spawn(self, task: Callable[[], None]) -> None:
        thread = threading.Thread(target=task, name="sweepfleet-lane", daemon=True)
        self._threads = [*(each for each in self._threads if each.is_alive()), thread]
        thread.start()

    def _explain(self, grant: Grant, *, is_waiting: bool) -> None:
        """Say why sweeps wait, and give up once the batch has had no node, and no turn to wait for, for too long."""
        reason = grant.reason
        placing = [held for held in self._held if held.state == "placing"]
        needs_node = any(not held.permit.node for held in placing)
        if needs_node:
            reason = "waiting for the autoscaler to start a node"
        elif any(time.monotonic() - held.since > _OVERDUE_SECONDS for held in placing):
            reason = reason or "the cluster has no room where a lane was granted; another Ray job may have taken it"
        elif placing or any(held.state == "starting" for held in self._held):
            reason = reason or "a lane is starting"
        self._board.update(waiting_for=(reason or "waiting for a lane") if is_waiting else None)

        if any(held.node for held in self._held) or not is_waiting or (grant.in_line and not needs_node):
            self._without_node_since = None
        elif self._without_node_since is None:
            self._without_node_since = time.monotonic()
        elif time.monotonic() - self._without_node_since > self._limits.node_wait:
            raise NoNodeError(
                f"No lane came within limits.node_wait, {format_duration(self._limits.node_wait)}: {reason}. "
                "See `ray status` and the autoscaler's log, or raise limits.node_wait. Finished trials are kept."
            )

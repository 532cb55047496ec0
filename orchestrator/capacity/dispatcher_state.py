"""The latest requests, set against what Ray reports. This state can be rebuilt, reads no clock and calls no Ray."""

import uuid
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from sweepfleet.orchestrator.capacity.admission import decide
from sweepfleet.orchestrator.capacity.ray_internals import NodeReport
from sweepfleet.orchestrator.capacity.requests import Grant, HeldLane, LaneRequest, Node, QueuedRequest
from sweepfleet.orchestrator.capacity.shapes import Amount, LaneShape

QUIET = 5.0
"""Seconds of silence after which no room is kept for the lanes that a batch wants."""
GONE = 20.0
"""Seconds of silence after which a batch is forgotten. Any group that it still holds then counts as outside use."""
LAG = 4.0
"""Seconds by which Ray's reports may trail the truth."""
SHUNNED = 30.0
"""Seconds for which a shape is not offered a node on which Ray did not place it."""


class DispatcherState:
    """Answers requests. `earlier_lanes` are those that were open before the dispatcher started."""

    def __init__(self, now: float, earlier_lanes: Iterable[str] = ()) -> None:
        self._began = now
        self._unreported = set(earlier_lanes)
        self._queue: dict[str, QueuedRequest] = {}
        self._heard: dict[str, float] = {}
        self._reports: Sequence[NodeReport] = ()
        self._first_seen: dict[str, float] = {}
        self._unplaced: dict[str, float] = {}
        self._released: list[tuple[float, HeldLane]] = []
        self._shunned: dict[tuple[str, LaneShape], float] = {}
        self._nodes: list[Node] = []
        self._ids = iter(lambda: uuid.uuid4().hex[:12], "")

    def observe(self, reports: Sequence[NodeReport], now: float) -> None:
        """Take in Ray's view of the nodes."""
        self._reports = reports
        self._first_seen = {report.id: self._first_seen.get(report.id, now) for report in reports}
        for batch in [batch for batch, heard in self._heard.items() if now - heard > GONE]:
            del self._queue[batch], self._heard[batch]
        self._released = [(when, lane) for when, lane in self._released if now - when < LAG]
        self._shunned = {pair: when for pair, when in self._shunned.items() if now - when < SHUNNED}
        self._reconcile(now)

    def restate(self, request: LaneRequest, now: float) -> Grant:
        """Replace the batch's request, and answer it."""
        batch = request.batch
        last = self._queue.get(batch) or QueuedRequest(replace(request, held=()), newcomer=True, served=False)
        last_heard = self._heard.get(batch, now)
        queued = self._queue[batch] = last.later(request, now - last_heard)
        self._heard[batch] = now
        if {lane.id: lane.node for lane in last.request.held} != {lane.id: lane.node for lane in request.held}:
            for lane in self._release(last.request.held, request.held, now):
                # Ray does not say which devices outside jobs are on, so a lane can fail to fit where the sums say so.
                if lane.node and last_heard - self._unplaced.get(lane.id, now) > LAG:
                    self._shunned[lane.node, lane.shape] = now
            self._reconcile(now)

        self._unreported.difference_update(lane.id for lane in request.held)
        if self._unreported and now - self._began < GONE:
            grant = Grant(reason="the dispatcher has restarted, and waits to hear from the other batches")
        else:
            grant = decide(batch, [self._as_of(other, now) for other in self._queue], self._nodes, self._ids)
        self._queue[batch] = queued.after(grant)
        self._release(request.held, self._queue[batch].request.held, now)
        self._unplaced.update((permit.id, now) for permit in grant.open if permit.node)
        return grant

    def leave(self, batch: str, now: float) -> None:
        if queued := self._queue.pop(batch, None):
            del self._heard[batch]
            self._release(queued.request.held, (), now)

    def has_seen(self, nodes: Iterable[str]) -> bool:
        return all(node in self._first_seen for node in nodes)

    def is_empty(self) -> bool:
        return not self._queue

    def _as_of(self, batch: str, now: float) -> QueuedRequest:
        queued, silence = self._queue[batch], now - self._heard[batch]
        if silence > QUIET:
            return replace(queued, request=replace(queued.request, wanted=()))
        # Waits are compared among batches, so each is brought up to this instant.
        return replace(queued, waited=queued.waited + silence)

    def _release(self, before: Sequence[HeldLane], after: Sequence[HeldLane], now: float) -> list[HeldLane]:
        """Note the lanes that have gone, since Ray will go on reporting their groups for a moment."""
        still_held = {lane.id for lane in after}
        gone = [lane for lane in before if lane.node and lane.id not in still_held]
        self._released.extend((now, lane) for lane in gone)
        return gone

    def _reconcile(self, now: float) -> None:
        """Work out what is in use on each node other than by our lanes."""
        held = [lane for queued in self._queue.values() for lane in queued.request.held]
        self._unplaced = {lane.id: self._unplaced[lane.id] for lane in held if lane.id in self._unplaced}
        lanes: dict[str | None, list[HeldLane]] = defaultdict(list)
        for lane in (*held, *(lane for _, lane in self._released)):
            lanes[lane.node].append(lane)

        self._nodes = []
        for report in self._reports:
            outside, placed = _outside_use(report, lanes[report.id])
            for lane in placed:
                self._unplaced.pop(lane.id, None)
            # A node that has just joined most likely belongs to a lane that has yet to notice it.
            if lanes[None] and not lanes[report.id] and now - self._first_seen[report.id] < LAG:
                outside = report.size
            refuses = frozenset(shape for node, shape in self._shunned if node == report.id)
            self._nodes.append(
                Node(report.id, report.size, report.type_name, report.head, report.draining, outside, refuses)
            )


def _outside_use(report: NodeReport, lanes: Sequence[HeldLane]) -> tuple[Amount, list[HeldLane]]:
    """Give the use that `lanes` do not account for, and those of them that Ray has placed.

    A report gives each group's size but not its owner. Sizes are enough, since groups of one size are interchangeable.
    """
    groups = list(report.groups)
    cpu, gpu, memory = report.used.cpu, report.used.gpu, report.used.memory

    def account_for(size: Amount) -> bool:
        nonlocal cpu, gpu, memory
        for group in groups:
            if abs(group.cpu - size.cpu) < 0.01 and abs(group.gpu - size.gpu) < 0.01 and group.memory == size.memory:
                groups.remove(group)
                cpu, gpu, memory = cpu - group.cpu, gpu - group.gpu, memory - group.memory
                return True
        return False

    placed = []
    for lane in lanes:
        shape = lane.shape
        if account_for(shape.held_in_ray):
            placed.append(lane)
        elif lane.node_type:
            account_for(shape.placeholder_for(lane.node_type))
        if workers := shape.workers_per_trial:
            for _ in range(shape.parallel_trials):
                account_for(Amount(workers * shape.trial.cpu, workers * shape.trial.gpu))
    return Amount(max(0, round(cpu, 4)), max(0, round(gpu, 4)), max(0, memory)), placed

"""Which lanes a batch may hold: one pure function.

Running sweeps stay where they are. All the other room is allotted one lane at a time, each to the batch that ranks
first. Only the asking batch's part of that is acted on; the others' parts keep their room free until they ask.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from sweepfleet.base.units import counted
from sweepfleet.orchestrator.capacity.cluster_view import ClusterView, LiveNode, PendingNode
from sweepfleet.orchestrator.capacity.planner import describe
from sweepfleet.orchestrator.capacity.ranking import Load, Rank, rank_of, size_of_cluster
from sweepfleet.orchestrator.capacity.requests import Grant, HeldLane, LanePermit, Node, QueuedRequest
from sweepfleet.orchestrator.capacity.shapes import LaneShape


def decide(batch: str, queue: Sequence[QueuedRequest], nodes: Sequence[Node], ids: Iterator[str]) -> Grant:
    """Say which lanes `batch` opens and gives back, and why it gets no more. New lanes are named from `ids`."""
    request = next(queued.request for queued in queue if queued.request.batch == batch)
    if not request.wanted and all(lane.busy and lane.node for lane in request.held):
        return Grant()
    return _Allocation(batch, queue, nodes, ids).grant()


@dataclass(eq=False)
class _Contender:
    """One batch during an allocation."""

    queued: QueuedRequest
    wants: dict[LaneShape, int]
    load: Load
    """Its busy lanes, and those allotted to it so far."""
    idle: list[HeldLane] = field(default_factory=list)
    """Lanes between sweeps that have been neither kept nor taken."""
    awaited: int = 0
    """Lanes allotted to it on nodes that are still to come."""
    reason: str = ""

    @property
    def name(self) -> str:
        return self.queued.request.batch

    def load_with_idle(self) -> Load:
        load = self.load
        for lane in self.idle:
            load = load.plus(lane.shape)
        return load

    def idle_lane_for(self, shape: LaneShape) -> HeldLane | None:
        fitting = (lane for lane in self.idle if lane.shape.holds(shape))
        return min(fitting, key=lambda lane: lane.shape.footprint.memory, default=None)


class _Allocation:
    """One decision, from the requests to the asker's grant."""

    def __init__(self, batch: str, queue: Sequence[QueuedRequest], nodes: Sequence[Node], ids: Iterator[str]) -> None:
        self.view = ClusterView([queued.request for queued in queue], nodes)
        self.ids = ids
        self.contenders = {queued.request.batch: self._contender(queued, batch) for queued in queue}
        self.asker = self.contenders[batch]
        self.opened: list[LanePermit] = []
        self.new_pending: set[PendingNode] = set()
        self.emptying_for: _Contender | None = None
        self.cluster = size_of_cluster(queue, nodes)

        usable = (held for live in self.view.live_nodes.values() if not live.closed for held in live.lanes)
        self.asker.idle = [lane for owner, lane in usable if owner == batch and not lane.busy]
        idle = {lane.id for lane in self.asker.queued.request.held if lane.node and not lane.busy}
        self.given_back = idle - {lane.id for lane in self.asker.idle}

    def grant(self) -> Grant:
        turns = [self._next_turn(contender, None) for contender in self.contenders.values() if contender.wants]
        heapq.heapify(turns)
        while turns:
            rank, _, name = heapq.heappop(turns)
            contender = self.contenders[name]
            self._serve(contender)
            if contender.wants:
                heapq.heappush(turns, self._next_turn(contender, rank))
        self._trim()
        others = (contender.queued.request for contender in self.contenders.values() if contender is not self.asker)
        in_line = bool(self.asker.reason) and any(lane.node for request in others for lane in request.held)
        return Grant(tuple(self.opened), frozenset(self.given_back), self.asker.reason, in_line)

    def _contender(self, queued: QueuedRequest, asker: str) -> _Contender:
        request = queued.request
        wants = {shape: count for shape, count in request.wanted if count > 0}
        # A lane that awaits a node has begun no sweep, and takes room on a live node if there is any.
        for lane in request.held:
            if lane.node is None:
                wants[lane.shape] = wants.get(lane.shape, 0) + 1
        largest_first = dict(sorted(wants.items(), key=lambda want: -want[0].footprint.memory))
        busy = (lane.shape for lane in request.held if lane.node and (lane.busy or request.batch != asker))
        return _Contender(queued, largest_first, Load.of(busy))

    def _rank(self, contender: _Contender, load: Load) -> Rank:
        return rank_of(contender.queued, load, self.cluster)

    def _next_turn(self, contender: _Contender, last: Rank | None) -> tuple[Rank, bool, str]:
        shape = next(iter(contender.wants))
        warm = contender.idle_lane_for(shape)
        rank = self._rank(contender, contender.load.plus(warm.shape if warm else shape))
        # A warm lane wins a tie, so that equals do not trade lanes back and forth.
        return max(rank, last or rank), warm is None, contender.name

    def _serve(self, contender: _Contender) -> None:
        shape = next(iter(contender.wants))
        limit = contender.queued.request.max_lanes
        if limit is not None and contender.load.lanes >= limit:
            contender.reason = contender.reason or f"limits.sweeps allows {counted(limit, 'sweep')} at once"
            contender.wants.clear()
            return
        allotted = (
            self._keep_lane(contender, shape)
            or self._use_free_room(contender, shape)
            or self._take_idle_lanes(contender, shape)
            or self._await_node(contender, shape)
        )
        if allotted:
            contender.load = contender.load.plus(allotted)
            contender.wants[shape] -= 1
        else:
            if self.emptying_for is None:
                self._empty_a_node(contender, shape)
            if contender is self.asker and not contender.reason:
                contender.reason = self._why_not(shape)
        if not allotted or not contender.wants[shape]:
            del contender.wants[shape]

    def _keep_lane(self, contender: _Contender, shape: LaneShape) -> LaneShape | None:
        if lane := contender.idle_lane_for(shape):
            contender.idle.remove(lane)
            return lane.shape
        return None

    def _use_free_room(self, contender: _Contender, shape: LaneShape) -> LaneShape | None:
        # A live node is better than a promised one, so a batch may trade one that it awaits for it.
        trade = None
        if self.view.spare_nodes() == 0:
            trade = next((c for c in self.view.pending if c.batch == contender.name and not c.needed), None)
        live = self.view.free_live(shape, may_add=self.view.spare_nodes() > 0 or trade is not None)
        if live is None:
            return None
        if trade and live not in self.view.held:
            self.view.pending.remove(trade)
            if contender is self.asker:
                self.given_back.add(trade.lane)
        return self._open(contender, shape, live)

    def _take_idle_lanes(self, contender: _Contender, shape: LaneShape) -> LaneShape | None:
        """Make room from the asker's idle lanes. It has not kept them yet, so its title to them is the weaker."""
        by_live: dict[LiveNode, list[HeldLane]] = {}
        for lane in self.asker.idle:
            by_live.setdefault(self._live_of(lane), []).append(lane)
        options = [(live, live.to_clear(shape, lanes)) for live, lanes in by_live.items()]
        possible = [(live, gone) for live, gone in options if gone is not None]
        if not possible:
            return None
        live, gone = min(possible, key=lambda option: len(option[1]))
        for lane in gone:
            self._give_back(lane)
        self.view.freed.append(live)
        return self._open(contender, shape, live)

    def _await_node(self, contender: _Contender, shape: LaneShape) -> LaneShape | None:
        pending = self.view.pending_with_room(shape, contender.name) or self._start_node(contender, shape)
        if pending is None:
            return None
        self.view.expect(pending, shape)
        contender.awaited += 1
        contender.reason = contender.reason or "waiting for the autoscaler to start a node"
        return shape

    def _start_node(self, contender: _Contender, shape: LaneShape) -> PendingNode | None:
        if self.view.spare_nodes() <= 0:
            return None
        request = contender.queued.request
        count = contender.wants[shape]
        if request.max_lanes is not None:
            count = min(count, request.max_lanes - contender.load.lanes)
        kind = self.view.type_to_start(shape, count, request.types)
        if kind is None:
            return None
        pending = PendingNode(
            kind, self.view.empty_room(kind), contender.name, next(self.ids) if contender is self.asker else ""
        )
        self.view.pending.append(pending)
        self.new_pending.add(pending)
        if contender is self.asker:
            devices = pending.room.find(shape.footprint) or ()
            self.opened.append(LanePermit(pending.lane, shape, None, devices, kind, frozenset(self.view.live_nodes)))
        return pending

    def _open(self, contender: _Contender, shape: LaneShape, live: LiveNode) -> LaneShape:
        devices = live.room.find(shape.footprint) or ()
        live.room.take(shape.footprint, devices)
        self.view.held.add(live)
        live.promised = True
        if contender is self.asker:
            self.opened.append(LanePermit(next(self.ids), shape, live.node.id, devices))
        return shape

    def _empty_a_node(self, contender: _Contender, shape: LaneShape) -> None:
        """Close the node where the fewest sweeps must end before `shape` fits, lest small lanes refill it for ever."""
        rank = self._rank(contender, contender.load_with_idle().plus(shape))
        rivals = {other.name for other in self.contenders.values() if self._rank(other, other.load_with_idle()) > rank}
        rivals.discard(contender.name)
        if not any(lane.shape.holds(shape) for lane in contender.queued.request.held):
            rivals.add(contender.name)
        if not rivals:
            return
        # Under the cap, a node that the lane could never use still stands in its way.
        elsewhere = self.view.spare_nodes() == 0 and self.view.has_other_node_for(shape, contender.queued.request.types)
        options = []
        for live in self.view.held:
            if live.closed or not any(owner in rivals for owner, _ in live.lanes):
                continue
            weaker = list(self._weaker_lanes(live, contender, rivals, rank))
            gone = live.to_clear(shape, weaker)
            if gone is None and elsewhere and not live.promised and len(weaker) == len(live.lanes):
                gone = weaker
            if gone is not None:
                options.append((sum(lane.busy for lane in gone), live.node.id, gone))
        if options:
            _, node, gone = min(options, key=lambda option: option[:2])
            self.view.live_nodes[node].closed = True
            self.emptying_for = contender
            for lane in gone:
                if lane in self.asker.idle:
                    self._give_back(lane)

    def _weaker_lanes(self, live: LiveNode, waiter: _Contender, rivals: set[str], rank: Rank) -> Iterator[HeldLane]:
        """Give the lanes on `live` whose batches would not win their room back from `waiter`, idle ones first."""
        left: dict[str, Load] = {}
        for owner, lane in sorted(live.lanes, key=lambda held: held[1].busy):
            kept = owner == self.asker.name and not lane.busy and lane not in self.asker.idle
            if owner not in rivals or kept:
                continue
            load = left.get(owner) or self.contenders[owner].load_with_idle()
            # A batch yields small lanes to a larger one of its own, but not its last.
            if load.lanes > 1 if owner == waiter.name else self._rank(self.contenders[owner], load) > rank:
                left[owner] = load.plus(lane.shape, -1)
                yield lane

    def _give_back(self, lane: HeldLane) -> None:
        live = self._live_of(lane)
        live.room.give(lane.shape.footprint, lane.devices)
        live.lanes.remove((self.asker.name, lane))
        self.asker.idle.remove(lane)
        self.given_back.add(lane.id)

    def _live_of(self, lane: HeldLane) -> LiveNode:
        return self.view.live_nodes[lane.node or ""]

    def _trim(self) -> None:
        """Give back the asker's lanes that await a node to no purpose, or that exceed its limit."""
        asker, request = self.asker, self.asker.queued.request
        own = [pending for pending in self.view.pending if pending.batch == asker.name]
        own.sort(key=lambda pending: (pending not in self.new_pending, not pending.needed))
        surplus = own[min(asker.awaited, sum(pending.needed for pending in own)) :]
        self.given_back.update(pending.lane for pending in surplus)
        if request.max_lanes is not None:
            spare = max(0, request.max_lanes - asker.load.lanes)
            self.given_back.update(lane.id for lane in asker.idle[spare:])

    def _why_not(self, shape: LaneShape) -> str:
        view, request = self.view, self.asker.queued.request
        if view.spare_nodes() <= 0 and view.has_other_node_for(shape, request.types):
            causes = [f"limits.nodes allows {counted(view.cap or 0, 'node')} for all batches together"]
        else:
            article = "another" if self.asker.load.lanes else "a"
            causes = [f"the cluster has no room for {article} lane of {describe(shape.total)}"]
        others = [
            contender for contender in self.contenders.values() if contender is not self.asker and contender.load.lanes
        ]
        if any(contender.queued.request.priority > request.priority for contender in others):
            causes.append("a batch of higher priority goes first")
        elif others:
            causes.append(f"{len(others) + 1} batches share the room")
        if any(node.outside.cpu or node.outside.gpu for node in view.nodes):
            causes.append("other Ray jobs use part of the cluster")
        if any(node.draining for node in view.nodes):
            causes.append("a node is being drained")
        if self.emptying_for:
            whose = "this" if self.emptying_for is self.asker else "another"
            causes.append(f"room is kept for {whose} batch as running sweeps end")
        return "; ".join(causes)

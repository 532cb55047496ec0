"""Which lanes a batch may hold: one pure function.

Running sweeps stay where they are. All the other room is allotted one lane at a time, each to the batch that ranks
first. Only the asking batch's part of that is acted on; the others' parts keep their room free until they ask.
"""

import heapq
import sys
from collections import Counter
from collections.abc import Iterator, Sequence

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


class _Contender:
    """One batch during an allocation. Only the asker's lanes can be idle: the others' count as busy."""

    def __init__(self, queued: QueuedRequest, cluster: Load, *, asks: bool) -> None:
        self._queued, self._cluster = queued, cluster
        self.request, self.name = queued.request, queued.request.batch
        wants = Counter({shape: count for shape, count in self.request.wanted if count > 0})
        # A lane that awaits a node has begun no sweep, and takes room on a live node if there is any.
        wants.update(lane.shape for lane in self.request.held if lane.node is None)
        self.wants = dict(sorted(wants.items(), key=lambda want: -want[0].footprint.memory))
        """Largest first."""
        self.load = Load().plus_all(lane for lane in self.request.held if lane.node and (lane.busy or not asks))
        """Its busy lanes, and those allotted to it so far."""
        self.idle: list[HeldLane] = []
        """Lanes between sweeps that have been neither kept nor taken."""
        self.awaited = 0
        """Lanes allotted to it on nodes that are still to come."""
        self.reason = ""

    def rank(self, load: Load) -> Rank:
        return rank_of(self._queued, load, self._cluster)

    def load_with_idle(self) -> Load:
        return self.load.plus_all(self.idle)

    def spare_lanes(self) -> int:
        """How many more lanes its limit allows."""
        return sys.maxsize if self.request.max_lanes is None else max(0, self.request.max_lanes - self.load.lanes)

    def idle_lane_for(self, shape: LaneShape) -> HeldLane | None:
        fitting = (lane for lane in self.idle if lane.shape.holds(shape))
        return min(fitting, key=lambda lane: lane.shape.footprint.memory, default=None)

    def next_turn(self, last: Rank | None = None) -> tuple[Rank, bool, str]:
        shape = next(iter(self.wants))
        warm = self.idle_lane_for(shape)
        rank = self.rank(self.load.plus(warm.shape if warm else shape))
        # A warm lane wins a tie, so that equals do not trade lanes back and forth.
        return max(rank, last or rank), warm is None, self.name


class _Allocation:
    """One decision, from the requests to the asker's grant."""

    def __init__(self, batch: str, queue: Sequence[QueuedRequest], nodes: Sequence[Node], ids: Iterator[str]) -> None:
        self.view = ClusterView([queued.request for queued in queue], nodes)
        self.ids = ids
        cluster = size_of_cluster(queue, nodes)
        contenders = [_Contender(queued, cluster, asks=queued.request.batch == batch) for queued in queue]
        self.contenders = {contender.name: contender for contender in contenders}
        self.asker = self.contenders[batch]
        self.others = [contender for contender in contenders if contender is not self.asker]
        self.opened: list[LanePermit] = []
        self.emptying_for: _Contender | None = None

        usable = (held for live in self.view.live_nodes.values() if not live.closed for held in live.lanes)
        self.asker.idle = [lane for owner, lane in usable if owner == batch and not lane.busy]
        idle = {lane.id for lane in self.asker.request.held if lane.node and not lane.busy}
        self.given_back = idle - {lane.id for lane in self.asker.idle}

    def grant(self) -> Grant:
        turns = [contender.next_turn() for contender in self.contenders.values() if contender.wants]
        heapq.heapify(turns)
        while turns:
            rank, _, name = heapq.heappop(turns)
            contender = self.contenders[name]
            self._serve(contender)
            if contender.wants:
                heapq.heappush(turns, contender.next_turn(rank))
        self._trim()
        in_line = bool(self.asker.reason) and any(lane.node for other in self.others for lane in other.request.held)
        return Grant(tuple(self.opened), frozenset(self.given_back), self.asker.reason, in_line)

    def _serve(self, contender: _Contender) -> None:
        shape = next(iter(contender.wants))
        if not contender.spare_lanes():
            allowed = counted(contender.request.max_lanes or 0, "sweep")
            contender.reason = contender.reason or f"limits.sweeps allows {allowed} at once"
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
        unneeded = (pending for pending in self.view.pending if pending.batch == contender.name and not pending.needed)
        trade = next(unneeded, None) if self.view.spare_nodes() == 0 else None
        live = self.view.node_with_room(shape, may_add=self.view.spare_nodes() > 0 or trade is not None)
        if live is None:
            return None
        if trade and live not in self.view.held:
            self.view.pending.remove(trade)
            if contender is self.asker:
                self.given_back.add(trade.lane)
        return self._open(contender, shape, live)

    def _take_idle_lanes(self, contender: _Contender, shape: LaneShape) -> LaneShape | None:
        """Make room from the asker's idle lanes. It has not kept them yet, so whoever is served now comes first."""
        by_node: dict[LiveNode, list[HeldLane]] = {}
        for lane in self.asker.idle:
            by_node.setdefault(self._node_of(lane), []).append(lane)
        options = {live: gone for live, lanes in by_node.items() if (gone := live.to_clear(shape, lanes)) is not None}
        if not options:
            return None
        live, gone = min(options.items(), key=lambda option: len(option[1]))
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
        count = min(contender.wants[shape], contender.spare_lanes())
        kind = self.view.type_to_start(shape, count, contender.request.types)
        if kind is None:
            return None
        pending = PendingNode(kind, self.view.empty_room(kind), contender.name)
        self.view.pending.append(pending)
        if contender is self.asker:
            pending.lane = next(self.ids)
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
        """Close the node where the fewest sweeps must end before `shape` fits, or small lanes would keep it full."""
        rank = contender.rank(contender.load_with_idle().plus(shape))
        rivals = {other.name for other in self.contenders.values() if other.rank(other.load_with_idle()) > rank}
        rivals.discard(contender.name)
        if not any(lane.shape.holds(shape) for lane in contender.request.held):
            rivals.add(contender.name)
        if not rivals:
            return
        # Under the cap, a node that the lane could never use still stands in its way.
        elsewhere = self.view.spare_nodes() == 0 and self.view.has_other_node_for(shape, contender.request.types)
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
            if load.lanes > 1 if owner == waiter.name else self.contenders[owner].rank(load) > rank:
                left[owner] = load.plus(lane.shape, -1)
                yield lane

    def _give_back(self, lane: HeldLane) -> None:
        live = self._node_of(lane)
        live.room.give(lane.shape.footprint, lane.devices)
        live.lanes.remove((self.asker.name, lane))
        self.asker.idle.remove(lane)
        self.given_back.add(lane.id)

    def _node_of(self, lane: HeldLane) -> LiveNode:
        return self.view.live_nodes[lane.node or ""]

    def _trim(self) -> None:
        """Give back the asker's lanes that await a node to no purpose, or that exceed its limit."""
        new = {permit.id for permit in self.opened}
        own = [pending for pending in self.view.pending if pending.batch == self.asker.name]
        own.sort(key=lambda pending: (pending.lane not in new, not pending.needed))
        surplus = own[min(self.asker.awaited, sum(pending.needed for pending in own)) :]
        self.given_back.update(pending.lane for pending in surplus)
        self.given_back.update(lane.id for lane in self.asker.idle[self.asker.spare_lanes() :])

    def _why_not(self, shape: LaneShape) -> str:
        view, request = self.view, self.asker.request
        if view.spare_nodes() <= 0 and view.has_other_node_for(shape, request.types):
            causes = [f"limits.nodes allows {counted(view.cap or 0, 'node')} for all batches together"]
        else:
            article = "another" if self.asker.load.lanes else "a"
            causes = [f"the cluster has no room for {article} lane of {describe(shape.total)}"]
        others = [other for other in self.others if other.load.lanes]
        if any(other.request.priority > request.priority for other in others):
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

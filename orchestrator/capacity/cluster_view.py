"""A scratch copy of the cluster, on which one admission decision lays out lanes."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from sweepfleet.orchestrator.capacity.requests import HeldLane, LaneRequest, Node
from sweepfleet.orchestrator.capacity.room import Devices, Room
from sweepfleet.orchestrator.capacity.shapes import LaneShape, NodeType


@dataclass(eq=False)
class LiveNode:
    """A live node and the lanes on it."""

    node: Node
    room: Room
    lanes: list[tuple[str, HeldLane]] = field(default_factory=list)
    """Each with its batch."""
    closed: bool = False
    promised: bool = False
    """Whether this decision has put a lane here."""

    def admits(self, shape: LaneShape) -> bool:
        return not self.closed and not (self.node.refuses and shape in self.node.refuses)

    def has_room(self, shape: LaneShape) -> bool:
        return self.admits(shape) and self.room.find(shape.footprint) is not None

    def to_clear(self, shape: LaneShape, lanes: Iterable[HeldLane]) -> list[HeldLane] | None:
        """Give the first few of `lanes` that must go to make room for `shape`, or None if all are not enough."""
        if not self.admits(shape):
            return None
        room, gone, candidates = self.room.copy(), [], iter(lanes)
        while room.find(shape.footprint) is None:
            if (lane := next(candidates, None)) is None:
                return None
            room.give(lane.shape.footprint, lane.devices)
            gone.append(lane)
        return gone


@dataclass(eq=False)
class PendingNode:
    """A node that a lane has asked the autoscaler for."""

    kind: NodeType
    room: Room
    batch: str
    lane: str = ""
    needed: bool = False


class ClusterView:
    """The live nodes, the nodes on their way, and the cap on both together."""

    def __init__(self, requests: Sequence[LaneRequest], nodes: Sequence[Node]) -> None:
        self.nodes = nodes
        self.cap = min((request.max_nodes for request in requests if request.max_nodes is not None), default=None)
        self.live_nodes = {
            node.id: LiveNode(node, Room(node.size.cpu, node.size.gpu, node.size.memory), closed=node.draining)
            for node in nodes
        }
        self.pending: list[PendingNode] = []
        self.freed: list[LiveNode] = []
        """The nodes whose room has grown during this decision."""
        self._fitting: dict[LaneShape, deque[LiveNode]] = {}
        self._needed: list[PendingNode] = []
        self._passed: Counter[LaneShape] = Counter()

        for request in requests:
            for lane in request.held:
                if lane.node is None:
                    self.pending.append(self._pending_for(request, lane))
                elif live := self.live_nodes.get(lane.node):
                    if lane.shape.footprint.shares and not lane.devices:
                        lane = replace(lane, devices=_guess_devices(live.room, lane.shape))
                    live.room.take(lane.shape.footprint, lane.devices)
                    live.lanes.append((request.batch, lane))
        for live in self.live_nodes.values():
            live.room.take_anywhere(live.node.outside.cpu, live.node.outside.gpu, live.node.outside.memory)
        self.held = {live for live in self.live_nodes.values() if live.lanes}

        # A batch with a lower cap has joined: the nodes with the fewest lanes are let go as their sweeps end.
        if self.cap is not None and len(self.held) > self.cap:
            by_worth = sorted(self.held, key=lambda live: (live.closed, -len(live.lanes), live.node.id))
            for live in by_worth[self.cap :]:
                live.closed = True

    def spare_nodes(self) -> float:
        """How many more nodes the cap allows."""
        return float("inf") if self.cap is None else self.cap - len(self.held) - len(self.pending)

    def node_with_room(self, shape: LaneShape, *, may_add: bool) -> LiveNode | None:
        """Find room for `shape`, on the fullest node that has it."""
        if shape not in self._fitting:
            live_nodes = [live for live in self.live_nodes.values() if live.has_room(shape)]
            self._fitting[shape] = deque(sorted(live_nodes, key=lambda live: self._waste(live, shape)))
        # Except on freed nodes room only shrinks, so a node that has filled up need not be tried again.
        fitting = self._fitting[shape]
        while fitting and not fitting[0].has_room(shape):
            fitting.popleft()
        allowed = (live for live in chain(self.freed, fitting) if may_add or live in self.held)
        return next((live for live in allowed if live.has_room(shape)), None)

    def pending_with_room(self, shape: LaneShape, batch: str) -> PendingNode | None:
        """Find room for `shape` on a node that is on its way: one already counted on, or else one of `batch`'s own."""
        while (index := self._passed[shape]) < len(self._needed):
            if self._needed[index].room.find(shape.footprint) is not None:
                return self._needed[index]
            self._passed[shape] += 1
        if self.cap is not None and len(self.held) + len(self._needed) >= self.cap:
            return None
        unused = sorted((pending for pending in self.pending if not pending.needed), key=lambda it: it.batch != batch)
        return next((pending for pending in unused if pending.room.find(shape.footprint) is not None), None)

    def expect(self, pending: PendingNode, shape: LaneShape) -> None:
        pending.room.take(shape.footprint, pending.room.find(shape.footprint) or ())
        if not pending.needed:
            pending.needed = True
            self._needed.append(pending)

    def has_other_node_for(self, shape: LaneShape, types: Sequence[NodeType]) -> bool:
        """Whether, but for the cap, `shape` could have a node that no lane is on."""
        return bool(self.node_with_room(shape, may_add=True) or self.type_to_start(shape, 1, types))

    def type_to_start(self, shape: LaneShape, count: int, types: Sequence[NodeType]) -> NodeType | None:
        """Choose the smallest type that holds `count` lanes, or else the one that holds the most."""
        startable = [kind for kind in types if self._can_start(kind)]
        lanes = {kind: min(count, self.empty_room(kind).count(shape.footprint)) for kind in startable}
        return min(
            (kind for kind in startable if lanes[kind]),
            key=lambda kind: (bool(kind.gpu and not shape.total.gpu), -lanes[kind], kind.gpu, kind.cpu, kind.memory),
            default=None,
        )

    def empty_room(self, kind: NodeType) -> Room:
        """The room on a new node of `kind`. A live one tells the memory that its config leaves out."""
        room = kind.room()
        if not kind.memory_stated:
            room.memory = max((node.size.memory for node in self.nodes if node.is_of(kind)), default=kind.memory)
        return room

    def _can_start(self, kind: NodeType) -> bool:
        if not kind.autoscaled:
            return False
        started = sum(not node.head for node in self.nodes) + len(self.pending)
        if kind.cluster_maximum is not None and started >= kind.cluster_maximum:
            return False
        coming = sum(pending.kind.name == kind.name for pending in self.pending)
        return coming + sum(node.is_of(kind) for node in self.nodes) < kind.maximum

    def _pending_for(self, request: LaneRequest, lane: HeldLane) -> PendingNode:
        total = lane.shape.total
        kind = lane.node_type or NodeType("", total.cpu, len(lane.shape.footprint.shares), total.memory, 1)
        return PendingNode(kind, self.empty_room(kind), request.batch, lane.id)

    def _waste(self, live: LiveNode, shape: LaneShape) -> tuple[bool, bool, int, int, str]:
        strands_gpus = bool(live.room.devices and not shape.footprint.shares)
        return strands_gpus, live not in self.held, sum(live.room.devices), live.room.cpu, live.node.id


def _guess_devices(room: Room, shape: LaneShape) -> Devices:
    shares = shape.footprint.shares
    found = room.find(shape.footprint._replace(cpu=min(0, room.cpu), memory=min(0, room.memory)))
    return found or tuple(index % len(room.devices) for index in range(len(shares) if room.devices else 0))

"""A scratch copy of the cluster, on which one admission decision lays out lanes."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from sweepfleet.orchestrator.capacity.claims import Claim, HeldLane, Node
from sweepfleet.orchestrator.capacity.room import Devices, Room
from sweepfleet.orchestrator.capacity.shapes import LaneShape, NodeType


@dataclass(eq=False)
class Site:
    """A live node and the lanes on it."""

    node: Node
    room: Room
    lanes: list[tuple[str, HeldLane]] = field(default_factory=list)
    """Each with its batch."""
    closed: bool = False
    promised: bool = False
    """Whether this decision has put a lane here."""

    def find(self, shape: LaneShape) -> Devices | None:
        return None if self.closed or self.refuses(shape) else self.room.find(shape.footprint)

    def refuses(self, shape: LaneShape) -> bool:
        return bool(self.node.refuses) and shape in self.node.refuses

    def to_clear(self, shape: LaneShape, lanes: Iterable[HeldLane]) -> list[HeldLane] | None:
        """Give the first of `lanes` whose going makes room for `shape`, or None if all of them would not."""
        if self.closed or self.refuses(shape):
            return None
        room, gone, candidates = self.room.copy(), [], iter(lanes)
        while room.find(shape.footprint) is None:
            if (lane := next(candidates, None)) is None:
                return None
            room.give(lane.shape.footprint, lane.devices)
            gone.append(lane)
        return gone


@dataclass(eq=False)
class Coming:
    """A node that a lane has asked the autoscaler for."""

    kind: NodeType
    room: Room
    batch: str
    lane: str
    needed: bool = False


class Floor:
    """The live nodes, the nodes on their way, and the cap on both together."""

    def __init__(self, claims: Sequence[Claim], nodes: Sequence[Node]) -> None:
        self.nodes = nodes
        self.cap = min((claim.max_nodes for claim in claims if claim.max_nodes is not None), default=None)
        self.sites = {
            node.id: Site(node, Room(node.size.cpu, node.size.gpu, node.size.memory), closed=node.draining)
            for node in nodes
        }
        self.coming: list[Coming] = []
        self.freed: list[Site] = []
        """The sites whose room has grown during this decision."""
        self._fitting: dict[LaneShape, deque[Site]] = {}
        self._needed: list[Coming] = []
        self._passed: Counter[LaneShape] = Counter()

        for claim in claims:
            for lane in claim.held:
                if lane.node is None:
                    self.coming.append(self._coming_for(claim, lane))
                elif site := self.sites.get(lane.node):
                    if lane.shape.footprint.shares and not lane.devices:
                        lane = replace(lane, devices=_guess_devices(site.room, lane.shape))
                    site.room.take(lane.shape.footprint, lane.devices)
                    site.lanes.append((claim.batch, lane))
        for site in self.sites.values():
            site.room.take_anywhere(site.node.outside.cpu, site.node.outside.gpu, site.node.outside.memory)
        self.held = {site for site in self.sites.values() if site.lanes}

        # A batch with a lower cap has joined: the nodes with the fewest lanes are let go as their sweeps end.
        if self.cap is not None and len(self.held) > self.cap:
            by_worth = sorted(self.held, key=lambda site: (site.closed, -len(site.lanes), site.node.id))
            for site in by_worth[self.cap :]:
                site.closed = True

    def spare_nodes(self) -> float:
        """How many more nodes the cap allows."""
        return float("inf") if self.cap is None else self.cap - len(self.held) - len(self.coming)

    def free_site(self, shape: LaneShape, *, may_add: bool) -> Site | None:
        """Find room for `shape`, on the fullest node that has it."""
        if shape not in self._fitting:
            sites = [site for site in self.sites.values() if site.find(shape) is not None]
            self._fitting[shape] = deque(sorted(sites, key=lambda site: self._waste(site, shape)))
        # Except on freed sites room only shrinks, so a node that has filled up need not be tried again.
        fitting = self._fitting[shape]
        while fitting and fitting[0].find(shape) is None:
            fitting.popleft()
        allowed = (site for site in chain(self.freed, fitting) if may_add or site in self.held)
        return next((site for site in allowed if site.find(shape) is not None), None)

    def coming_with_room(self, shape: LaneShape, batch: str) -> Coming | None:
        """Find room for `shape` on a node that is on its way: one already counted on, or else one of `batch`'s own."""
        while (index := self._passed[shape]) < len(self._needed):
            if self._needed[index].room.find(shape.footprint) is not None:
                return self._needed[index]
            self._passed[shape] += 1
        if self.cap is not None and len(self.held) + len(self._needed) >= self.cap:
            return None
        unused = sorted((coming for coming in self.coming if not coming.needed), key=lambda c: c.batch != batch)
        return next((coming for coming in unused if coming.room.find(shape.footprint) is not None), None)

    def expect(self, coming: Coming, shape: LaneShape) -> None:
        coming.room.take(shape.footprint, coming.room.find(shape.footprint) or ())
        if not coming.needed:
            coming.needed = True
            self._needed.append(coming)

    def has_other_node_for(self, shape: LaneShape, types: Sequence[NodeType]) -> bool:
        """Whether, but for the cap, `shape` could have a node that no lane is on."""
        return bool(self.free_site(shape, may_add=True) or self.type_to_start(shape, 1, types))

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
        started = sum(not node.head for node in self.nodes) + len(self.coming)
        if kind.cluster_maximum is not None and started >= kind.cluster_maximum:
            return False
        coming = sum(coming.kind.name == kind.name for coming in self.coming)
        return coming + sum(node.is_of(kind) for node in self.nodes) < kind.maximum

    def _coming_for(self, claim: Claim, lane: HeldLane) -> Coming:
        total = lane.shape.total
        kind = lane.node_type or NodeType("", total.cpu, len(lane.shape.footprint.shares), total.memory, 1)
        return Coming(kind, self.empty_room(kind), claim.batch, lane.id)

    def _waste(self, site: Site, shape: LaneShape) -> tuple[bool, bool, int, int, str]:
        strands_gpus = bool(site.room.devices and not shape.footprint.shares)
        return strands_gpus, site not in self.held, sum(site.room.devices), site.room.cpu, site.node.id


def _guess_devices(room: Room, shape: LaneShape) -> Devices:
    shares = shape.footprint.shares
    found = room.find(shape.footprint._replace(cpu=min(0, room.cpu), memory=min(0, room.memory)))
    return found or tuple(index % len(room.devices) for index in range(len(shares) if room.devices else 0))

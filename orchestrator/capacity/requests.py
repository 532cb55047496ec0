"""What batches and the dispatcher tell each other."""

from collections import Counter
from dataclasses import dataclass, replace

from sweepfleet.orchestrator.capacity.room import Devices
from sweepfleet.orchestrator.capacity.shapes import NOTHING, Amount, LaneShape, NodeType


@dataclass(frozen=True)
class HeldLane:
    """A lane that a batch has opened. `DispatcherClient` fills in the last two fields from the lane's permit."""

    id: str
    shape: LaneShape
    node: str | None
    """Ray's node id, or None while the lane waits for a new node."""
    busy: bool
    """True while starting or running a sweep, False between sweeps."""
    devices: Devices = ()
    node_type: NodeType | None = None


@dataclass(frozen=True)
class LanePermit:
    """Permission from the dispatcher to start one lane."""

    id: str
    shape: LaneShape
    node: str | None
    """Ray's node id, or None for one new node."""
    devices: Devices = ()
    node_type: NodeType | None = None
    """For a new node, the type to ask for."""
    avoid: frozenset[str] = frozenset()
    """For a new node, the nodes that are not new."""

    def as_held(self) -> HeldLane:
        return HeldLane(self.id, self.shape, self.node, True, self.devices, self.node_type)


@dataclass(frozen=True)
class Grant:
    """The answer to a request."""

    open: tuple[LanePermit, ...] = ()
    give_back: frozenset[str] = frozenset()
    """Lanes that run no sweep: they are between sweeps, or still wait for a node that is no longer needed."""
    reason: str = ""
    """Why the batch gets no more, or nothing if it has all that it wants."""
    in_line: bool = False
    """Whether it waits while other batches hold lanes, so that its turn will come."""


@dataclass(frozen=True)
class LaneRequest:
    """All that a batch holds and wants. Each request replaces its last."""

    batch: str
    priority: int
    max_lanes: int | None
    max_nodes: int | None
    types: tuple[NodeType, ...]
    held: tuple[HeldLane, ...]
    wanted: tuple[tuple[LaneShape, int], ...]
    """Ready sweeps that are on no lane, by shape, largest first, less one for each lane that is starting."""

    def after(self, grant: Grant) -> "LaneRequest":
        """This request once the batch has acted on `grant`, and has put its idle lanes to work."""
        wanted = Counter(dict(self.wanted))
        wanted.update(lane.shape for lane in self.held if lane.busy and lane.id in grant.give_back)
        kept = [lane for lane in self.held if lane.id not in grant.give_back]
        opened = [permit.as_held() for permit in grant.open]
        for lane in (*opened, *(lane for lane in kept if not lane.busy)):
            if taken := next((shape for shape, count in wanted.items() if count and lane.shape.holds(shape)), None):
                wanted[taken] -= 1
        held = (*(lane if lane.busy else replace(lane, busy=True) for lane in kept), *opened)
        return replace(self, held=held, wanted=tuple((shape, count) for shape, count in wanted.items() if count))


@dataclass(frozen=True)
class QueuedRequest:
    """A request, with what only the dispatcher knows of its batch."""

    request: LaneRequest
    waited: float = 0
    """Seconds for which the batch has wanted a lane and had none on a node."""
    newcomer: bool = False
    """Whether it has never had a lane."""
    served: bool = True
    """Whether it has put a lane to work since it last had none."""

    def later(self, request: LaneRequest, seconds: float) -> "QueuedRequest":
        """What is known on a new request, `seconds` after this one."""
        if any(lane.node for lane in request.held):
            return QueuedRequest(request, served=self.served)
        waited = self.waited + seconds if request.wanted or request.held else 0
        return QueuedRequest(request, waited, self.newcomer, served=False)

    def after(self, grant: Grant) -> "QueuedRequest":
        """What is known once the batch has acted on `grant`."""
        put_to_work = any(not lane.busy and lane.id not in grant.give_back for lane in self.request.held)
        return replace(self, request=self.request.after(grant), served=self.served or put_to_work)


@dataclass(frozen=True)
class Node:
    """A live node, as admission sees it."""

    id: str
    size: Amount
    type_name: str = ""
    head: bool = False
    draining: bool = False
    outside: Amount = NOTHING
    """What is in use other than by the lanes of live batches."""
    refuses: frozenset[LaneShape] = frozenset()
    """Shapes that Ray lately failed to place here although the sums allowed it."""

    def is_of(self, kind: NodeType) -> bool:
        if self.type_name:
            return self.type_name == kind.name
        return (self.size.cpu, self.size.gpu) == (kind.cpu, kind.gpu)

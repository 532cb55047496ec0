"""Which batch gets the next lane."""

import math
from collections.abc import Iterable, Sequence
from enum import IntEnum
from functools import reduce
from typing import NamedTuple

from sweepfleet.orchestrator.capacity.requests import HeldLane, Node, QueuedRequest
from sweepfleet.orchestrator.capacity.room import ticks
from sweepfleet.orchestrator.capacity.shapes import UNKNOWN_MEMORY, LaneShape

TURN = 120.0
"""Seconds without a lane after which a batch may take an equal's last one. Sooner, lanes would never get warm."""
STARVED = 900.0
"""Seconds without a lane after which a batch goes before those of a higher priority."""


class Load(NamedTuple):
    """What some lanes hold together."""

    lanes: int = 0
    cpu: int = 0
    gpu: int = 0
    memory: int = 0

    def plus(self, shape: LaneShape, count: int = 1) -> "Load":
        cpu, shares, memory = shape.footprint
        return Load(
            self.lanes + count, self.cpu + count * cpu, self.gpu + count * sum(shares), self.memory + count * memory
        )

    def plus_all(self, lanes: Iterable[HeldLane]) -> "Load":
        return reduce(Load.plus, (lane.shape for lane in lanes), self)


class Tier(IntEnum):
    """Among equals, every batch's first lane comes before any batch's second."""

    DUE = 0
    KEEPS_ITS_LAST = 1
    AWAITS_ITS_TURN = 2
    HAS_ONE = 3


class Rank(NamedTuple):
    """A batch's place in line for one lane. The lowest goes first."""

    can_wait: bool
    priority: int
    tier: Tier
    within_tier: float


def rank_of(queued: QueuedRequest, load: Load, cluster: Load) -> Rank:
    """Rank the last lane of `load`, by the share of its scarcest resource that the batch has with it."""
    priority = -queued.request.priority
    if load.lanes > 1:
        share = max(load.cpu / cluster.cpu, load.gpu / cluster.gpu, load.memory / cluster.memory)
        return Rank(True, priority, Tier.HAS_ONE, share)
    if any(lane.node for lane in queued.request.held):
        if queued.served:
            return Rank(True, priority, Tier.KEEPS_ITS_LAST, 0)
        # Else a batch could lose each lane that it waited for, the moment that the lane is warm.
        return Rank(False, 0, Tier.DUE, -math.inf)
    if queued.waited >= STARVED:
        return Rank(False, 0, Tier.DUE, -queued.waited)
    due = queued.newcomer or queued.waited >= TURN
    return Rank(True, priority, Tier.DUE if due else Tier.AWAITS_ITS_TURN, -queued.waited)


def size_of_cluster(queue: Sequence[QueuedRequest], nodes: Sequence[Node]) -> Load:
    """The whole of which a batch has a share. One node of each type is added, since the cluster may have none yet."""
    types = {kind for queued in queue for kind in queued.request.types if kind.autoscaled and kind.known}
    sizes = [node.size for node in nodes] + [kind.size for kind in types]
    return Load(
        cpu=sum(ticks(size.cpu) for size in sizes) or 1,
        gpu=sum(ticks(size.gpu) for size in sizes) or 1,
        memory=sum(size.memory for size in sizes if size.memory < UNKNOWN_MEMORY) or UNKNOWN_MEMORY,
    )

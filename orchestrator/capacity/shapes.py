"""The sizes of nodes and lanes."""

import math
from dataclasses import dataclass
from functools import cached_property

from sweepfleet.orchestrator.capacity.room import WHOLE, Footprint, Room, shares_of, ticks

UNKNOWN_MEMORY = 2**60
"""Stands for memory that a cluster config does not state, and so limits nothing."""

THIS_MACHINE = "this machine"
"""The node type of a Ray that the batch starts itself."""


@dataclass(frozen=True)
class NodeType:
    """A kind of node that can run trials."""

    name: str
    cpu: float
    gpu: float
    memory: int
    maximum: int
    autoscaled: bool = False
    """Whether nodes of this type come when asked for."""
    cluster_maximum: int | None = None
    """The autoscaler's cap on the nodes of all its types together."""
    memory_stated: bool = True
    """Whether the autoscaler knows the memory. If not, it starts no node for a request that includes any."""
    known: bool = True
    """False for the stand-in for whatever an autoscaler with an unread config may start."""

    @property
    def size(self) -> "Amount":
        return Amount(self.cpu, self.gpu, self.memory)

    def room(self) -> Room:
        return Room(self.cpu, self.gpu, self.memory)


UNKNOWN_TYPE = NodeType("unknown", cpu=4096, gpu=64, memory=UNKNOWN_MEMORY, maximum=1, autoscaled=True, known=False)


@dataclass(frozen=True)
class Amount:
    """An amount of a node."""

    cpu: float = 0
    gpu: float = 0
    memory: int = 0

    def as_ray(self) -> dict[str, float]:
        amounts = {"CPU": self.cpu, "GPU": self.gpu, "memory": self.memory}
        return {name: amount for name, amount in amounts.items() if amount > 0}


NOTHING = Amount()


@dataclass(frozen=True)
class LaneShape:
    """What a lane holds of its node."""

    trial: Amount
    """What one trial gets or, under Ray Train, one Train worker."""
    parallel_trials: int = 1
    workers_per_trial: int | None = None
    actors: tuple[Amount, ...] = ()
    """The actors that each trial starts itself."""
    shared_memory: int = 0
    """Counted once a lane: the runner, the mapped snapshot, and helper processes."""

    def holds(self, other: "LaneShape") -> bool:
        """Whether a lane of this shape can run a sweep that needs `other`."""
        return (
            self.trial.memory >= other.trial.memory
            and self.shared_memory >= other.shared_memory
            and (self.trial.cpu, self.trial.gpu) == (other.trial.cpu, other.trial.gpu)
            and (self.parallel_trials, self.workers_per_trial) == (other.parallel_trials, other.workers_per_trial)
            and self.actors == other.actors
        )

    @property
    def copies(self) -> int:
        """How many times the lane holds `trial`."""
        return self.parallel_trials * (self.workers_per_trial or 1)

    @cached_property
    def bundles(self) -> tuple[Amount, ...]:
        """The lane in the pieces in which Ray places it."""
        if not self.actors:
            first = Amount(self.trial.cpu, self.trial.gpu, self.trial.memory + self.shared_memory)
            return (first, *[self.trial] * (self.copies - 1))
        # Ray puts a trial's actors in any bundle with room, even one that a restarting host needs. One pool avoids it.
        members = (self.trial, *self.actors) * self.parallel_trials
        shares = sorted((share for member in members for share in shares_of(member.gpu)), reverse=True)
        pool = Amount(
            cpu=_at_least(sum(ticks(member.cpu) for member in members)),
            gpu=_at_least(sum(shares)) if sum(shares) < WHOLE else _devices_for(shares),
            memory=sum(member.memory for member in members) + self.shared_memory,
        )
        return (pool,)

    @cached_property
    def footprint(self) -> Footprint:
        return Footprint(
            cpu=sum(ticks(bundle.cpu) for bundle in self.bundles),
            shares=tuple(share for bundle in self.bundles for share in shares_of(bundle.gpu)),
            memory=sum(bundle.memory for bundle in self.bundles),
        )

    @cached_property
    def total(self) -> Amount:
        return Amount(self.footprint.cpu / WHOLE, sum(self.footprint.shares) / WHOLE, self.footprint.memory)

    @cached_property
    def held_in_ray(self) -> Amount:
        """What the lane's placement group holds. Ray Train makes groups of its own for the CPUs and GPUs."""
        return Amount(memory=self.total.memory) if self.workers_per_trial else self.total

    def share_of(self, kind: NodeType) -> float:
        """The part of a node that the lane holds: the largest of its shares of the CPUs, the GPUs and the memory."""
        total = self.total
        pairs = ((total.cpu, kind.cpu), (total.gpu, kind.gpu), (total.memory, kind.memory))
        return min(1, max(held / whole for held, whole in pairs if whole))

    def placeholder_for(self, kind: NodeType) -> Amount:
        """What to ask the autoscaler for, so that it starts one node of `kind` for this lane alone."""
        if not kind.known:
            shares = sorted(self.footprint.shares, reverse=True)
            return Amount(self.total.cpu, _devices_for(shares))
        return Amount(kind.cpu, kind.gpu, self.total.memory if kind.memory_stated else 0)


def _at_least(count: int) -> float:
    """Turn ticks into an amount that Ray, which truncates, reads as no fewer."""
    amount = count / WHOLE
    return amount if int(amount * WHOLE) == count else math.nextafter(amount, math.inf)


def _devices_for(shares: list[int]) -> int:
    devices = Room(0, len(shares), 0).find(Footprint(0, tuple(shares), 0))
    return len(set(devices or ()))

"""All that a batch knows, as one frozen value. Its collections share structure, so a change copies little."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from rpds import HashTrieMap, Queue

from sweepfleet.base.frozen import replace
from sweepfleet.orchestrator.batch.costs import Costs
from sweepfleet.orchestrator.batch.messages import Command
from sweepfleet.orchestrator.batch.waiting import WaitingLine
from sweepfleet.orchestrator.batch.work import Stage, Work
from sweepfleet.orchestrator.capacity import LanePermit, NodeType
from sweepfleet.orchestrator.fleet.settings import Limits
from sweepfleet.orchestrator.policy.rules import Policy
from sweepfleet.orchestrator.records.batches import LaneState
from sweepfleet.orchestrator.records.failures import FailedSubset

LaneStage = Literal["placing", "starting", "idle", "busy", "releasing"]
# Where a subset can fail.
Hurdle = Literal["pull", "sweep"]


@dataclass(frozen=True)
class BatchRules:
    """What does not change during a batch."""

    batch: str
    policy: Policy
    limits: Limits
    types: tuple[NodeType, ...]
    priority: int = 0
    trains: bool = True
    predicts: bool = False


@dataclass(frozen=True)
class BatchLane:
    permit: LanePermit
    shown: LaneState
    stage: LaneStage
    since: float
    cached: frozenset[str] = frozenset()
    """The checksums of the snapshots on its node."""
    kept_at: float = -math.inf
    """When the dispatcher was last offered this lane, and let the batch keep it."""
    promised: str | None = None
    """The checksum of the snapshot that it has fetched for its next task."""


@dataclass(frozen=True)
class LoopState:
    rules: BatchRules
    now: float
    costs: Costs = field(default_factory=Costs)
    subsets: HashTrieMap[int, Work] = field(default_factory=HashTrieMap)
    counts: Mapping[Stage, int] = field(default_factory=dict)
    predicting: bool = False
    """Whether the training is over, and `subsets` are at their forecasts."""
    unwritten: Mapping[int, int] = field(default_factory=dict)
    """The bytes of each forecast that is on its way to the target."""

    to_pull: Queue[int] = field(default_factory=Queue)
    waiting: WaitingLine = field(default_factory=WaitingLine)
    held: tuple[int, ...] = ()
    worse: HashTrieMap[int, float] = field(default_factory=HashTrieMap)
    """The subsets that are being compared, with the fraction by which their refits are worse."""
    sized_for_peak: int = 0
    """The largest peak of memory that had been seen when the waiting subsets were last sized."""
    first_failures: Mapping[Hurdle, tuple[FailedSubset, ...]] = field(default_factory=lambda: {"pull": (), "sweep": ()})
    """Only for the hurdles that no subset has passed yet."""

    lanes: Mapping[str, BatchLane] = field(default_factory=dict)
    past_lanes: tuple[LaneState, ...] = ()
    offered: frozenset[str] | None = None
    """The lanes that the unanswered claim lists as idle, or None if no claim is unanswered."""
    claim_due: bool = False
    failed_starts: int = 0
    without_node_since: float | None = None
    waiting_for: str | None = None

    warnings: tuple[str, ...] = ()
    stopped_early: str | None = None
    """Why the batch starts no more training, although what is running may finish."""
    stopping: bool = False
    cancelled: bool = False
    error: BaseException | None = None

    commands: tuple[Command, ...] = ()
    """Those given so far in this step."""

    @property
    def has_ended(self) -> bool:
        """Reads and pulls may still be under way, but nothing waits for their answers."""
        return self.stopping and not self.lanes and not self.count("running", "publishing")

    @property
    def starts_work(self) -> bool:
        return not (self.stopping or (self.stopped_early and not self.predicting))

    def count(self, *stages: Stage) -> int:
        return sum(self.counts.get(stage, 0) for stage in stages)

    def lanes_that_are(self, *stages: LaneStage) -> list[BatchLane]:
        return [lane for lane in self.lanes.values() if lane.stage in stages]

    def with_work(self, position: int, **changes: Any) -> LoopState:
        before, counts = self.subsets[position], dict(self.counts)
        after = replace(before, **changes)
        counts[before.stage] -= 1
        counts[after.stage] = counts.get(after.stage, 0) + 1
        return replace(self, subsets=self.subsets.insert(position, after), counts=counts)

    def with_lane(self, lane: str, shown: Mapping[str, Any] | None = None, **changes: Any) -> LoopState:
        before = self.lanes[lane]
        if "stage" in changes:
            changes["since"] = self.now
        if shown:
            changes["shown"] = before.shown.model_copy(update=shown)
        return replace(self, lanes={**self.lanes, lane: replace(before, **changes)})

    def give(self, *commands: Command) -> LoopState:
        return replace(self, commands=self.commands + commands)

    def warn(self, warnings: Iterable[str]) -> LoopState:
        return replace(self, warnings=tuple(dict.fromkeys((*self.warnings, *warnings))))

    def broken(self, error: BaseException) -> LoopState:
        """Stop the batch as a whole. What goes wrong after that is only a consequence."""
        return self if self.stopping else replace(self, stopping=True, error=error)

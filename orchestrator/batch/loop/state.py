"""All that a batch knows, as one frozen value. Its collections share structure, so a change copies little."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from rpds import HashTrieMap, HashTrieSet, Queue

from sweepfleet.base.frozen import replace
from sweepfleet.orchestrator.batch.loop.gate import Gate
from sweepfleet.orchestrator.batch.loop.messages import Command
from sweepfleet.orchestrator.batch.loop.timetable import Timetable
from sweepfleet.orchestrator.batch.loop.usage import Estimates
from sweepfleet.orchestrator.batch.loop.waiting import WaitingLine
from sweepfleet.orchestrator.batch.loop.work import Stage, Work
from sweepfleet.orchestrator.capacity import LanePermit, NodeType, Prices
from sweepfleet.orchestrator.fleet.resources import Resources
from sweepfleet.orchestrator.fleet.settings import Limits
from sweepfleet.orchestrator.journal.batches import LaneState
from sweepfleet.orchestrator.journal.timings import Timings
from sweepfleet.orchestrator.policy.batch_checks import BatchChecks
from sweepfleet.orchestrator.policy.rules import Policy
from sweepfleet.orchestrator.results.failures import FailedSubset

LaneStage = Literal["placing", "starting", "idle", "busy", "releasing"]

# Past either of these, lanes wait for the target, so that memory does not grow with the number of subsets.
MAX_UNWRITTEN = 5_000
MAX_UNWRITTEN_BYTES = 256 * 2**20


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
    checks: BatchChecks = field(default_factory=BatchChecks)
    prices: Prices = field(default_factory=Prices)
    timings: Timings = field(default_factory=Timings)
    deadline: float | None = None

    @cached_property
    def resources(self) -> Resources:
        """A forecast is one call, so a batch that only predicts needs no room for parallel trials."""
        wanted = self.policy.resources
        return wanted if self.trains else dataclasses.replace(wanted, parallel_trials=1)


@dataclass(frozen=True)
class BatchLane:
    permit: LanePermit
    shown: LaneState
    stage: LaneStage
    since: float
    block: tuple[int, ...] = ()
    """The positions of the subsets that it is busy with."""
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
    estimates: Estimates = field(default_factory=Estimates)
    subsets: HashTrieMap[int, Work] = field(default_factory=HashTrieMap)
    counts: Mapping[Stage, int] = field(default_factory=dict)
    unwritten: int = 0
    """How many forecasts have been made and are not in the target yet."""
    unwritten_bytes: int = 0

    gate: Gate = field(default_factory=Gate)
    suspects: HashTrieSet[int] = field(default_factory=HashTrieSet)
    timetable: Timetable | None = None
    """Set if the batch has a deadline."""
    to_pull: Queue[int] = field(default_factory=Queue)
    waiting: WaitingLine = field(default_factory=WaitingLine)
    held: tuple[int, ...] = ()
    worse: HashTrieMap[int, float] = field(default_factory=HashTrieMap)
    """The subsets that are being compared, with the fraction by which their refits are worse."""
    swept_when_worse: int = 0
    sized_for_peak: int = 0
    """The largest peak of memory that had been seen when the waiting subsets were last sized."""
    pace: float | None = None
    """The seconds that a small subset took in the latest block."""

    # Each of these two becomes None once it is clear that not every subset would fail.
    failed_pulls: int | None = 0
    failed_trainings: tuple[tuple[tuple[int, int], FailedSubset], ...] | None = ()
    """The first and the last in line of the `alike_failures`, each with its place there."""
    alike_failures: int = 0

    lanes: Mapping[str, BatchLane] = field(default_factory=dict)
    past_lanes: tuple[LaneState, ...] = ()
    offered: frozenset[str] | None = None
    """The lanes that the unanswered claim lists as idle, or None if no claim is unanswered."""
    claim_due: bool = False
    began: float = 0
    first_claim: float | None = None
    failed_starts: int = 0
    without_node_since: float | None = None
    waiting_for: str | None = None

    warnings: tuple[str, ...] = ()
    stopped_early: str | None = None
    """Why the batch left subsets untried."""
    stopping: bool = False
    cancelled: bool = False
    error: BaseException | None = None

    commands: tuple[Command, ...] = ()
    """Those given so far in this step."""

    @property
    def has_ended(self) -> bool:
        """Reads and pulls may still be under way, but nothing waits for their answers."""
        return self.stopping and not self.lanes and not self.count("running", "publishing", "writing")

    @property
    def is_out_of_time(self) -> bool:
        """Then the lanes are stopped, but what they have made is still published and written."""
        return self.timetable is not None and self.timetable.is_over

    @property
    def is_backed_up(self) -> bool:
        return self.unwritten >= MAX_UNWRITTEN or self.unwritten_bytes >= MAX_UNWRITTEN_BYTES

    def count(self, *stages: Stage) -> int:
        return sum(self.counts.get(stage, 0) for stage in stages)

    def lanes_that_are(self, *stages: LaneStage) -> list[BatchLane]:
        return [lane for lane in self.lanes.values() if lane.stage in stages]

    def with_work(self, position: int, **changes: Any) -> LoopState:
        before = self.subsets[position]
        after = replace(before, **changes)
        totals: dict[str, Any] = {}
        if after.stage != before.stage:
            moved = {before.stage: self.counts[before.stage] - 1, after.stage: self.counts.get(after.stage, 0) + 1}
            totals["counts"] = {**self.counts, **moved}
        if after.made is not before.made:
            totals["unwritten"] = self.unwritten + bool(after.made) - bool(before.made)
            added, gone = (work.made.size if work.made else 0 for work in (after, before))
            totals["unwritten_bytes"] = self.unwritten_bytes + added - gone
        return replace(self, subsets=self.subsets.insert(position, after), **totals)

    def with_lane(self, lane: str, shown: Mapping[str, Any] | None = None, **changes: Any) -> LoopState:
        before = self.lanes[lane]
        if "stage" in changes:
            changes["since"] = self.now
        if shown:
            changes["shown"] = before.shown.model_copy(update=shown)
        return replace(self, lanes={**self.lanes, lane: replace(before, **changes)})

    def give(self, *commands: Command) -> LoopState:
        return replace(self, commands=self.commands + commands)

    def warn(self, warnings: Sequence[str]) -> LoopState:
        return replace(self, warnings=tuple(dict.fromkeys((*self.warnings, *warnings)))) if warnings else self

    def out_of_time(self) -> LoopState:
        return self if self.stopping else replace(self, stopping=True, timetable=replace(self.timetable, is_over=True))

    def broken(self, error: BaseException) -> LoopState:
        """Stop the batch as a whole. What goes wrong after that is only a consequence."""
        return self if self.stopping else replace(self, stopping=True, error=error)

"""The commands that `step` gives, and the events with which the executors answer.

Every command ends in exactly one of the events that its docstring names, or in CommandFailed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from sweepfleet.orchestrator.batch.decisions import StoredSweep
from sweepfleet.orchestrator.batch.work import Work
from sweepfleet.orchestrator.capacity import Grant, LanePermit, LaneRequest
from sweepfleet.orchestrator.lanes.faults import Shortage
from sweepfleet.orchestrator.lanes.messages import TaskResult


@dataclass(frozen=True)
class LookUp:
    """Read what the store holds of a subset, without asking the source: Found."""

    work: Work


@dataclass(frozen=True)
class PullRows:
    """Get a fresh snapshot: Found."""

    work: Work


@dataclass(frozen=True)
class Publish:
    """Add a subset's result to its history: Published."""

    work: Work


@dataclass(frozen=True)
class ClaimLanes:
    """Tell the dispatcher all that the batch holds and wants: Granted."""

    request: LaneRequest


@dataclass(frozen=True)
class OpenLane:
    """Place a lane and warm it up: LaneReady, after a LanePlaced."""

    permit: LanePermit


@dataclass(frozen=True)
class StartTask:
    """Run a subset's task on a lane, and meanwhile copy the next subset's data there: TaskEnded."""

    lane: str
    work: Work
    can_grow: frozenset[Shortage]
    prefetch: Work | None


@dataclass(frozen=True)
class ReleaseLane:
    """Stop whatever a lane does, and give its room back: LaneReleased."""

    lane: str


StoreCommand: TypeAlias = LookUp | PullRows | Publish
LaneCommand: TypeAlias = ClaimLanes | OpenLane | StartTask | ReleaseLane
Command: TypeAlias = StoreCommand | LaneCommand


@dataclass(frozen=True)
class Found:
    """`stored` is None if the subset must be pulled."""

    position: int
    stored: StoredSweep | None
    pull_seconds: float | None = None


@dataclass(frozen=True)
class Published:
    """`superseded` means that another batch has meanwhile published a result on newer rows, which stays."""

    position: int
    superseded: bool = False


@dataclass(frozen=True)
class Granted:
    grant: Grant


@dataclass(frozen=True)
class LanePlaced:
    lane: str
    node: str


@dataclass(frozen=True)
class LaneReady:
    lane: str
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class TaskProgressed:
    position: int
    trials: int


@dataclass(frozen=True)
class TaskEnded:
    """`scored` counts the attempt's trials with a score."""

    lane: str
    position: int
    result: TaskResult
    scored: int = 0


@dataclass(frozen=True)
class LaneReleased:
    lane: str


@dataclass(frozen=True)
class CommandFailed:
    command: Command
    error: BaseException


class Tick:
    """Time has passed."""


class Interrupted:
    """The batch has been cancelled."""


StoreEvent: TypeAlias = Found | Published
LaneEvent: TypeAlias = Granted | LanePlaced | LaneReady | TaskProgressed | TaskEnded | LaneReleased
Event: TypeAlias = StoreEvent | LaneEvent | CommandFailed | Tick | Interrupted


def answer(command: Command, carry_out: Callable[[], Event]) -> Event:
    try:
        return carry_out()
    except BaseException as error:
        return CommandFailed(command, error)

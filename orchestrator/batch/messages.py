"""The commands that `step` gives, and the events with which the executors answer.

Every command ends in exactly one of the events that its docstring names, or in CommandFailed.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from sweepfleet.orchestrator.batch.work import ToForecast, Work
from sweepfleet.orchestrator.capacity import Grant, LanePermit, LaneRequest
from sweepfleet.orchestrator.lanes.faults import Shortage
from sweepfleet.orchestrator.lanes.messages import ForecastRows, TaskResult
from sweepfleet.orchestrator.policy.stored import StoredSubset
from sweepfleet.orchestrator.records.models import SubsetOutcome


class LookUp(NamedTuple):
    """Read what the store holds of a subset, without asking the source: Found."""

    work: Work


class PullRows(NamedTuple):
    """Get a fresh snapshot: Found."""

    work: Work


class Publish(NamedTuple):
    """Add a subset's result to its history: Published, or Overtaken."""

    work: Work


class WriteForecast(NamedTuple):
    """Replace a subset's rows in the target: ForecastWritten."""

    work: Work
    rows: ForecastRows


class ClaimLanes(NamedTuple):
    """Tell the dispatcher all that the batch holds and wants: Granted."""

    request: LaneRequest


class OpenLane(NamedTuple):
    """Place a lane and warm it up: LaneReady, after a LanePlaced."""

    permit: LanePermit


class StartTask(NamedTuple):
    """Run a subset's task on a lane, and meanwhile copy the next subset's data there: TaskEnded."""

    lane: str
    work: Work
    can_grow: frozenset[Shortage]
    prefetch: Work | None


class ReleaseLane(NamedTuple):
    """Stop whatever a lane does, and give its room back: LaneReleased."""

    lane: str


StoreCommand: TypeAlias = LookUp | PullRows | Publish
LaneCommand: TypeAlias = ClaimLanes | OpenLane | StartTask | ReleaseLane
Command: TypeAlias = StoreCommand | LaneCommand | WriteForecast


class Found(NamedTuple):
    """`stored` is None if the subset must be pulled."""

    position: int
    stored: StoredSubset | ToForecast | None
    pull_seconds: float | None = None


class Published(NamedTuple):
    """`superseded` means that another batch has meanwhile published a result on newer rows, which stays."""

    position: int
    outcome: SubsetOutcome | None = None
    superseded: bool = False


class Overtaken(NamedTuple):
    """Someone has changed what serves since the verdict was reached, so nothing was published."""

    position: int


class ForecastWritten(NamedTuple):
    """The target still has its earlier rows if it refused these with an `error`, or if they are `kept` for a reason."""

    position: int
    error: str | None = None
    kept: str | None = None


class Granted(NamedTuple):
    grant: Grant


class LanePlaced(NamedTuple):
    lane: str
    node: str


class LaneReady(NamedTuple):
    lane: str
    warnings: tuple[str, ...] = ()


class TaskProgressed(NamedTuple):
    position: int
    trials: int


class TaskEnded(NamedTuple):
    """`scored` counts the attempt's trials with a score. `stored` is read afresh if the task gave a value."""

    lane: str
    position: int
    result: TaskResult
    scored: int = 0
    stored: StoredSubset | None = None


class LaneReleased(NamedTuple):
    lane: str


class CommandFailed(NamedTuple):
    command: Command
    error: BaseException


class Tick:
    """Time has passed."""


class Interrupted:
    """The batch has been cancelled."""


StoreEvent: TypeAlias = Found | Published | Overtaken | ForecastWritten
LaneEvent: TypeAlias = Granted | LanePlaced | LaneReady | TaskProgressed | TaskEnded | LaneReleased
Event: TypeAlias = StoreEvent | LaneEvent | CommandFailed | Tick | Interrupted
Listener: TypeAlias = Callable[[Event], None]


def answer(command: Command, carry_out: Callable[[], Event]) -> Event:
    try:
        return carry_out()
    except BaseException as error:
        return CommandFailed(command, error)

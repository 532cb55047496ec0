"""The commands that `step` gives, and the events with which the executors answer.

Every command ends in exactly one of the events that its docstring names, or in CommandFailed.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from sweepfleet.orchestrator.batch.loop.work import Work
from sweepfleet.orchestrator.capacity import Grant, LanePermit, LaneRequest, NodeType
from sweepfleet.orchestrator.journal.models import Failure, SubsetOutcome
from sweepfleet.orchestrator.lanes.faults import Shortage
from sweepfleet.orchestrator.lanes.messages import BlockResult, ForecastRows
from sweepfleet.orchestrator.policy.forecasting import ToForecast
from sweepfleet.orchestrator.policy.stored import StoredSubset


class LookUp(NamedTuple):
    """Read what the store holds of a subset, without pulling: Found, or NotAtHand."""

    work: Work


class PullRows(NamedTuple):
    """Get tonight's rows, for training and for the forecast: Found."""

    work: Work


class Publish(NamedTuple):
    """Add a subset's result to its history, if it has one, and say what serves now: Published, or Overtaken."""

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


class RunBlock(NamedTuple):
    """Visit these subsets on a lane, and meanwhile copy the next large subset's data there: BlockEnded."""

    lane: str
    works: tuple[Work, ...]
    can_grow: frozenset[Shortage]
    prefetch: Work | None


class ReleaseLane(NamedTuple):
    """Stop whatever a lane does, and give its room back: LaneReleased."""

    lane: str


LaneCommand: TypeAlias = ClaimLanes | OpenLane | RunBlock | ReleaseLane
Command: TypeAlias = LookUp | PullRows | Publish | LaneCommand | WriteForecast


class Found(NamedTuple):
    """It has `stored` if the subset is still to be trained, and `to_forecast` if it is still to be predicted."""

    position: int
    stored: StoredSubset | None
    to_forecast: ToForecast | None = None
    pull_seconds: float | None = None
    forecast_error: Failure | None = None
    """Why only the rows for the forecast could not be had."""
    unlisted: Failure | None = None
    """Set if someone asked for a subset that has no rows and that the fleet does not list."""


class NotAtHand(NamedTuple):
    position: int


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
    kind: NodeType | None = None


class LaneReady(NamedTuple):
    lane: str
    warnings: tuple[str, ...] = ()


class TrialsFinished(NamedTuple):
    position: int
    trials: int


class BlockEnded(NamedTuple):
    """If the result has a visit that is `going_on`, another BlockEnded follows for that one."""

    lane: str
    result: BlockResult


class LaneReleased(NamedTuple):
    lane: str


class CommandFailed(NamedTuple):
    command: Command
    error: BaseException


class Tick:
    """Time has passed."""


class Interrupted:
    """The batch has been cancelled."""


StoreEvent: TypeAlias = Found | NotAtHand | Published | Overtaken | ForecastWritten
LaneEvent: TypeAlias = Granted | LanePlaced | LaneReady | TrialsFinished | BlockEnded | LaneReleased
Event: TypeAlias = StoreEvent | LaneEvent | CommandFailed | Tick | Interrupted
Listener: TypeAlias = Callable[[Event], None]


def answer(command: Command, carry_out: Callable[[], Event]) -> Event:
    try:
        return carry_out()
    except BaseException as error:
        return CommandFailed(command, error)

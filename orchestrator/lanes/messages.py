"""What a batch and its lanes tell each other."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

from sweepfleet.base.values import Scalar, Value
from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.models import (
    AttemptResult,
    Checkpoint,
    Failure,
    Mode,
    StoredProposal,
    Verdict,
    WinnerRecord,
)
from sweepfleet.orchestrator.journal.timings import Step
from sweepfleet.orchestrator.lanes import watchdog
from sweepfleet.orchestrator.lanes.faults import InfrastructureFault
from sweepfleet.orchestrator.lanes.shipping import Code
from sweepfleet.orchestrator.policy.forecast_checks import Measures
from sweepfleet.orchestrator.policy.forecasting import ToForecast
from sweepfleet.orchestrator.policy.rules import Policy
from sweepfleet.orchestrator.policy.stored import ChosenRows
from sweepfleet.orchestrator.policy.training import Run, Training

# A lane begins no further visit of a block after this time. After the second, the batch takes back what it can.
BLOCK_SECONDS = 10
OVERDUE_SECONDS = 12


@dataclass(frozen=True)
class SweepSettings:
    """How a sweep is run and scored."""

    fleet: str
    metric: str
    mode: Mode
    trials: int
    patience: int | None
    trial_timeout: float | None
    checkpoint_every: float
    params: dict[str, Scalar] | None = None
    run_date: date | None = None
    searches: bool = True
    """False for a refit or a final fit, whose one trial is given."""
    is_one_trial: bool = False
    """Whether it stops, for now, as soon as a trial has a score."""
    held_out: WinnerRecord | None = None
    """For a final fit, the winner whose config and score it takes."""
    saved: Checkpoint | None = None
    """What `prepare` gave to `data.save`."""


@dataclass(frozen=True)
class LaneConfig:
    """All that a lane needs for any task of one batch. The user's objects come pickled, by who needs them."""

    batch: str
    store: Store
    models_folder: str
    logs_folder: str
    policy: Policy
    sweep: SweepSettings
    space: dict[str, Any]
    """The description of the search space."""
    node_dir: Path | None
    node_cache: int | None
    runtime_env: Mapping[str, Any]
    code: Code
    for_runner: bytes
    for_hosts: bytes
    prepare_timeout: float | None = None
    forced_by: str | None = None
    """With --force, the batch's id: a value that another batch prepared is made again."""
    idle_seconds: float = field(default_factory=lambda: watchdog.IDLE_SECONDS)
    """How long a call that has no timeout may be idle."""


@dataclass(frozen=True)
class Visit:
    """What a lane is to do for one subset: go on with its `training`, if it has any, and then make its forecast."""

    position: int
    subset: Subset
    params: Mapping[str, Value]
    training: Training | None = None
    prepared: str | None = None
    """The key of its prepared value, if the fleet has `prepare`."""
    seed: int = 0
    starts: Sequence[StoredProposal] = ()
    """The warm starts, if it begins with a sweep."""
    to_forecast: ToForecast | None = None
    own: WinnerRecord | None = None
    """The model that the batch has trained for it in an earlier visit."""
    to_check: ChosenRows | None = None
    """The rows that the fleet's custom check is to be given first."""
    until: float | None = None
    """When a deadline stops its sweep or its refit, in seconds since the epoch."""
    forecast_by: str | None = None
    """The model whose forecast the batch has made already."""

    def is_out_of_time(self) -> bool:
        return self.until is not None and time.time() >= self.until


@dataclass(frozen=True)
class ForecastRows:
    """What `predict` gave, as an Arrow stream. `model` is None if it came from `fallback`."""

    model: str | None
    count: int
    content: bytes = field(repr=False)
    measures: Measures | None = None


@dataclass(frozen=True)
class Forecasted:
    """What came of a forecast, with the id and the training code of its model."""

    model: str | None
    code: str | None
    rows: ForecastRows | Failure

    @property
    def size(self) -> int:
        return len(self.rows.content) if isinstance(self.rows, ForecastRows) else 0


@dataclass
class VisitResult:
    """Whatever is neither among the `tasks` nor a `failure` was cut short or not begun, and can be run again."""

    tasks: list[tuple[Run, AttemptResult | Verdict]] = field(default_factory=list)
    failure: Failure | None = None
    """What ended the training, if no trial is to blame."""
    forecast: Forecasted | None = None
    is_checked: bool = False
    objection: Failure | None = None
    """What the custom check raised."""
    faults: list[InfrastructureFault] = field(default_factory=list)
    scored: int = 0
    """After a fault, how many trials of the attempt have a score."""
    warnings: list[str] = field(default_factory=list)
    snapshot_missing: bool = False
    is_out_of_time: bool = False
    """Whether the visit's `until` came before its sweep or its refit had ended."""
    trial_seconds: float = 0
    steps: dict[Step, float] = field(default_factory=dict)
    """The seconds that each step took, however it ended."""

    @property
    def staging_seconds(self) -> float:
        return self.steps.get("staging", 0)

    @contextmanager
    def timing(self, step: Step) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self.steps[step] = self.steps.get(step, 0) + time.monotonic() - began


@dataclass(frozen=True)
class BlockResult:
    """`visits` are by position. The block's other subsets were not begun, but for one that is `going_on`."""

    visits: Mapping[int, VisitResult] = field(default_factory=dict)
    going_on: int | None = None
    cached: frozenset[str] = frozenset()
    """The checksums of the snapshots that are now on the lane's node."""
    runner_spent: bool = False

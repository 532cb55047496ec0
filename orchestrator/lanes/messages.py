"""What a batch and its lanes tell each other."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

from sweepfleet.base.values import Scalar, Value
from sweepfleet.cache.snapshots import Snapshot
from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.lanes import watchdog
from sweepfleet.orchestrator.lanes.faults import InfrastructureFault
from sweepfleet.orchestrator.lanes.shipping import Code
from sweepfleet.orchestrator.records.models import Checkpoint, Failure, Mode, WinnerRecord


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
    held_out: WinnerRecord | None = None
    """For a final fit, the winner whose config and score it takes."""
    saved: Checkpoint | None = None
    """What `prepare` gave to `data.save`. The lane fills it in."""


@dataclass(frozen=True)
class LaneConfig:
    """All that a lane needs for any task of one batch. The user's objects come pickled, by who needs them."""

    batch: str
    store: Store
    node_dir: Path | None
    node_cache: int | None
    runtime_env: Mapping[str, Any]
    code: Code
    for_driver: bytes
    for_hosts: bytes
    prepare_timeout: float | None = None
    forced_by: str | None = None
    """With --force, the batch's id: a value that another batch prepared is made again."""
    idle_seconds: float = field(default_factory=lambda: watchdog.IDLE_SECONDS)
    """How long a call that has no timeout may be idle."""


@dataclass(frozen=True)
class StoredRows:
    """A subset's data in the store. `prepared` is the key of its prepared value, if the fleet has `prepare`."""

    subset: Mapping[str, Value]
    snapshot: Snapshot
    prepared: str | None
    params: Mapping[str, Value] = field(default_factory=dict)
    tables: Mapping[str, Snapshot] = field(default_factory=dict)


@dataclass(frozen=True)
class ForecastRows:
    """What `predict` gave, as an Arrow stream. `model` is None if it came from `fallback`."""

    model: str | None
    count: int
    content: bytes = field(repr=False)


@dataclass
class TaskResult:
    """With neither `value` nor `failure`, the task was cut short and can be run again."""

    value: Any = None
    failure: Failure | None = None
    faults: list[InfrastructureFault] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    snapshot_missing: bool = False
    staging_seconds: float = 0
    trial_seconds: float = 0
    cached: frozenset[str] = frozenset()
    """The checksums of the snapshots that are now on the lane's node."""
    driver_spent: bool = False

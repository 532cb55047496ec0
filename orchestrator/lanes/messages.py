"""What the batch, a lane's driver and its hosts tell each other."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from sweepfleet.base.errors import did_you_mean
from sweepfleet.base.values import Value
from sweepfleet.cache.snapshots import Snapshot
from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.fleet.project import user_traceback
from sweepfleet.orchestrator.lanes.shipping import Code
from sweepfleet.orchestrator.records.attempts import Attempt
from sweepfleet.orchestrator.records.models import Failure, Mode, StopReason, StoredProposal

Shortage = Literal["memory", "gpu"]


@dataclass(frozen=True)
class Rules:
    """How a fleet's sweeps are run and scored."""

    fleet: str
    metric: str
    mode: Mode
    trials: int
    patience: int | None
    trial_timeout: float | None
    checkpoint_every: float


@dataclass(frozen=True)
class LaneConfig:
    """All that a lane needs for any sweep of one batch. The user's objects come pickled, by who needs them."""

    batch: str
    rules: Rules
    store: Store
    node_dir: Path | None
    node_cache: int | None
    runtime_env: Mapping[str, Any]
    code: Code
    for_driver: bytes
    for_hosts: bytes


@dataclass(frozen=True)
class Rows:
    """A subset's data in the store. `prepared` is the key of its prepared value, if the fleet has `prepare`."""

    subset: Mapping[str, Value]
    snapshot: Snapshot
    prepared: str | None


@dataclass(frozen=True)
class Job:
    """One stay of a sweep on a lane. `can_grow` names what a node has more of, should a trial run out."""

    label: str
    rows: Rows
    attempt: Attempt
    starts: Sequence[StoredProposal]
    seed: int
    can_grow: frozenset[Shortage]


@dataclass(frozen=True)
class InfrastructureFault:
    """A fault of the machine, which is worth another try."""

    failure: Failure
    shortage: Shortage | None = None

    def with_log(self, log: str | None) -> "InfrastructureFault":
        return InfrastructureFault(self.failure.with_log(log), self.shortage)


@dataclass
class Report:
    """How a stay ended. With neither `ending` nor `failure`, the sweep goes back in the queue."""

    ending: StopReason | None = None
    failure: Failure | None = None
    losses: list[InfrastructureFault] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    snapshot_missing: bool = False
    staging_seconds: float = 0
    trial_seconds: float = 0
    cached: frozenset[str] = frozenset()
    driver_spent: bool = False


@dataclass(frozen=True)
class Fault:
    """An exception in the user's code."""

    failure: Failure
    shortage: Shortage | None

    @classmethod
    def of(cls, error: BaseException) -> "Fault":
        kind, message = type(error).__name__, str(error)
        shortage: Shortage | None = None
        if isinstance(error, MemoryError) or "DefaultCPUAllocator: can't allocate memory" in message:
            shortage = "memory"
        elif "CUDA out of memory" in message:
            shortage = "gpu"
        elif message.startswith("No trial resources are available"):
            # Tune's own advice is a setting that a fleet does not have.
            message = f'{message.partition(". ")[0]}. Declare it: Resources(actors_per_trial=[{{"cpu": 1}}]).'
        return cls(Failure.of(kind, message, user_traceback(error)), shortage)


@dataclass(frozen=True)
class Resume:
    """Where a trial goes on from."""

    checkpoint: Path
    reports: int
    seconds: float
    score: float | None


@dataclass(frozen=True)
class Step:
    """One result of a trial, with the checkpoint that came with it."""

    result: dict[str, Any]
    score: float | None = None
    checkpoint: Path | None = None


def finite(value: Any) -> float | None:
    """The one gate that turns away NaN, infinity and whatever is no number."""
    if getattr(value, "size", None) == 1:
        value = value.item()
    return float(value) if isinstance(value, numbers.Real) and math.isfinite(value) else None


def lack_of_score(metric: str, last_report: Mapping[str, Any] | None) -> Failure:
    """Say why a trial that raised nothing has no score."""
    if last_report is None:
        why = f'the trial reported nothing. Call tune.report({{"{metric}": value}}).'
    elif metric not in last_report:
        names = sorted(map(str, last_report))
        why = f'the metric "{metric}" was never reported, only: {", ".join(names)}.{did_you_mean(metric, names)}'
    else:
        why = f'"{metric}" was never a finite number; its last value was {last_report[metric]!r:.40}.'
    return Failure.of("No score", why)

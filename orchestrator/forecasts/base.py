"""What goes into a target, what comes of it, and how it fails."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import pyarrow as pa

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.values import Value

MODEL_ID = "model_id"
RUN_DATE = "run_date"

# A subset's keys with the batch's params. A forecast replaces the rows that have its labels.
Labels: TypeAlias = Mapping[str, Value]


class TargetError(SweepfleetError):
    """The target as a whole cannot be written."""


class UnfitError(SweepfleetError):
    """One forecast does not fit the target."""


class ChangedError(Exception):
    """The target has changed since it was read, so what was decided on it must be decided again."""


@dataclass(frozen=True, eq=False)
class Forecast:
    """One subset's rows, in the user's columns."""

    keys: Mapping[str, Value]
    params: Mapping[str, Value]
    model: str | None
    """None if the rows came from `fallback`."""
    rows: pa.Table
    as_of: float = 0
    """When the source's rows behind it were known to be the newest."""

    @property
    def labels(self) -> Labels:
        return {**self.keys, **self.params}


class Outcome(NamedTuple):
    """A forecast was written, unless it was refused with an `error` or the earlier rows were `kept` for a reason."""

    error: str | None = None
    kept: str | None = None

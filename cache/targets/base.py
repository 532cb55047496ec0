"""What every target offers, and how it fails."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeAlias

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.values import Value

if TYPE_CHECKING:
    import pyarrow as pa

MODEL_ID = "model_id"

# A subset's keys with the batch's params. A forecast replaces the rows that have its labels.
Labels: TypeAlias = Mapping[str, Value]


class TargetError(SweepfleetError):
    """The target as a whole cannot be written."""


class UnfitError(SweepfleetError):
    """One forecast does not fit the target."""


@dataclass(frozen=True)
class Forecast:
    """One subset's rows, in the user's columns. `model` is None if they came from `fallback`."""

    keys: Mapping[str, Value]
    params: Mapping[str, Value]
    model: str | None
    rows: pa.Table

    @property
    def labels(self) -> Labels:
        return {**self.keys, **self.params}


class Target(Protocol):
    """Where forecasts go. One thread at a time may use it. Its `name` is absolute, and holds no secret."""

    name: str

    def check(self, labels: Sequence[Labels]) -> None:
        """Try to write, and settle the labels' types over all subsets. It comes once, before `replace`."""

    def replace(self, forecasts: Sequence[Forecast]) -> list[str | None]:
        """Write each forecast in place of its earlier rows. Gives None for each, or why its earlier rows stay."""

    def close(self) -> None: ...

"""What a fleet's rows and forecasts must pass before anything is promoted or written."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sweepfleet.base.errors import SweepfleetError


@dataclass(frozen=True, kw_only=True)
class Checks:
    """The checks on a night's rows and forecasts. `None` switches one off. Changing them trains nothing.

    Args:
        rows: Stop the batch if the median subset's rows, or a column's mean, have changed by over this factor.
        coverage: Stop the batch if under this share of the subsets that last had rows have some now.
        late: Object if no subset has new rows, after seven run dates on which most had.
        forecast: Keep back a forecast that is over this factor times its last seven, or is empty, NaN or infinite.
        custom: `custom(data)` raises if a subset's rows are bad. That subset is neither trained nor predicted.
    """

    rows: float | None = 1.5
    coverage: float | None = 0.5
    late: bool | None = True
    forecast: float | None = 100
    custom: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        self._require("rows", _is_within(self.rows, 1, math.inf), "a factor above 1, such as 1.5")
        self._require("coverage", _is_within(self.coverage, 0, 1), "a share above 0 and up to 1, such as 0.5")
        self._require("late", isinstance(self.late, bool), "True")
        self._require("forecast", _is_within(self.forecast, 1, math.inf), "a factor above 1, such as 100")
        self._require("custom", _takes_data(self.custom), "a function custom(data)")

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds and (value := getattr(self, name)) is not None:
            raise SweepfleetError(f"In Checks, {name} is {value!r:.80}. It must be {wanted}, or None to switch it off.")


def _is_within(value: object, above: float, up_to: float) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and above < value <= up_to


def _takes_data(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None)
    except (TypeError, ValueError):
        return False
    return True

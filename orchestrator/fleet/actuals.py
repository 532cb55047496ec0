"""What really happened, as a fleet's user declares it."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.units import parse_duration

FIGURES = ("rows", "unscored", "mae", "rmse", "wape", "bias", "baseline_mae", "skill")
GROUPINGS = ("subset", "horizon", "run_date", "model")


@dataclass(frozen=True)
class Actuals:
    """The true values that a fleet's forecasts are scored against.

    Args:
        query: SQL that gives every subset's true values, with the key columns. It may bind params.
        on: The column, or columns, that match a forecast's row to its actual, besides the subset's keys.
        value: The query's column with the true value.
        forecast: The column of `predict` that forecasts it, if that has another name.
        season: The baseline repeats the value of this long before.
        quantiles: More columns of `predict`, with their levels, such as {"p10": 0.1}.
    """

    query: str
    _: KW_ONLY
    on: str | Sequence[str]
    value: str
    forecast: str | None = None
    season: str | timedelta = "7d"
    quantiles: Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        self._require("query", _is_text(self.query), "SQL that gives every subset's true values")
        on = [self.on] if isinstance(self.on, str) else self.on
        are_names = isinstance(on, list | tuple) and on and all(map(_is_text, on))
        self._require("on", are_names, 'a column or a list of them, such as "day" or ["product", "day"]')
        self._require("value", _is_text(self.value), 'the name of a column, such as "units"')
        self._require("forecast", self.forecast is None or _is_text(self.forecast), "the name of a column")
        self._require("value", self.value.lower() not in map(str.lower, on), "a column that is not in `on`")
        has_unit = isinstance(self.season, timedelta) or str(self.season).strip()[-1:].isalpha()
        self._require("season", has_unit and parse_duration(self.season, "season") >= 1, 'a duration, such as "7d"')
        levels = {} if self.quantiles is None else self.quantiles
        are_levels = isinstance(levels, Mapping) and all(
            _is_text(name) and isinstance(level, float) and 0 < level < 1 for name, level in levels.items()
        )
        self._require("quantiles", are_levels, 'a dict of columns with levels between 0 and 1, such as {"p10": 0.1}')
        taken = (*FIGURES, *GROUPINGS)
        self._require("quantiles", set(levels).isdisjoint(taken), f"without the names {', '.join(taken)}")

    def _require(self, argument: str, holds: object, wanted: str) -> None:
        if not holds:
            raise SweepfleetError(f"In sf.Actuals, {argument} is {getattr(self, argument)!r:.80}. It must be {wanted}.")


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())

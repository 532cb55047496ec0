"""The check on one subset's forecast. It is measured where it is made, and judged by the batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import date

import numpy as np
import pyarrow as pa

from sweepfleet.base.units import counted
from sweepfleet.cache.rows.profile import as_floats, is_numeric
from sweepfleet.orchestrator.journal.norms import UsualForecast
from sweepfleet.orchestrator.journal.objections import figure

FORECASTS_KEPT = 7


@dataclass(frozen=True)
class Measures:
    rows: int
    means: dict[str, float] = field(default_factory=dict)
    """Each numeric column's mean absolute value, over its finite values."""
    not_finite: str | None = None
    """Says where the forecast has an infinity, or rows without a number."""
    with_gaps: tuple[str, ...] = ()
    """The numeric columns that have a NaN or a null, and those that have nothing but nulls."""
    has_floats: bool = False


def measure(forecast: pa.Table, given: Callable[[], pa.Table]) -> Measures:
    """`given` reads the rows that the forecast was made from. It is called only if the forecast has gaps."""
    if len(set(forecast.column_names)) < forecast.num_columns:
        # The target refuses these, and says why.
        return Measures(len(forecast))
    means, gaps, infinite, blank = {}, {}, list[str](), []
    for name, column in zip(forecast.column_names, forecast.columns, strict=True):
        if pa.types.is_null(column.type):
            blank.append(name)
        elif is_numeric(column.type) and len(column):
            values = np.abs(as_floats(column), dtype=np.float64)
            if not (is_finite := np.isfinite(values)).all():
                infinite += [name] if np.isinf(values).any() else []
                gaps[name], values = np.isnan(values), values[is_finite]
            means[name] = float(f"{(values / len(values)).sum():.6g}")
    not_finite = f'has an infinity in "{infinite[0]}"' if infinite else None
    floats = [each.name for each in forecast.schema if pa.types.is_floating(each.type)]
    if not gaps.keys().isdisjoint(floats) and not not_finite:
        rows = given()
        made = [name for name in floats if not _is_copied(forecast, rows, name)]
        if made and gaps.keys() >= set(made) and (count := int(np.all([gaps[name] for name in made], axis=0).sum())):
            not_finite = f'has NaN or null in "{made[0]}", in {count:,} of {counted(len(forecast), "row")}'
    return Measures(len(forecast), means, not_finite, (*gaps, *blank), bool(floats))


def not_a_forecast(found: Measures, usual: Sequence[UsualForecast], scored: str | None) -> str | None:
    """Say what makes a forecast useless, so that --accept does not pass it. The column `scored` may have no gap."""
    if found.rows and (
        gap := next((name for name in found.with_gaps if scored and name.lower() == scored.lower()), None)
    ):
        return found.not_finite or f'has NaN or null in "{gap}"'
    # A list of nothing but None has no type, so only the earlier forecasts can tell that it stands for numbers.
    lost = [name for name in found.with_gaps if name not in found.means and usual and name in usual[-1].means]
    return f'has only nulls in "{lost[0]}"' if lost and found.rows and not found.has_floats else found.not_finite


def unusual(found: Measures, usual: Sequence[UsualForecast], limit: float) -> str | None:
    if not found.rows:
        return "has no rows"
    largest = {name: max((each.means.get(name, 0) for each in usual), default=0) for name in found.means}
    factor, name = max(((found.means[name] / size, name) for name, size in largest.items() if size), default=(0, ""))
    if factor <= limit:
        return None
    sizes = f"{figure(found.means[name])} against {figure(largest[name])}"
    return f'has a mean of "{name}" that is {figure(factor)} times the largest of its last forecasts ({sizes})'


def with_forecast(usual: Sequence[UsualForecast], day: date, found: Measures) -> tuple[UsualForecast, ...]:
    """A forecast takes the place of an earlier one for its run date, as it does in the target."""
    return (*(each for each in usual if each.day != day), UsualForecast(day, found.means))[-FORECASTS_KEPT:]


def _is_copied(forecast: pa.Table, given: pa.Table, name: str) -> bool:
    """A price that `predict` passes on from its rows must not hide that the forecast beside it is NaN."""
    if given.column_names.count(name) != 1 or not is_numeric(given[name].type):
        return False
    values, source = (as_floats(table[name]).astype(np.float64) for table in (forecast, given))
    is_gap = np.isnan(values)
    gaps_were_given = not is_gap.any() or np.isnan(source).any()
    return bool(not is_gap.all() and gaps_were_given and np.isin(values[~is_gap], source).all())

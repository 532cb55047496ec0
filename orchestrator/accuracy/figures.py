"""Turns a fleet's sums into figures, and compares its forecasts with another fleet's. It needs only the store."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date, timedelta
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.units import parse_duration
from sweepfleet.orchestrator.accuracy.database import Database, database
from sweepfleet.orchestrator.accuracy.ledger import STANDING_DAYS, Ledger, LedgerIndex, Loser, Standing, quantile_column
from sweepfleet.orchestrator.accuracy.sums import load_forecasts, load_sums, lost_sums
from sweepfleet.orchestrator.accuracy.tables import ACTUALS
from sweepfleet.orchestrator.fleet.actuals import FIGURES, GROUPINGS

_RESAMPLES = 2000
_DAYS_AT_ONCE = 4
_RATIOS = {
    "mae": "sum(absolute_error) / sum(scored)",
    "rmse": "sqrt(sum(squared_error) / sum(scored))",
    "wape": "sum(absolute_error) / sum(absolute_actual)",
    "bias": "sum(error) / sum(scored)",
    "baseline_mae": "sum(baseline_error) / sum(paired)",
    "skill": "1 - sum(paired_error) / sum(baseline_error)",
}


@dataclass(frozen=True)
class Accuracy:
    """The errors of a fleet's forecasts, as they were issued. A figure that cannot be worked out is None."""

    fleet: str
    by: str
    total: dict[str, Any]
    against: list[dict[str, Any]]
    quantiles: dict[str, float]
    warnings: list[str]
    _groups: pa.Table = field(repr=False)

    @cached_property
    def groups(self) -> list[dict[str, Any]]:
        groups = self._groups.to_pylist()
        if self.by == "subset":
            groups = [each | {"subset": json.loads(each["subset"])} for each in groups]
            groups.sort(key=lambda each: [(type(value).__name__, value) for value in each["subset"].values()])
        return list(groups)

    def table(self) -> pa.Table:
        """One row per group. By subset, it has a column for each key."""
        if self.by != "subset":
            return self._groups
        keys = dict.fromkeys(name for each in self.groups for name in each["subset"])
        figures = pa.Table.from_pylist(self.groups, self._groups.drop_columns("subset").schema)
        for place, name in enumerate(keys):
            values = [each["subset"].get(name) for each in self.groups]
            if len({type(value) for value in values if value is not None}) > 1:
                values = [value if value is None else str(value) for value in values]
            figures = figures.add_column(place, f"subset.{name}" if name in self.total else name, pa.array(values))
        return figures

    def to_json(self) -> dict[str, Any]:
        groups = self.groups
        if self.by == "run_date":
            groups = [each | {"run_date": each["run_date"].isoformat()} for each in groups]
        return {
            "fleet": self.fleet,
            "total": self.total,
            "groups": groups,
            "against": self.against,
            "warnings": self.warnings,
        }


def check_view(by: str, last: str | timedelta | None) -> timedelta | None:
    """Refuse a bad `by` or `last`, and give the latter as a time span."""
    if by not in GROUPINGS:
        raise SweepfleetError(f"by is {by!r:.80}. It must be one of {', '.join(GROUPINGS)}.")
    return None if last is None else whole_days(last, "last")


def whole_days(duration: str | timedelta, what: str) -> timedelta:
    days, rest = divmod(parse_duration(duration, what), 86400)
    if rest or not days:
        raise SweepfleetError(f'{what} is {duration!r}. It must be a whole number of days, such as "7d".')
    return timedelta(min(days, timedelta.max.days))


def accuracy_of(
    ledger: Ledger, *, by: str = "subset", last: str | timedelta | None = None, against: Sequence[Ledger] = ()
) -> Accuracy:
    span, index = check_view(by, last), ledger.required_index()
    days = _last_days(index, span)
    if by == "horizon" and index.matching.time is None:
        raise SweepfleetError(f'"{ledger.fleet}" has no horizons, since no column in its `on` is a date or a time.')
    with database(ledger.store) as db:
        _choose(db, ledger, index, days)
        # The sums by horizon are far fewer than those by subset.
        rows = f"from chosen where is_by_horizon = {by in ('horizon', 'run_date')}"
        groups = db.table(f"select {by}, {_figures(index)} {rows} group by {by} order by {by}")
        groups = groups.rename_columns([by, *FIGURES, *index.quantiles])
        total = _total(db, index)
        compared = [_compare(db, ledger, index, days, other) for other in against]
    warnings = [
        f'The last scoring of "{each.fleet}" failed. {standing.error}'
        for each in (ledger, *against)
        if (standing := each.standing()) and standing.error
    ]
    return Accuracy(ledger.fleet, by, total, compared, index.quantiles, warnings, groups)


def standing_of(db: Database, ledger: Ledger, index: LedgerIndex) -> Standing:
    _choose(db, ledger, index, _last_days(index, timedelta(STANDING_DAYS)))
    losing = db.rows(
        f"select subset, {_finite(_RATIOS['skill'])} as skill from chosen where not is_by_horizon group by subset "
        # A forecast that repeats the baseline differs from it only by rounding, and has not lost.
        "having sum(paired_error) > sum(baseline_error) + 1e-6 * sum(absolute_actual) "
        "order by skill nulls first, subset"
    )
    losers = tuple(Loser(subset=json.loads(subset), skill=skill) for subset, skill in losing)
    return Standing(**_total(db, index), until=index.newest_scored, losing=losers)


def _last_days(index: LedgerIndex, span: timedelta | None) -> list[date]:
    newest = index.newest_scored
    return sorted(day for day in index.days if span is None or newest is None or newest - day < span)


def _choose(db: Database, ledger: Ledger, index: LedgerIndex, days: Sequence[date]) -> None:
    """Make the view `chosen`, of these days' sums."""
    if load_sums(db, ledger, index, days) and not any(each.is_stale for each in index.days.values()):
        raise lost_sums(ledger)
    db.run(f"create or replace view chosen as from sums where run_date >= '{min(days, default=date.min)}'")


def _total(db: Database, index: LedgerIndex) -> dict[str, Any]:
    (figures,) = db.rows(f"select {_figures(index)} from chosen where is_by_horizon")
    return dict(zip((*FIGURES, *index.quantiles), figures, strict=True))


def _figures(index: LedgerIndex) -> str:
    shares = (f"sum({column}_below) / sum({column}_rows)" for column in map(quantile_column, index.quantiles))
    counts = (f"coalesce(sum({name}), 0)::bigint" for name in ("scored", "unscored"))
    return ", ".join([*counts, *map(_finite, (*_RATIOS.values(), *shares))])


def _finite(sql: str) -> str:
    return f"case when isfinite({sql}) then {sql} end"


def _compare(db: Database, ledger: Ledger, index: LedgerIndex, days: Sequence[date], other: Ledger) -> dict[str, Any]:
    """Both fleets are held to this one's actuals."""
    theirs = other.required_index()
    own_columns, their_columns = (", ".join(each.matching.series) or "none" for each in (index, theirs))
    if index.matching.series != theirs.matching.series or bool(index.matching.time) != bool(theirs.matching.time):
        raise SweepfleetError(
            f'"{ledger.fleet}" matches its rows by ({own_columns}) and {index.matching.time or "no time"}, but '
            f'"{other.fleet}" by ({their_columns}) and {theirs.matching.time or "no time"}. To compare them, each '
            "must have the other's columns among its keys or in `on`."
        )
    db.load("stored", [ledger.actuals_path(index)], ACTUALS)
    db.run("create or replace table actuals as from stored order by moment")
    shared, errors = [day for day in days if day in theirs.days], []
    ids = "series, moment" if index.matching.time else "series"
    for start in range(0, len(shared), _DAYS_AT_ONCE):
        load_forecasts(db, "own", ledger, index, some := shared[start : start + _DAYS_AT_ONCE])
        last = max(index.days[day].reaches or day for day in some)
        reached = f"where moment >= '{some[0]}' and moment < date '{last}' + 1" if index.matching.time else ""
        load_forecasts(db, "theirs", other, theirs, some)
        errors += db.rows(
            f"""
            select run_date, count(*), sum(abs(own.forecast - actual)), sum(abs(theirs.forecast - actual))
            from own join (from actuals {reached}) using ({ids}) join theirs using (run_date, {ids})
            where own.forecast + theirs.forecast + actual is not null group by run_date order by run_date
            """
        )
    rows, own, rival = np.array([each[1:] for each in errors], float).reshape(-1, 3).T
    low, high = _interval(own, rival)
    figures = {"mae": _ratio(rival.sum(), rows.sum()), "own_mae": _ratio(own.sum(), rows.sum())}
    skill = _ratio(rival.sum() - own.sum(), rival.sum())
    counts = {"rows": int(rows.sum()), "run_dates": len(rows)}
    return {"fleet": other.fleet, **counts, **figures, "skill": skill, "low": low, "high": high}


def _interval(own: np.ndarray, rival: np.ndarray) -> tuple[float | None, float | None]:
    """Bound the skill at 95%, by resampling run dates. The rows of one date err together, so they go together."""
    if len(own) < 2:
        return None, None
    random = np.random.default_rng(0)
    draws = (random.integers(len(own), size=len(own)) for _ in range(_RESAMPLES))
    with np.errstate(divide="ignore", invalid="ignore"):
        skills = np.array([1 - own[drawn].sum() / rival[drawn].sum() for drawn in draws])
    # Where neither made any error, neither is the better.
    low, high = np.quantile(np.where(np.isnan(skills), 0, skills), [0.025, 0.975], method="nearest")
    return _ratio(low, 1), _ratio(high, 1)


def _ratio(top: float, bottom: float) -> float | None:
    return float(top / bottom) if bottom and np.isfinite(top / bottom) else None

"""What the report takes from the ledger: errors by run date, horizon and subset, and forecasts beside their actuals."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any

import pyarrow as pa

from sweepfleet.base.values import Scalar
from sweepfleet.orchestrator.accuracy.database import database
from sweepfleet.orchestrator.accuracy.figures import accuracy_of
from sweepfleet.orchestrator.accuracy.ledger import STANDING_DAYS, Ledger, LedgerIndex
from sweepfleet.orchestrator.accuracy.sums import load_forecasts
from sweepfleet.orchestrator.accuracy.tables import ACTUALS
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.nights import NIGHTS_KEPT
from sweepfleet.orchestrator.results.status import FleetStatus

DAYS_SHOWN = 365
MOST_POINTS = 600_000

_MOST_POINTS_OF_A_SUBSET = 2_000
_FEWEST_POINTS_OF_A_SUBSET = 14
# A subset of several series gets their sum. Where only some have an actual, the forecast is summed over those.
_POINTS = """
create table points as
with dated as not materialized (select * replace (coalesce(moment, run_date) as moment) from forecasts),
last_issued as materialized (
    from dated semi join (select subset, moment, max(run_date) as run_date from dated group by all)
    using (subset, moment, run_date)
),
recent as materialized (from actuals where moment is null or moment >= $since),
forecast as (
    select subset, last_issued.moment, any_value(model) as model, sum(actual) as actual, count(*) as series,
        coalesce(sum(forecast) filter (actual is not null), sum(forecast)) as forecast
    from last_issued left join recent using ({matching}) group by all
),
unforecast as (
    select subset, moment, sum(actual) as actual
    from recent join (select distinct subset, series from last_issued) using (series)
    anti join forecast using (subset, moment)
    where moment <= (select max(moment) from forecast) and actual is not null group by all
)
select *, row_number() over (partition by subset order by abs(epoch(moment) - epoch($newest::date)), moment) as nearness
from (from forecast union all by name from unforecast)
"""
_BY_SUBSET = """
select subset, max(series) as series, list(epoch(moment)::bigint order by moment) as moments,
    {lists}
from points where nearness <= {most} group by subset order by subset
"""


@dataclass(frozen=True)
class SubsetAccuracy:
    """`figures` are those of `accuracy --last 28d`. `points` has a list for each column of the subset's plot."""

    figures: Mapping[str, Any]
    points: Mapping[str, Any] | None
    is_losing: bool


class FleetAccuracy:
    """`points_kept` is how many points each plot may have, if some had more."""

    def __init__(self, ledger: Ledger, index: LedgerIndex, status: FleetStatus) -> None:
        # A forecast that was dated in the future by mistake would stretch every plot until then.
        latest = status.night.run_date + timedelta(1) if status.night else date.max
        days = sorted([day for day in index.days if day <= latest] or index.days)[-NIGHTS_KEPT:]
        self.value, self.newest = index.matching.value, days[-1]
        by_date = accuracy_of(ledger, by="run_date", last=timedelta(DAYS_SHOWN)).groups
        self.run_dates = [each for each in by_date if each["rows"]]
        self.has_earlier_dates = bool(by_date) and min(index.days) < by_date[0]["run_date"]
        recent = timedelta(STANDING_DAYS)
        by_horizon = accuracy_of(ledger, by="horizon", last=recent).groups if index.matching.time else []
        self.horizons = [each for each in by_horizon if each["rows"]]
        self._keys = sorted({tuple(each.subset) for each in status.subsets}, key=len, reverse=True)
        groups = accuracy_of(ledger, by="subset", last=recent).groups
        # Each value of a param that the actuals query binds is scored apart. The one with most rows stands for all.
        groups.sort(key=lambda each: each["rows"])
        self._figures = {self._subset(each["subset"]).id: each for each in groups}
        self._losing = {self._subset(each.subset).id for each in status.accuracy.losing} if status.accuracy else set()
        self._points, self.points_kept = _read_points(ledger, index, days, len(groups))
        names = map(json.loads, self._points["subset"].to_pylist())
        self._rows = {Subset(name).id: row for row, name in enumerate(names)}

    def to_json(self) -> dict[str, Any]:
        return {"value": self.value, "newest": self.newest, "runDates": self.run_dates, "horizons": self.horizons}

    def label_of(self, scored: Mapping[str, Scalar]) -> str:
        return self._subset(scored).label

    def of(self, subset: str) -> SubsetAccuracy | None:
        if (figures := self._figures.get(subset)) is None:
            return None
        row = self._rows.get(Subset(figures["subset"]).id)
        points = None if row is None else self._points.slice(row, 1).to_pylist()[0]
        return SubsetAccuracy(figures, points, subset in self._losing)

    def _subset(self, scored: Mapping[str, Scalar]) -> Subset:
        """The ledger names a subset by its keys and by the params that the actuals query binds."""
        keys = next((each for each in self._keys if scored.keys() >= set(each)), scored)
        return Subset({name: scored[name] for name in keys})


def _read_points(ledger: Ledger, index: LedgerIndex, days: list[date], subsets: int) -> tuple[pa.Table, int | None]:
    """For each moment, give the forecast that was issued last. The points nearest to the newest run date are kept."""
    most = max(_FEWEST_POINTS_OF_A_SUBSET, min(_MOST_POINTS_OF_A_SUBSET, MOST_POINTS // max(1, subsets)))
    lists = ", ".join(f"list({name} order by moment) as {name}s" for name in ("forecast", "actual", "model"))
    with database(ledger.store) as db:
        load_forecasts(db, "forecasts", ledger, index, days)
        db.load("actuals", [ledger.actuals_path(index)], ACTUALS)
        since = min(days[0], days[-1] - timedelta(STANDING_DAYS))
        db.run(
            _POINTS.format(matching="series, moment" if index.matching.time else "series"), since=since, newest=days[-1]
        )
        is_cut = db.rows("from points where nearness > $most limit 1", most=most)
        return db.table(_BY_SUBSET.format(lists=lists, most=most)), most if is_cut else None

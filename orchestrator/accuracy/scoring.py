"""Brings a fleet's ledger up to date: it takes new actuals and forecasts, and sums the run dates that those touch."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import groupby

import pyarrow as pa

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.units import parse_duration
from sweepfleet.base.values import Value
from sweepfleet.orchestrator.accuracy.database import Database
from sweepfleet.orchestrator.accuracy.figures import standing_of
from sweepfleet.orchestrator.accuracy.ledger import IssuedDay, Ledger, LedgerIndex, Matching, Standing
from sweepfleet.orchestrator.accuracy.sums import load_forecasts, sum_month
from sweepfleet.orchestrator.accuracy.tables import ACTUALS, UserTable, actuals_table, forecasts_table, row_label, spelt
from sweepfleet.orchestrator.fleet.actuals import Actuals

# A shop may be closed for a day or two. On more dates than this without a match, the two sides date their rows unalike.
_DATES_WITHOUT_A_MATCH = 3

# The query has the last word on a series from its first row to its last. So it may give only a recent window.
_RETAINED = """
create table retained as
select stored.* from stored
left join (select series, min(moment) as first, max(moment) as last from fresh group by series) spans using (series)
where spans.series is null or moment not between first and last
"""
_FIRST_CHANGE = """
with before as (select moment, sum(hash(series, actual)) as digest from stored group by moment),
after as (select moment, sum(hash(series, actual)) as digest from actuals group by moment)
select count(*), min(moment)::date from ((from before except from after) union all (from after except from before))
"""
# A subset has one forecast for a run date: that with the fleet's own params if there is one, and then the last read.
_CHOSEN_FORECASTS = """
create or replace table issued as
with candidates as (
    select * exclude (is_own), $day as run_date, 3 * is_usual::int + 1 + is_own::int as preference
    from arrived where moment is null or moment >= $day
    union all by name select *, 3 * is_usual::int as preference from earlier
)
select * exclude (preference) from candidates
semi join (select subset, max(preference) as preference from candidates group by subset) using (subset, preference)
"""


class DuplicatesError(SweepfleetError):
    """Two rows would match the same one. If they are forecasts, other run dates can still be scored."""


@dataclass(frozen=True)
class Labelling:
    """What a fleet's forecasts carry besides their own columns."""

    keys: Sequence[str]
    defaults: Mapping[str, Value]
    """The fleet's own params, but for dates, which change from night to night."""
    params: Mapping[str, Value]
    """This batch's, but for run_date."""
    bound: Sequence[str]
    """Those that the actuals query binds, but for dates. Each value has its own actuals, so they count as keys."""


class Scoring:
    """Give it the actuals, then each run date's forecasts that it `wants`, and `finish`. Hold the ledger's lease."""

    def __init__(self, db: Database, ledger: Ledger, declared: Actuals, labels: Labelling, actuals: pa.Table) -> None:
        self._db, self._ledger, self._labels = db, ledger, labels
        rows = UserTable(actuals, "the actuals query", "Select the subsets' keys, the columns in `on` and the value.")
        on = [declared.on] if isinstance(declared.on, str) else declared.on
        times = [name.lower() for name in on if rows.is_time(name)]
        self._keys = [*labels.keys, *labels.bound]
        series = {name.lower() for name in (*self._keys, *on)} - set(times[:1])
        matching = Matching(series=tuple(sorted(series)), time=next(iter(times), None), value=declared.value.lower())
        bound = {name.lower(): labels.params[name] for name in labels.bound}
        db.add("given", actuals_table(rows, matching, bound))
        db.run(f"create view fresh as from given {'where moment is not null' * bool(times)}")
        self._refuse_duplicates(
            matching, "fresh", "The actuals query gives", "Sum them with GROUP BY, or add a column to `on`."
        )
        self._given_keys = rows.as_json(sorted(map(str.lower, self._keys)), spelt, bound).unique()

        self._saved = saved = ledger.index_for(matching)
        settings = {
            "forecast": (declared.forecast or declared.value).lower(),
            "quantiles": dict(declared.quantiles or {}),
            "season": parse_duration(declared.season, "season"),
        }
        self._index = saved.model_copy(update=settings)
        self._is_redefined, self._days = self._index != saved, dict(saved.days)
        self._was_read = {} if self._is_redefined else {target: set(days) for target, days in saved.read.items()}
        self._read = defaultdict(set, {target: set(days) for target, days in self._was_read.items()})
        db.load("stored", [ledger.actuals_path(saved)], ACTUALS)
        db.run(_RETAINED)
        db.run("create view actuals as from fresh union all from retained")
        ((self._changes, first),) = db.rows(_FIRST_CHANGE)
        for day, each in saved.days.items():
            # An actual may be the baseline of any later row.
            if self._is_redefined or (self._changes and (not first or (each.reaches or day) >= first)):
                self._days[day] = each.model_copy(update={"is_stale": True})

    def wants(self, target: str, day: date) -> bool:
        """Say whether to give it a run date's forecasts although they have not been written again."""
        return day not in self._was_read.get(target, ())

    def add(self, target: str, day: date, forecasts: pa.Table) -> None:
        if forecasts:
            self._keep(target, day, forecasts)
        self._read[target].add(day)

    def _keep(self, target: str, day: date, forecasts: pa.Table) -> None:
        db, index, labels = self._db, self._index, self._labels
        rows = UserTable(forecasts, f"the forecasts in {target}", "Return it from `predict`, or correct sf.Actuals.")
        table = forecasts_table(rows, index, self._keys, labels.defaults)
        if day in self._days and table["forecast"].null_count == len(table):
            # The column had another name on that date.
            return
        db.add("arrived", table.append_column("is_own", rows.has(labels.params)))
        load_forecasts(db, "earlier", self._ledger, index, [day])
        db.run(_CHOSEN_FORECASTS, day=day)
        self._refuse_duplicates(
            index.matching,
            "issued",
            f"The forecasts of {day} in {target} have",
            f"Add a column that tells them apart to `on`. Or mend `predict`, and run it for {day} with --accept.",
        )
        ((reaches,),) = db.rows("select max(moment)::date from issued")
        if day in self._days:
            self._days[day] = self._days[day].model_copy(update={"is_stale": True})
            self._ledger.save_index(self._saved.model_copy(update={"days": self._days}))
        self._ledger.store.replace(self._ledger.forecasts_path(index, day), db.parquet("from issued"))
        self._days[day] = IssuedDay(reaches=reaches)

    def finish(self) -> Standing:
        db, ledger = self._db, self._ledger
        stale = sorted(day for day, each in self._days.items() if each.is_stale)
        self._require_matches()
        if self._current() != ledger.index():
            ledger.save_index(self._current())
        if self._changes:
            ledger.store.replace(ledger.actuals_path(self._index), db.parquet("from actuals"))
        for _, month in groupby(stale, lambda day: day.replace(day=1)):
            for day, scored in sum_month(db, ledger, self._index, list(month)).items():
                self._days[day] = IssuedDay(reaches=self._days[day].reaches, scored=scored, is_stale=False)
        if stale:
            ledger.save_index(self._current())
        return standing_of(db, ledger, self._current())

    def _require_matches(self) -> None:
        """Refuse actuals that can never meet the latest forecasts. Those that are merely late pass."""
        db, matching = self._db, self._index.matching
        load_forecasts(db, "latest", self._ledger, self._index, sorted(self._days)[-2 * _DATES_WITHOUT_A_MATCH :])
        if not (db.rows("from latest limit 1") and db.rows("from fresh limit 1")):
            return
        if not (self._times_can_match() if matching.time else self._keys_can_match()):
            sql = "select series, moment from {} order by moment desc, series limit 1"
            forecast, actual = (row_label(matching, *db.rows(sql.format(name))[0]) for name in ("latest", "fresh"))
            raise SweepfleetError(
                f"No forecast matches an actual. A forecast has {forecast}, and an actual has {actual}. "
                "Make the actuals query give these columns as the subsets and `predict` do."
            )

    def _times_can_match(self) -> bool:
        db = self._db
        if db.rows("from fresh semi join latest using (series, moment) limit 1"):
            return True
        ((series, dates, clocks),) = db.rows(
            """
            select count(*), count(distinct moment::date) filter (moment between first and last),
                count_if(moment::time in (select moment::time from fresh))
            from latest
            join (select series, min(moment) as first, max(moment) as last from fresh group by series) using (series)
            """
        )
        return bool(series and dates <= _DATES_WITHOUT_A_MATCH and (clocks or not dates))

    def _keys_can_match(self) -> bool:
        """Rows with no time, such as orders, may all still be waiting for their actuals. Their subsets may not."""
        given = set(self._given_keys.to_pylist())
        names = sorted(map(str.lower, self._keys))
        series = self._db.rows("select any_value(series) from latest group by subset")
        return any(json.dumps({name: json.loads(each)[name] for name in names}) in given for (each,) in series)

    def _current(self) -> LedgerIndex:
        read = {target: sorted(days) for target, days in self._read.items()}
        return self._index.model_copy(update={"days": dict(self._days), "read": read})

    def _refuse_duplicates(self, matching: Matching, table: str, whose: str, fix: str) -> None:
        # Grouping all rows by their text would take several times as long.
        alike = f"select hash(series, moment) from {table} group by all having count(*) > 1"
        sql = f"select series, moment, count(*) from {table} where hash(series, moment) in ({alike})"
        sql += " group by all having count(*) > 1 order by all limit 1"
        for series, moment, count in self._db.rows(sql):
            raise DuplicatesError(f"{whose} {count:,} rows for {row_label(matching, series, moment)}. {fix}")

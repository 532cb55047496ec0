"""The sums from which every figure follows: for each run date, by subset and model, and by horizon."""

from collections.abc import Iterable, Sequence
from datetime import date

import pyarrow as pa

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.orchestrator.accuracy.database import Database
from sweepfleet.orchestrator.accuracy.ledger import Ledger, LedgerIndex, quantile_column
from sweepfleet.orchestrator.accuracy.tables import forecasts_schema

_SUMS = {
    "scored": "count(error)",
    "unscored": "count(*) - count(error)",
    "error": "sum(error)",
    "absolute_error": "sum(abs(error))",
    "squared_error": "sum(error * error)",
    "absolute_actual": "sum(if(error is null, null, abs(actual)))",
    # These are of the rows that have a baseline too.
    "paired": "count(error + baseline)",
    "paired_error": "sum(if(baseline is null, null, abs(error)))",
    "baseline_error": "sum(if(error is null, null, abs(baseline - actual)))",
}
_GROUPS = [
    ("run_date", pa.date32()),
    ("is_by_horizon", pa.bool_()),
    ("subset", pa.string()),
    ("model", pa.string()),
    ("horizon", pa.int64()),
]

_WITHOUT_TIME = """
select forecasts.*, actual, null::double as baseline, null::bigint as horizon
from forecasts left join actuals using (series)
"""
# Nearly every baseline is the last whole season before the run date, which a plain join finds.
_WITH_TIME = """
with recent as not materialized (
    select series, epoch_us(moment) as instant, actual from actuals
    where instant between epoch_us($first::timestamp) - $season and epoch_us($last::timestamp)
),
dated as (
    select *, epoch_us(moment) as instant, epoch_us(run_date::timestamp) as issued,
        instant - $season * ((instant - issued) // $season + 1) as season_before
    from forecasts
)
select dated.*, now.actual, date_diff('day', run_date, moment) as horizon,
    coalesce(before.actual, older.actual) as baseline
from dated
left join recent now on dated.series = now.series and dated.instant = now.instant
left join recent before on dated.series = before.series and season_before = before.instant
left join older on dated.series = older.series and season_before = older.instant
"""
# For each gap among those, the latest actual that lies whole seasons before it. They have the same remainder.
_OLDER = """
create or replace table older as
with wanted as (
    select distinct series, epoch_us(moment) - $season * (
        (epoch_us(moment) - epoch_us(run_date::timestamp)) // $season + 1
    ) as instant
    from forecasts where moment <= $last
),
known as not materialized (select series, epoch_us(moment) as instant, actual from actuals where actual is not null),
gaps as (
    select *, (instant % $season + $season) % $season as phase
    from wanted anti join (from known where instant >= epoch_us($first::timestamp) - $season) using (series, instant)
),
earlier as (select *, (instant % $season + $season) % $season as phase from known semi join gaps using (series))
select gaps.series, gaps.instant, actual from gaps asof join earlier using (series, phase, instant)
"""


def _sums(index: LedgerIndex) -> dict[str, str]:
    sums = dict(_SUMS)
    for column in map(quantile_column, index.quantiles):
        sums |= {f"{column}_rows": f"count(actual + {column})", f"{column}_below": f"count_if(actual <= {column})"}
    return sums


def load_sums(db: Database, ledger: Ledger, index: LedgerIndex, days: Iterable[date]) -> int:
    """Make the view `sums` of the months that have these days. Gives how many of those months are missing."""
    paths = sorted({ledger.sums_path(index, day) for day in days})
    return len(paths) - db.load("sums", paths, pa.schema([*_GROUPS, *((name, pa.float64()) for name in _sums(index))]))


def load_forecasts(db: Database, name: str, ledger: Ledger, index: LedgerIndex, days: Sequence[date]) -> None:
    schema = forecasts_schema(index).append(pa.field("run_date", pa.date32()))
    db.load(name, [ledger.forecasts_path(index, day) for day in days], schema)


def sum_month(db: Database, ledger: Ledger, index: LedgerIndex, days: Sequence[date]) -> dict[date, int]:
    """Sum these days of one month afresh, against the table `actuals`. Gives each one's scored rows."""
    load_forecasts(db, "forecasts", ledger, index, days)
    scored, values = _WITHOUT_TIME, {}
    if index.matching.time:
        ((last,),) = db.rows("select least((select max(moment) from actuals), max(moment)) from forecasts")
        scored, values = _WITH_TIME, {"season": round(index.season * 1e6), "first": min(days), "last": last}
        db.run(_OLDER, **values)
    db.run(
        f"""
        create or replace table summed as
        select run_date, grouping(horizon) = 0 as is_by_horizon, subset, model, horizon,
            {", ".join(f"({sql})::double as {name}" for name, sql in _sums(index).items())}
        from (select *, forecast - actual as error from ({scored}))
        group by grouping sets ((run_date, subset, model), (run_date, horizon))
        """,
        **values,
    )
    load_sums(db, ledger, index, days)
    db.add("renewed", pa.table({"run_date": pa.array(days, pa.date32())}))
    month = db.parquet("from summed union all by name from sums anti join renewed using (run_date)")
    ledger.store.replace(ledger.sums_path(index, days[0]), month)
    counts = db.rows("select run_date, sum(scored)::bigint from summed where is_by_horizon group by all")
    return dict.fromkeys(days, 0) | dict(counts)


def lost_sums(ledger: Ledger) -> SweepfleetError:
    return SweepfleetError(
        f"Files are missing from {ledger.store.locate(f'fleets/{ledger.fleet}/accuracy')}. Restore them from a backup. "
        "Or remove that folder, and what the target and the source still have is scored again."
    )

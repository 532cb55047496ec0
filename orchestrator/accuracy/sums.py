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
    "absolute_actual": "sum(abs(actual)) filter (error is not null)",
    # These are of the rows that have a baseline too.
    "paired": "count(error + baseline)",
    "paired_error": "sum(abs(error)) filter (baseline is not null)",
    "baseline_error": "sum(abs(baseline - actual)) filter (error is not null)",
}
_GROUPS = [
    ("run_date", pa.date32()),
    ("is_by_horizon", pa.bool_()),
    ("subset", pa.string()),
    ("model", pa.string()),
    ("horizon", pa.int64()),
]

# Two moments are a whole number of seasons apart if they have the same remainder.
_WITH_BASELINES = """
select matched.*, earlier.actual as baseline
from (select *, (epoch_us(moment) % $season + $season) % $season as phase from matched) matched
asof left join (select *, (epoch_us(moment) % $season + $season) % $season as phase from known) earlier
    on matched.series = earlier.series and matched.phase = earlier.phase
    and matched.run_date::timestamp > earlier.moment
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
    has_time, sums = index.matching.time is not None, _sums(index)
    scored = _WITH_BASELINES if has_time else "select *, null::double as baseline from matched"
    db.run(
        f"""
        create or replace table summed as
        with known as (from actuals where actual is not null),
        issued as (
            select forecasts.*, actual, forecast - actual as error,
                date_diff('day', run_date, forecasts.moment) as horizon
            from forecasts left join known
                on forecasts.series = known.series and {"forecasts.moment = known.moment" if has_time else "true"}
        ),
        matched as (from issued where actual is not null)
        select run_date, grouping(horizon) = 0 as is_by_horizon, subset, model, horizon,
            {", ".join(f"({sql})::double as {name}" for name, sql in sums.items())}
        from ({scored} union all by name from issued where actual is null)
        group by grouping sets ((run_date, subset, model), (run_date, horizon))
        """,
        **({"season": round(index.season * 1e6)} if has_time else {}),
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

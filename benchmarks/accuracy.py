"""Measures scoring, `accuracy` and `backtest`.

    python -m benchmarks.accuracy [scoring] [backtest] [--subsets 10000]

`scoring` gives the CPU time that scoring adds to a night of the `night` benchmark's size, in which new actuals reach
the forecasts of 28 run dates. It then copies one run date's sums over a year, and over ten, and summarises those.
`backtest` plays 28 nights of the same models, and sets their time against that of the tasks on their lanes.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing
from datetime import date, timedelta
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks import night_fleet
from benchmarks.harness import timed
from benchmarks.night import DAYS, HORIZON, make_rows
from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.accuracy.database import database
from sweepfleet.orchestrator.accuracy.ledger import IssuedDay, Ledger
from sweepfleet.orchestrator.accuracy.scoring import Labelling, Scoring
from sweepfleet.orchestrator.batch.executors.scorer import score
from sweepfleet.orchestrator.batch.spec import BatchSpec, Request
from sweepfleet.orchestrator.fleet.project import load_project
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.forecasts import Author, Forecast, open_target
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords

NIGHTS = 28
COMMAND = Path(sys.executable).with_name("sweepfleet")
DATED = """
import dataclasses

fleet = dataclasses.replace(
    fleet,
    subsets="select distinct store from sales",
    query="select * from sales where store = :store and day < :run_date",
    predict_query="select * from sales where store = :store and day >= :run_date and day < :run_date + 28",
    trials=1,
    actuals=sf.Actuals("select store, day, units from sales", on="day", value="units"),
)
"""


def day(number: int) -> date:
    return date(1970, 1, 1) + timedelta(number)


def rows_of(subsets: int, days: range) -> pa.Table:
    rows = make_rows(subsets, days)
    rows = rows.rename_columns([name.lower() for name in rows.column_names])
    return rows.set_column(1, "day", rows["day"].cast(pa.int32()).cast(pa.date32()))


def write_project(folder: Path, sales: pa.Table) -> None:
    (folder / "data").mkdir()
    pq.write_table(sales, folder / "data/sales.parquet")
    (folder / "fleet.py").write_text(Path(night_fleet.__file__).read_text() + DATED)


def scoring(folder: Path, subsets: int) -> None:
    sales = rows_of(subsets, range(DAYS)).select(["store", "day", "units"])
    write_project(folder, sales)
    request = Request(params={"run_date": day(DAYS)}, predict_to=str(folder / "forecasts"))
    spec = BatchSpec(load_project(folder / "fleet.py"), request)
    spec.store.initialise()
    ledger, noise = Ledger(spec.store, "demand"), np.random.default_rng(0)
    with database(spec.store) as db:
        earlier = Scoring(db, ledger, spec.fleet.actuals, Labelling(["store"], {}, {}, []), sales[:-subsets])
        for night in range(DAYS - HORIZON, DAYS):
            rows = rows_of(subsets, range(night, night + HORIZON)).select(["store", "day", "units"])
            models = pa.array([noise.bytes(6).hex() for _ in range(subsets)]).take(rows["store"])
            earlier.add(spec.target, day(night), rows.append_column("model_id", models))
        earlier.finish()
    tonight = rows_of(1, range(DAYS, DAYS + HORIZON)).select(["day", "units"])
    forecasts = [Forecast({"store": each}, spec.params.values, "model", tonight) for each in range(subsets)]
    with closing(open_target(spec.target, Author("demand"), spec.source, spec.store, threading.Event())) as target:
        target.check([each.labels for each in forecasts])
        target.replace(forecasts)

    began = time.process_time()
    standing = score(spec, spec.snapshots_here(), [Subset({"store": 0})])
    took, began = time.process_time() - began, time.process_time()
    if standing.error or standing.rows != subsets * sum(range(HORIZON + 1)):
        raise RuntimeError(f"Not every row was scored: {standing.error or standing.rows}")
    history, coming = rows_of(1, range(DAYS)), rows_of(1, range(HORIZON))
    for _ in range(20):
        night_fleet.fit(night_fleet.CONFIG, history, folder)
        night_fleet.forecast(folder, coming)
    tasks = (time.process_time() - began) / 20 * subsets
    print(f"Scoring {subsets:,} subsets takes {took:.1f} s of CPU: {took / tasks:.1%} of their fits and forecasts")
    print("Goal: under 5%", flush=True)
    for days in (365, 3650):
        summarise(folder, ledger, days)
    print("Goals: seconds for a year, under 1 GB, and at most ten times as much for ten")


def summarise(folder: Path, scored: Ledger, count: int) -> None:
    index, oldest, noise = scored.required_index(), day(DAYS - HORIZON), np.random.default_rng(0)
    sums = pq.read_table(scored.store.locate(scored.sums_path(index, oldest)))
    sums, ledger = sums.filter(pc.field("run_date") == oldest), Ledger(scored.store, f"days{count}")
    days = [day(number) for number in range(count)]
    for _, its_days in groupby(days, lambda each: each.replace(day=1)):
        month = list(its_days)
        copies = pa.concat_tables([sums] * len(month)).to_pandas()
        copies["run_date"] = np.repeat(month, len(sums))
        # Copies would compress better than real sums do.
        for name in ("error", "absolute_error", "squared_error", "absolute_actual", "paired_error", "baseline_error"):
            copies[name] *= noise.uniform(0.9, 1.1, len(copies))
        pq.write_table(pa.Table.from_pandas(copies, sums.schema), folder / "month", compression="zstd")
        ledger.store.replace(ledger.sums_path(index, month[0]), (folder / "month").read_bytes())
    ledger.save_index(index.model_copy(update={"days": dict.fromkeys(days, IssuedDay(reaches=None, scored=1))}))
    # A child of this large process would count its memory too, so a small one stands between.
    spent = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], stdout=s.DEVNULL, check=True); "
    spent += "u = r.getrusage(r.RUSAGE_CHILDREN); print(u.ru_utime + u.ru_stime, u.ru_maxrss)"
    command = [sys.executable, "-c", spent, COMMAND, "accuracy", ledger.fleet, "--json"]
    seconds, kilobytes = map(float, subprocess.check_output(command, cwd=folder).split())
    print(f"`accuracy` on {count:,} run dates: {seconds:.1f} s of CPU, {kilobytes / 1e6:.2f} GB", flush=True)
    shutil.rmtree(ledger.store.locate(f"fleets/{ledger.fleet}"))


def backtest(folder: Path, subsets: int) -> None:
    write_project(folder, rows_of(subsets, range(DAYS + NIGHTS + HORIZON)))
    dates = "--from", str(day(DAYS)), "--to", str(day(DAYS + NIGHTS - 1))
    run = timed([COMMAND, "backtest", "fleet.py", *dates, "--json"], folder)
    if run.json["total"]["rows"] != subsets * NIGHTS * HORIZON:
        raise RuntimeError(f"Not every row was scored: {run.json['total']}")
    records = FleetRecords(Store(str(folder / ".sweepfleet/backtests")), "demand")
    nights = [records.batch(each) for each in records.batch_ids()]
    lanes = max(len(night.lanes) for night in nights)
    spans = [span for night in nights for lane in night.lanes for span in lane.spans]
    work, first = sum(span.ended - span.started for span in spans) / lanes, min(span.started for span in spans)
    # The command's own imports, its first scoring and its last are counted as start-up too.
    playing = nights[-1].ended - first
    print(
        f"{NIGHTS} nights of {subsets} subsets on {lanes} lanes of {os.cpu_count()} cores take {run.seconds:.1f} s. "
        f"{run.seconds - playing:.1f} s lie before the first task and after the last night. The rest is "
        f"{playing / work:.2f} times the {work:.1f} s for which each lane ran tasks.\nGoal: 1.3 times"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="scoring or backtest; by default both")
    parser.add_argument("--subsets", type=int, help="by default 10,000 for scoring and 40 for the backtest")
    options = parser.parse_args()
    parts = {"scoring": (scoring, 10_000), "backtest": (backtest, 40)}
    for measure, subsets in (parts[name] for name in options.parts or parts):
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder), options.subsets or subsets)


if __name__ == "__main__":
    main()

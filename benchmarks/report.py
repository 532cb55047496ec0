"""Times the report of a large fleet in Chromium, beside that of a fleet of 100 subsets.

    python -m benchmarks.report [--subsets 10000] [--trials 20] [--days 365] [--keep FOLDER] [--beside FILE]...

The stores are local folders of made-up records: two batches, of which the second also predicts, a month of scores for
each subset, and the accuracy of forecasts that reach 28 days ahead from each of `--days` run dates. The report is
written by the command, in a process of its own. Each action is timed in the page, up to the frame after it, and is the
median of five. `--beside` loads other reports in turns with these, such as one that another release wrote.
"""

import argparse
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from datetime import date, timedelta
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
from playwright.sync_api import Browser, sync_playwright

from sweepfleet.base.overrides import attributes_set
from sweepfleet.orchestrator.accuracy.database import database
from sweepfleet.orchestrator.accuracy.figures import standing_of
from sweepfleet.orchestrator.accuracy.ledger import IssuedDay, Ledger, LedgerIndex
from sweepfleet.orchestrator.accuracy.scoring import Labelling, Scoring
from sweepfleet.orchestrator.fleet.actuals import Actuals
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.journal.models import Night, SubsetOutcome
from sweepfleet.orchestrator.journal.nights import NIGHTS_KEPT
from tests.support.history import large_fleet

SMALL = 100
REPEATS = 5
HORIZON = 28
COMMAND = Path(sys.executable).with_name("sweepfleet")
ACTIONS = {
    "sort": """findAll("th button").find((each) => each.textContent === "Against baseline").click()""",
    "filter": """find("#filter").value = "store=1"; find("#filter").dispatchEvent(new Event("input"))""",
    "open a row": """await find("tr.subset").onclick()""",
    "zoom": """find("#zoom-in").click()""",
    "another batch": """find("#batch").selectedIndex = 1; await showBatch()""",
}
TIMED = """async () => {{
    const began = performance.now();
    {};
    await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    return (performance.now() - began) / 1000;
}}"""
# A child of this large process would count its memory too, so a small one stands between.
SPENT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


def add_nights(records: FleetRecords, today: date) -> None:
    noise = random.Random(0)

    def with_a_month(outcome: SubsetOutcome | None) -> SubsetOutcome:
        assert outcome is not None
        *_, last = outcome.nights
        days = (today - timedelta(ago) for ago in range(NIGHTS_KEPT, 1, -1))
        earlier = (Night(day, "refit", last.score * noise.uniform(0.9, 1.1)) for day in days)
        return outcome.model_copy(update={"nights": (*earlier, last)})

    records.update_all([(subset, with_a_month) for subset in records.outcomes()])


def add_accuracy(records: FleetRecords, today: date, days: int) -> None:
    """The last run dates are really scored. The sums of the earlier ones are copies, and they have no forecasts."""
    keys, noise = pa.Table.from_pylist([each.subset for each in records.outcomes().values()]), np.random.default_rng(0)
    sizes, ledger = noise.lognormal(5, 1, len(keys)), Ledger(records.store, records.fleet)

    def rows(first: date, count: int, error: float) -> pa.Table:
        subset, day = np.divmod(np.arange(len(keys) * count), count)
        day = np.datetime64(first) + day
        units = sizes[subset] * (1 + 0.3 * np.sin(day.astype(int) * 2 * np.pi / 7)) * noise.normal(1, error, len(day))
        return keys.take(subset).append_column("day", pa.array(day)).append_column("units", pa.array(units))

    with database(records.store) as db:
        declared, labels = Actuals("select 1", on="day", value="units"), Labelling(keys.column_names, {}, {}, [])
        scoring = Scoring(db, ledger, declared, labels, rows(today - timedelta(days), days, 0.1))
        for ago in range(min(days, NIGHTS_KEPT + 1)):
            forecasts = rows(day := today - timedelta(ago), HORIZON, 0.05)
            models = pa.array([noise.bytes(6).hex() for _ in sizes]).take(np.arange(len(forecasts)) // HORIZON)
            scoring.add("s3://lake/forecasts", day, forecasts.append_column("model_id", models))
        scoring.finish()
    copy_sums(ledger, ledger.required_index(), [today - timedelta(ago) for ago in range(NIGHTS_KEPT + 1, days)])


def copy_sums(ledger: Ledger, index: LedgerIndex, days: list[date]) -> None:
    oldest = min(index.days)
    with database(ledger.store) as db:
        db.load("scored", [ledger.sums_path(index, oldest)], pa.schema([("run_date", pa.date32())]))
        for _, its_days in groupby(days, partial(date.replace, day=1)):
            db.add("days", pa.table({"day": (month := list(its_days))}))
            # Plain copies would compress better than real sums do.
            varied = ", ".join(f"{name} * (0.9 + random() / 5) as {name}" for name in ("absolute_error", "error"))
            sql = f"select scored.* replace (day as run_date, {varied}) from scored, days where run_date = '{oldest}'"
            sql += " union all from scored" * (
                (path := ledger.sums_path(index, month[0])) == ledger.sums_path(index, oldest)
            )
            ledger.store.replace(path, db.parquet(sql))
        copied = dict.fromkeys(days, IssuedDay(reaches=None, scored=1, is_stale=False))
        ledger.save_index(index := index.model_copy(update={"days": copied | index.days}))
        ledger.save_standing(standing_of(db, ledger, index))


def write(folder: Path, subsets: int, trials: int, days: int) -> tuple[Path, dict[str, float]]:
    store, file = folder / f"store-{subsets}", folder / f"report-{subsets}.html"
    if not store.exists():
        with attributes_set(os, fsync=lambda _: None):
            records, today = large_fleet(store, subsets, trials).records, date.today() - timedelta(1)
            add_nights(records, today)
            add_accuracy(records, today, days)
    command = [sys.executable, "-c", SPENT, COMMAND, "report", "demand", "--store", store, "--out", file]
    seconds, kilobytes = map(float, subprocess.check_output(command).split())
    return file, {"write, CPU s": seconds, "write, GB": kilobytes / 1e6}


def in_browser(browser: Browser, file: Path, actions: dict[str, str]) -> dict[str, float]:
    page = browser.new_page(viewport={"width": 1320, "height": 900})
    began = time.perf_counter()
    page.goto(file.absolute().as_uri(), timeout=0)
    page.wait_for_selector("body:not([aria-busy])", timeout=0)
    seconds = {"load": time.perf_counter() - began}
    seconds |= {name: page.evaluate(TIMED.format(action)) for name, action in actions.items()}
    page.close()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--subsets", type=int, default=10_000)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--days", type=int, default=365)
    parser.add_argument("--keep", type=Path, help="a folder for the stores and reports; stores in it are used again")
    parser.add_argument("--beside", type=Path, action="append", default=[])
    given = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        folder = given.keep or Path(scratch)
        own = dict(write(folder, count, given.trials, given.days) for count in (SMALL, given.subsets))
        browser, runs = playwright.chromium.launch(executable_path=shutil.which("chromium")), defaultdict(list)
        for file in [*own, *given.beside] * REPEATS:
            runs[file].append(in_browser(browser, file, ACTIONS if file in own else {}))
        for file, timed in runs.items():
            figures = {"size, MB": file.stat().st_size / 1e6, **own.get(file, {})}
            figures |= {f"{name}, s": statistics.median(run[name] for run in timed) for name in timed[0]}
            print(file.name, *(f"  {name:<18}{value:8.2f}" for name, value in figures.items()), sep="\n")
    print("Goal: under 20 MB")


if __name__ == "__main__":
    main()

"""Times a night of many small subsets: a few queries, then a refit and a forecast for each.

    python -m benchmarks.night [--subsets 10000] [--ray-data none|tenth|both]

It runs `sweepfleet run --predict-to` against the tests' warehouse, beside a plain loop and Ray Data on the same work.
A tenth as many subsets run first, to compare the memory with. A shared machine's speed drifts from one side to the
next, so each side's ratio is also given as if its fits had taken the CPU time that the loop's did.
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import night_fleet
from benchmarks.harness import HERE, Timed, state_of, timed
from benchmarks.night_rivals import PROCESSES, plain_loop
from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.batch.executors.rows import RowsFinder
from sweepfleet.orchestrator.batch.executors.subset_reader import SubsetReader
from sweepfleet.orchestrator.batch.spec import BatchSpec, Request
from sweepfleet.orchestrator.fleet.project import load_project
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.attempts import Attempt
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.journal.models import Night, RefitBasis, WinnerRecord
from sweepfleet.orchestrator.journal.nights import NIGHTS_KEPT
from sweepfleet.orchestrator.journal.outcomes import SubsetUpdate, after_update, unasked
from tests.support.warehouse import Warehouse, column, warehouse

DAYS, HORIZON = 730, 28
CHUNK_ROWS = 100_000
RUN_DATE = date(2026, 1, 31)
SETTINGS = f"""
[source]
snowflake = "test"

[cluster]
node_dir = "{{node_dir}}"

[limits]
sweeps = {PROCESSES}
"""


def make_rows(subsets: int, days: range) -> pa.Table:
    """Day after day, so that each chunk has rows of every subset."""
    noise, count = np.random.default_rng(days.start), subsets * len(days)
    x = {name.upper(): noise.normal(size=count).round(3) for name in night_fleet.FEATURES}
    units = np.sin(x["X0"] + x["X1"]) + x["X2"] * x["X3"] + noise.normal(size=count)
    keys = {"STORE": np.tile(np.arange(subsets), len(days)), "DAY": np.repeat(days, subsets)}
    return pa.table({**keys, **x, "UNITS": units.round(3)})


def load(server: Warehouse, name: str, rows: pa.Table) -> None:
    """The rivals get the whole table from canned chunks."""
    pq.write_table(rows, file := server.folder / f"{name}.parquet")
    server.execute(f"create table {name} as select * from read_parquet('{file}')")
    columns = [
        column(each.name, "fixed", 38, 0) if pa.types.is_integer(each.type) else column(each.name, "real")
        for each in rows.schema
    ]
    server.can(f"select * from {name}", columns, [batch.columns for batch in rows.to_batches(CHUNK_ROWS)])


def seed_store(folder: Path, subsets: int) -> None:
    """Give each subset a month of scores, and a serving model of this code on other rows, without training it."""
    spec = BatchSpec(load_project(folder / "fleet.py"), Request())
    spec.store.initialise()
    (local := folder.parent / "model").mkdir()
    rows = make_rows(1, range(DAYS))
    score = night_fleet.fit(night_fleet.CONFIG, rows.rename_columns(list(map(str.lower, rows.column_names))), local)
    days = [RUN_DATE - timedelta(ago) for ago in range(NIGHTS_KEPT, 0, -1)]
    nights = tuple(Night(run_date=day, work="refit", score=score) for day in days)
    checkpoint = Attempt(spec.store, f"{spec.records.sweep_folder('seeded', 'seeded')}/1").save_checkpoint(local)
    seeded = []
    for subset in (Subset({"store": number}) for number in range(subsets)):
        attempt, config = f"{spec.records.sweep_folder(subset.id, 'seeded')}/1", night_fleet.CONFIG
        sweep = {"trials": spec.fleet.trials, "ending": "trials", "patience": None}
        winner = WinnerRecord(
            config=config,
            score=score,
            metrics={"mae": score},
            metric="mae",
            mode="min",
            trial=0,
            trials=1,
            work="refit",
            attempt=attempt,
            checkpoint=checkpoint,
            parts=spec.identity.parts_for("last night"),
            code=spec.identity.code,
            batch="seeded",
            rows=DAYS,
            data_bytes=rows.nbytes,
            peak_memory=3 * 10**8,
            trial_seconds=0.1,
            time=time.time() - 86400,
            run_date=days[-1],
            params={"run_date": days[-1].isoformat()},
            basis=RefitBasis(point=config, attempt=attempt, swept_on=days[0], **sweep),
        )
        update = SubsetUpdate(subset, "done", winner.batch, winner, verdict=unasked(None, winner))
        outcome = after_update(None, update, winner.time).model_copy(update={"nights": nights})
        seeded.append((subset.id, lambda _, outcome=outcome: outcome))
    spec.records.update_all(seeded)


def work_out_our_queries(folder: Path, server: Warehouse) -> None:
    """Snowflake would do this on its own machines, and send chunks. fakesnow takes our cores, and sends one piece."""
    server.keep_results(CHUNK_ROWS)
    copy = Path(shutil.copytree(folder, folder.with_name("rehearsal")))
    spec = BatchSpec(load_project(copy / "fleet.py"), Request(params={"run_date": RUN_DATE}, predict_to="forecasts"))
    snapshots = spec.snapshots_here()
    subsets = spec.list_subsets(lambda query, max_rows: snapshots.query(query, max_rows=max_rows))
    for finder in (SubsetReader(spec, snapshots, subsets).rows, RowsFinder(spec, snapshots, subsets, predicts=True)):
        with closing(finder):
            for subset in subsets:
                finder.obtain(subset)
    shutil.rmtree(copy)


@contextmanager
def night_of(subsets: int) -> Iterator[tuple[Path, Warehouse]]:
    """Give a project whose subsets are due a refit, and its warehouse."""
    with tempfile.TemporaryDirectory() as temporary, warehouse(Path(temporary, "warehouse")) as server:
        os.environ.update(server.env)
        load(server, "sales", make_rows(subsets, range(DAYS)))
        load(server, "upcoming", make_rows(subsets, range(DAYS, DAYS + HORIZON)).drop_columns("UNITS"))
        (folder := Path(temporary, "project")).mkdir()
        shutil.copy(night_fleet.__file__, folder / "fleet.py")
        (folder / "sweepfleet.toml").write_text(SETTINGS.format(node_dir=Path(temporary, "node")))
        seed_store(folder, subsets)
        work_out_our_queries(folder, server)
        yield folder, server


def run_night(folder: Path, subsets: int) -> Timed:
    command = [Path(sys.executable).with_name("sweepfleet"), "run", "fleet.py", "--json", "--predict-to", "forecasts"]
    run = timed([*command, "--param", f"run_date={RUN_DATE}"], folder, watch_memory=True)
    ends = Counter((each["work"], each["promoted"], each["forecast"]["status"]) for each in run.json["subsets"])
    if ends != {("refit", True, "done"): subsets}:
        raise RuntimeError(f"Not every subset was refitted, promoted and predicted: {dict(ends)}")
    return run


def require_same_forecasts(*sides: Path) -> None:
    order = [("store", "ascending"), ("day", "ascending")]
    first, *others = (pq.read_table(side / "forecasts", columns=["store", "day", "units"]) for side in sides)
    if not all(each.cast(first.schema).sort_by(order).equals(first.sort_by(order)) for each in others):
        raise RuntimeError("The sides wrote different forecasts.")


def lane_seconds(folder: Path, run: Timed) -> str:
    spans = [span for lane in state_of(folder, run).lanes for span in lane.spans]
    held = sum(span.ended - span.started for span in spans) / sum(span.subsets for span in spans)
    return f"a subset holds its lane for {held * 1e3:.0f} ms, in {len(spans)} blocks"


def refit_seconds(folder: Path) -> float:
    outcomes = FleetRecords(Store(str(folder / ".sweepfleet")), night_fleet.fleet.name).outcomes()
    return statistics.mean(each.winner.metrics["cpu"] for each in outcomes.values())


def compare(subsets: int, *, with_ray_data: bool) -> int:
    """Print each side's time, and give the peak of sweepfleet's memory."""
    with night_of(subsets) as (folder, server):
        print(f"{subsets:,} subsets of {DAYS} rows, each with a forecast of {HORIZON}", flush=True)
        loop = plain_loop(plain := folder.parent / "plain", server.settings)

        def show(side: str, seconds: float, refit: float) -> None:
            ratio = seconds / loop.seconds
            pace = f"a fit takes {refit * 1e3:.0f} ms, so {ratio * loop.refit / refit:.2f} times at the loop's pace"
            print(f"  {side:<38}{seconds:7.1f} s{ratio:6.2f} times  {pace}", flush=True)

        show(f"a plain loop in {PROCESSES} warm processes", loop.seconds, loop.refit)
        server.reset()
        run, queries = run_night(folder, subsets), server.queries()
        require_same_forecasts(plain, folder)
        show("sweepfleet, with its start-up", run.seconds, refit_seconds(folder))
        if with_ray_data:
            other, login = folder.parent / "ray-data", json.dumps(server.settings)
            rival = timed([sys.executable, "-m", "benchmarks.night_rivals", other, login], HERE.parent)
            require_same_forecasts(plain, other)
            show("Ray Data, with its start-up", rival.seconds, float(rival.out.split()[-1]))
        reused = sum(query.status == "reused" for query in queries)
        print(f"  sweepfleet sent {len(queries)} queries, of which {reused} had been worked out before")
        print(f"  {lane_seconds(folder, run)}", flush=True)
        return run.peak_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--subsets", type=int, default=10_000)
    parser.add_argument("--ray-data", choices=("none", "tenth", "both"), default="tenth", help="the sizes it runs at")
    options = parser.parse_args()
    many, few = options.subsets, max(1, options.subsets // 10)

    least = compare(few, with_ray_data=options.ray_data != "none")
    most = compare(many, with_ray_data=options.ray_data == "both")
    print(
        f"sweepfleet's memory, in all processes: {least / 1e9:.2f} GB for {few:,} subsets and {most / 1e9:.2f} GB "
        f"for {many:,}, or {most / least:.2f} times\n"
        "Goals at 10,000 subsets: 1.2 times the loop's time, ahead of Ray Data, and under 2 GB"
    )


if __name__ == "__main__":
    main()

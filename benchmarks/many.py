"""What a subset costs sweepfleet itself: nights of refits and forecasts whose functions do next to nothing.

    python -m benchmarks.many [--subsets 10000 100000] [--s3 1000]

It times `sweepfleet run --predict-to` at each size, with its start-up. Then it runs three nights with the store and the
target on moto's S3 server, and counts the requests and the new objects of the last, with its `gc`.
"""

import argparse
import sys
import tempfile
from collections import Counter
from datetime import timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import Timed, timed
from benchmarks.night import RUN_DATE, seed_store
from sweepfleet.cache.store import Store
from tests.support.s3 import s3_server

DAYS = 30
COMMAND = Path(sys.executable).with_name("sweepfleet")
FLEET_FILE = """
import tempfile
from pathlib import Path

from ray import tune
import sweepfleet as sf

def train(config, data):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.txt").write_text(str(data.table().num_rows))
        tune.report({"mae": 1}, checkpoint=tune.Checkpoint.from_directory(folder))

def predict(model, data):
    return data.table()

fleet = sf.Fleet(
    "demand",
    subsets="select distinct store from sales",
    query="select day, units from sales where store = :store",
    predict_query="select day, units from sales where store = :store and day < 7",
    train=train,
    predict=predict,
    space={"learning_rate": tune.uniform(0, 1)},
    metric="mae",
    retune="never",
    keep=2,
)
"""


def make_project(folder: Path, subsets: int, store: str = ".sweepfleet") -> Path:
    (folder / "data").mkdir(parents=True)
    (folder / "fleet.py").write_text(FLEET_FILE)
    (folder / "sweepfleet.toml").write_text(f'store = "{store}"\n[limits]\nsweeps = 2\n')
    seed_store(folder, subsets)
    return folder


def night(folder: Path, subsets: int, target: str, number: int = 0) -> Timed:
    keys = {"store": np.repeat(np.arange(subsets), DAYS), "day": np.tile(np.arange(DAYS), subsets)}
    units = np.random.default_rng(number).random(subsets * DAYS)
    pq.write_table(pa.table({**keys, "units": units}), folder / "data" / "sales.parquet")
    flags = ["--json", "--predict-to", target, "--param", f"run_date={RUN_DATE + timedelta(number)}"]
    run = timed([COMMAND, "run", "fleet.py", *flags], folder, watch_memory=True)
    ends = Counter((each["work"], each["promoted"], each["forecast"]["status"]) for each in run.json["subsets"])
    if ends != {("refit", True, "done"): subsets}:
        raise RuntimeError(f"Not every subset was refitted, promoted and predicted: {dict(ends)}")
    return run


def on_s3(temporary: Path, subsets: int) -> None:
    with s3_server() as s3:
        both = Store(s3.new_store_url())
        folder, target = make_project(temporary / "project", subsets, f"{both.url}/store"), f"{both.url}/forecasts"

        def with_gc(number: int) -> None:
            night(folder, subsets, target, number)
            timed([COMMAND, "gc"], folder)

        with_gc(0)
        with_gc(1)
        before = {file.path for file in both.walk("")}
        requests = s3.count_requests(both, lambda: with_gc(2))
        after = {file.path for file in both.walk("")}
    print(
        f"On S3, a night of {subsets:,} subsets and its gc: {requests} requests, or {requests / subsets:.2f} a subset. "
        f"{len(after - before)} objects are new, and {len(before - after)} are gone."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--subsets", type=int, nargs="*", default=[10_000, 100_000])
    parser.add_argument("--s3", type=int, default=1000, help="the subsets on S3, or 0 to leave that out")
    options = parser.parse_args()

    first = None
    for subsets in options.subsets:
        with tempfile.TemporaryDirectory() as temporary:
            run = night(make_project(Path(temporary, "project"), subsets), subsets, "forecasts")
        first = first or run
        times, memory = f"{run.seconds / first.seconds:.1f} times the first", f"{run.peak_bytes / 1e9:.2f} GB"
        print(f"{subsets:,} subsets: {run.seconds:.0f} s, or {times}, and {memory} in all processes", flush=True)
    if options.s3:
        with tempfile.TemporaryDirectory() as temporary:
            on_s3(Path(temporary), options.s3)


if __name__ == "__main__":
    main()

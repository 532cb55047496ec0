"""Shows what it costs to pull many subsets together, in any order of rows, and to find them unchanged.

    python -m benchmarks.scan [--mb 5000] [--subsets 10000] [--orders shuffled sorted skewed]

The rows come from Parquet files. In "skewed", one subset has nine tenths of them. Each figure is from a new process.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import date
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from sweepfleet.cache.rows.request import RowsRequest
from sweepfleet.cache.rows.snapshots import Snapshots
from sweepfleet.cache.sources import FilesSource
from sweepfleet.cache.sql import Query
from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.fleet.subsets import Subset

ORDERS = ("shuffled", "sorted", "skewed")
CHUNK_ROWS = 100_000
ROW_BYTES = 100  # as Arrow
OPEN_FILES = 1024


def write_table(path: Path, rows: int, subsets: int, order: str) -> None:
    random = np.random.default_rng(0)
    features = {f"x{number}": random.normal(size=CHUNK_ROWS) for number in range(8)}
    chunk = pa.table(features | {"label": [f"{each:016x}" for each in random.integers(0, 2**63, CHUNK_ROWS)]})
    schema = chunk.schema.append(pa.field("id", pa.int64())).append(pa.field("shop", pa.int64()))
    with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
        for start in range(0, rows, CHUNK_ROWS):
            ids = np.arange(start, start + CHUNK_ROWS)
            shops = ids * subsets // rows if order == "sorted" else random.integers(0, subsets, CHUNK_ROWS)
            if order == "skewed":
                shops[random.random(CHUNK_ROWS) < 0.9] = 0
            writer.write_table(pa.table([*chunk.columns, ids, shops], schema=schema))


def measure(folder: Path, rows: int, subsets: int) -> str:
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
    never, done, files = threading.Event(), threading.Event(), [0]

    def count_files() -> None:
        while not done.wait(0.05):
            files.append(psutil.Process().num_fds())

    threading.Thread(target=count_files, daemon=True).start()
    store, sql = Store(str(folder / "store")), "select * exclude (shop) from sales where shop = :shop"
    shops, source = [Subset({"shop": shop}) for shop in range(subsets)], FilesSource(folder / "data")

    def batch() -> tuple[int, float, float]:
        wall, cpu = time.perf_counter(), time.process_time()
        snapshots = Snapshots(store, source, pulls=4, place=lambda work: work(never), cancel=never)
        found = snapshots.of(RowsRequest(Query(sql, {}), date.today()), shops)
        total = sum((found.at_hand(shop) or found.obtain(shop)[0]).snapshot.rows for shop in shops)
        found.close()
        return total, time.perf_counter() - wall, (time.process_time() - cpu) / subsets * 1000

    (found, wall, cpu), (_, _, unchanged) = batch(), batch()
    done.set()
    if found != rows:
        raise RuntimeError(f"The snapshots have {found:,} of {rows:,} rows.")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return (
        f"{wall:7.1f} s{cpu:6.2f} ms of CPU a subset ({unchanged:.2f} if unchanged){len(store.walk('')):6} objects"
        f"{peak / 1e6:6.0f} MB at peak{max(files):5} open files"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mb", type=int, default=5000)
    parser.add_argument("--subsets", type=int, default=10_000)
    parser.add_argument("--orders", nargs="+", choices=ORDERS, default=ORDERS)
    options = parser.parse_args()
    rows = max(1, round(options.mb * 1e6 / ROW_BYTES / CHUNK_ROWS)) * CHUNK_ROWS

    print(f"{rows * ROW_BYTES / 1e6:,.0f} MB into {options.subsets:,} subsets (goals: 1,000 MB, {OPEN_FILES:,} files)")
    for order in options.orders:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "data").mkdir()
            write_table(folder / "data" / "sales.parquet", rows, options.subsets, order)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                print(f"{order:<10}{pool.submit(measure, folder, rows, options.subsets).result()}", flush=True)


if __name__ == "__main__":
    main()

"""Measures the CPU time, the bytes written and the files of a Parquet target, as the number of subsets grows.

Forecasts come in bursts of 100, as blocks give them. A night writes a new run date. A rerun replaces that date's rows
in a random order, which is its worst case. The floor writes each burst as one Parquet file, and nothing else.
"""

import argparse
import random
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from datetime import date, timedelta
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from sweepfleet.cache.sources import SnowflakeSource
from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.forecasts import Author, Forecast, Outcome, open_target

BURST, DAY = 100, date(2026, 1, 31)


def write(folder: Path, forecasts: Sequence[Forecast]) -> None:
    opened = open_target(str(folder), Author("demand"), SnowflakeSource(), Store("unused"), threading.Event())
    with closing(opened) as target:
        target.check([each.labels for each in forecasts])
        for start in range(0, len(forecasts), BURST):
            assert set(target.replace(forecasts[start : start + BURST])) == {Outcome()}


def write_plainly(folder: Path, forecasts: Sequence[Forecast]) -> None:
    for start in range(0, len(forecasts), BURST):
        rows = pa.concat_tables(each.rows for each in forecasts[start : start + BURST])
        pq.write_table(rows, folder / f"{start}.parquet")


def cost(work: Callable[[], None], subsets: int) -> str:
    process = psutil.Process()
    began, written = time.process_time(), process.io_counters().write_chars
    work()
    seconds, written = time.process_time() - began, process.io_counters().write_chars - written
    return f"{seconds / subsets * 1e3:.2f} ms and {written / subsets / 1e3:,.1f} kB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subsets", type=int, nargs="+", default=[1000, 10_000, 100_000])
    parser.add_argument("--rows", type=int, default=28, help="in each forecast")
    options = parser.parse_args()
    noise, days = np.random.default_rng(0), pa.array(DAY + timedelta(row % 28) for row in range(options.rows))

    for subsets in options.subsets:
        tables = [pa.table({"day": days, "units": noise.normal(size=len(days))}) for _ in range(subsets)]
        first, second = (
            [Forecast({"store": store}, {"run_date": day}, f"{store:012x}", rows) for store, rows in enumerate(tables)]
            for day in (DAY, DAY + timedelta(1))
        )
        with tempfile.TemporaryDirectory() as temporary:
            write(folder := Path(temporary, "forecasts"), first)
            floor = cost(partial(write_plainly, Path(temporary), second), subsets)
            night = cost(partial(write, folder, second), subsets)
            rerun = cost(partial(write, folder, random.Random(0).sample(second, subsets)), subsets)
            files = len(list(folder.glob("part-*"))) // 2
        print(f"{subsets:,} subsets, {files:,} files a night. A subset: floor {floor}; night {night}; rerun {rerun}.")


if __name__ == "__main__":
    main()

"""Shows that a pull's memory does not grow with the subset, and what it costs beside a bare Parquet writer.

    python -m benchmarks.pull [--small-mb 500] [--large-mb 5000]

The real connector downloads canned chunks from the tests' warehouse. Each figure comes from a new process.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sweepfleet.cache.rows.parquet import COMPRESSION, pull
from sweepfleet.cache.rows.profile import Profiler
from sweepfleet.cache.sources import SnowflakeSource
from sweepfleet.cache.sql import Query
from tests.support.warehouse import Warehouse, column, warehouse

SOURCE = SnowflakeSource("test")
CHUNK_ROWS = 200_000
ROW_BYTES = 122  # as Arrow, once pulled


@dataclass(frozen=True)
class Cost:
    wall: float
    cpu: float
    peak_mb: float
    profile_cpu: float


def can_subset(server: Warehouse, megabytes: int) -> str:
    """Have the warehouse answer with about so much of a table of ids, times, prices, labels and features."""
    random = np.random.default_rng(0)
    labels = pa.array([f"region-{number}" for number in range(50)])
    columns = [
        column("ID", "fixed", 38, 0),
        column("AT", "timestamp_ntz", 0, 3),
        column("PRICE", "fixed", 12, 2),
        column("REGION", "text"),
        column("ORDER_KEY", "text"),
        *(column(f"X{number}", "real") for number in range(7)),
    ]
    arrays = [
        pa.array(np.arange(CHUNK_ROWS, dtype=np.int32)),
        pa.array(1_700_000_000_000 + random.integers(0, 10**10, CHUNK_ROWS)),
        pa.array(random.integers(0, 10**5, CHUNK_ROWS, dtype=np.int32)),
        labels.take(random.integers(0, len(labels), CHUNK_ROWS)),
        pa.array([f"{key:016x}" for key in random.integers(0, 2**63, CHUNK_ROWS)]),
        *(pa.array(random.normal(size=CHUNK_ROWS), mask=random.random(CHUNK_ROWS) < 0.05) for _ in range(7)),
    ]
    first = [array[:100].take(np.arange(100)) for array in arrays]
    sql = f"select {megabytes} megabytes"
    server.can(sql, columns, [first] + [arrays] * round(megabytes * 1e6 / (CHUNK_ROWS * ROW_BYTES)))
    return sql


def pull_it(sql: str, path: Path) -> None:
    pull(SOURCE, Query(sql, {}), lambda: path.open("wb"), threading.Event())


def _do_nothing(*_: object) -> None:
    """A mock would keep every batch that it is given."""


def pull_it_unprofiled(sql: str, path: Path) -> None:
    with mock.patch.object(Profiler, "update", _do_nothing):
        pull_it(sql, path)


def write_it_bare(sql: str, path: Path) -> None:
    """Use the connector alone: its chunks, one by one, into a writer with the same compression."""
    import snowflake.connector

    exact = {} if snowflake.connector.__version__.startswith("4.") else {"number_to_decimal": True}
    with snowflake.connector.connect(connection_name="test", arrow_number_to_decimal=True) as connection:
        chunks = connection.cursor().execute(sql).get_result_batches()
        tables = (chunk.to_arrow(force_microsecond_precision=True, **exact) for chunk in chunks)
        first = next(tables)
        with pq.ParquetWriter(path, first.schema, compression=COMPRESSION) as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)


def measure(work: Callable[[str, Path], None], sql: str, path: Path) -> Cost:
    work("select 0 megabytes", path)  # so that imports are not timed
    update, in_profile = Profiler.update, [0.0]

    def timed_update(profiler: Profiler, batch: pa.RecordBatch) -> None:
        began = time.thread_time()
        update(profiler, batch)
        in_profile[0] += time.thread_time() - began

    wall, cpu = time.perf_counter(), time.process_time()
    with mock.patch.object(Profiler, "update", timed_update):
        work(sql, path)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    path.unlink()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(wall, cpu, peak / 1e6, in_profile[0])


def in_new_process(label: str, work: Callable[[str, Path], None], sql: str, path: Path) -> Cost:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        cost = pool.submit(measure, work, sql, path).result()
    print(f"{label:<24}{cost.wall:7.1f} s wall{cost.cpu:7.1f} s CPU{cost.peak_mb:7.0f} MB at peak", flush=True)
    return cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small-mb", type=int, default=500)
    parser.add_argument("--large-mb", type=int, default=5000)
    sizes = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, warehouse(folder) as server:
        os.environ.update(server.env, PYTHONWARNINGS="ignore::FutureWarning")
        path = Path(folder, "snapshot.parquet")
        _, small_sql, large_sql = (can_subset(server, size) for size in (0, sizes.small_mb, sizes.large_mb))
        bare, small, unprofiled = [], [], []
        for _ in range(3):
            bare.append(in_new_process(f"bare writer, {sizes.small_mb} MB", write_it_bare, small_sql, path))
            small.append(in_new_process(f"pull, {sizes.small_mb} MB", pull_it, small_sql, path))
            unprofiled.append(in_new_process(f"no profile, {sizes.small_mb} MB", pull_it_unprofiled, small_sql, path))
        large = in_new_process(f"pull, {sizes.large_mb} MB", pull_it, large_sql, path)

    growth = large.peak_mb / np.median([cost.peak_mb for cost in small])
    wall = min(cost.wall for cost in small) / min(cost.wall for cost in bare)
    cpu = min(cost.cpu for cost in small) / min(cost.cpu for cost in bare)
    print(f"\nMemory, large pull over small: {growth:.2f} (goal 1.25), at {large.peak_mb:.0f} MB (goal 1,000)")
    print(f"Time, pull over bare writer, best of three: {wall:.2f} wall, {cpu:.2f} CPU (goal 1.5)")
    # Two runs differ by more than the profile takes, so its calls are timed.
    added = large.profile_cpu / (large.cpu - large.profile_cpu)
    memory = np.median([cost.peak_mb for cost in small]) / np.median([cost.peak_mb for cost in unprofiled])
    print(f"The profile adds {added:.1%} to the large pull's CPU (goal 5%). Memory, with over without: {memory:.2f}")


if __name__ == "__main__":
    main()

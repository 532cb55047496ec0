"""The work of the `night` benchmark without sweepfleet: in a plain loop, and by Ray Data's `map_groups`.

Both pull the two tables, save each subset's model and write its forecast. Neither keeps a snapshot or a record.
"""

import json
import logging
import multiprocessing
import os
import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing.synchronize import Barrier
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import snowflake.connector

from benchmarks.night_fleet import CONFIG, fit, forecast

PROCESSES = 2
TABLES = ("select * from sales", "select * from upcoming")

Login = Mapping[str, object]


@dataclass(frozen=True)
class Plain:
    """`refit` is the mean CPU seconds of one."""

    seconds: float
    refit: float


def pull(login: Login) -> pa.Table:
    """Give both tables' rows in one table. The days to forecast have no units."""
    with warnings.catch_warnings(action="ignore"), snowflake.connector.connect(**login) as connection:
        tables = [connection.cursor().execute(sql).fetch_arrow_all() for sql in TABLES]
    rows = pa.concat_tables(tables, promote_options="default").replace_schema_metadata(None)
    return rows.rename_columns([name.lower() for name in rows.column_names])


def one_subset(folder: Path, rows: pa.Table) -> pa.Table:
    store, is_upcoming = rows["store"][0], rows["units"].is_null()
    past, upcoming = rows.filter(pc.invert(is_upcoming)), rows.filter(is_upcoming)
    (model := folder / "models" / str(store)).mkdir(parents=True)
    began = time.thread_time()
    fit(CONFIG, past, model)
    spent = {"refit": [time.thread_time() - began]}
    made = forecast(model, upcoming)
    pq.write_table(made.append_column("store", pa.repeat(store, len(made))), folder / "forecasts" / f"{store}.parquet")
    return pa.table(spent)


def by_store(rows: pa.Table) -> Iterator[pa.Table]:
    """Each is a copy, since a slice would be pickled with its whole table."""
    stores = rows["store"].to_numpy()
    order, rows = np.argsort(stores, kind="stable"), rows.combine_chunks()
    return map(rows.take, np.split(order, np.flatnonzero(np.diff(stores[order])) + 1))


def meet(others: Barrier) -> None:
    others.wait()


def plain_loop(folder: Path, login: Login) -> Plain:
    """The clock starts once the processes have imported everything."""
    (folder / "forecasts").mkdir(parents=True)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(PROCESSES, context, meet, (context.Barrier(PROCESSES),)) as pool:
        list(pool.map(abs, range(PROCESSES)))
        began = time.perf_counter()
        spent = pa.concat_tables(pool.map(partial(one_subset, folder), by_store(pull(login)), chunksize=5))
        return Plain(time.perf_counter() - began, pc.mean(spent["refit"]).as_py())


def ray_data(folder: Path, login: Login) -> None:
    """This is timed as a command of its own, as sweepfleet is. It prints the mean CPU seconds of a refit."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray.data

    (folder / "forecasts").mkdir(parents=True)
    with ray.init("local", num_cpus=PROCESSES, include_dashboard=False, logging_level="error", log_to_driver=False):
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        ray.data.DataContext.get_current().enable_progress_bars = False
        groups = ray.data.from_arrow(pull(login)).groupby("store", num_partitions=8 * PROCESSES)
        spent = groups.map_groups(lambda rows: one_subset(folder, rows), batch_format="pyarrow")
        print(np.concatenate([batch["refit"] for batch in spent.iter_batches()]).mean())


if __name__ == "__main__":
    # Ray would otherwise send the functions of `__main__` whole, with each task.
    from benchmarks.night_rivals import ray_data as imported

    imported(Path(sys.argv[1]), json.loads(sys.argv[2]))

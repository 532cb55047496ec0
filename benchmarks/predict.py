"""Times `sweepfleet predict` against a plain loop that loads the same models and writes the same rows.

Each subset has a LightGBM model of 300 trees with 31 leaves, and a forecast of 28 days for 20 products: 560 rows of 12
features, through pandas. The overhead is per subset, so a smaller model (--trees) gives a larger ratio. The loop reads
one Parquet file for each subset, loads its model straight from the store, and writes one file, with no fsync. The
batch is timed from its first task to its last file, and must write the same rows.

It also compares the memory of all the batch's processes with that for a tenth as many subsets.
"""

import argparse
import multiprocessing
import runpy
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import date, timedelta
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import threadpoolctl

from benchmarks.harness import Timed, state_of, timed
from benchmarks.seeded_models import seed_models

PROCESSES = 2
DAYS, PRODUCTS = 28, 20
FEATURES = [f"x{number}" for number in range(12)]
RUN_DATE = date(2026, 1, 31)

FLEET_FILE = """
import lightgbm as lgb
import sweepfleet as sf

def train(config, data):
    raise AssertionError("The models are seeded.")

def predict(model, data):
    rows = data.table().to_pandas()
    booster = lgb.Booster(model_file=model.path / "model.txt")
    return rows[["day", "product"]].assign(units=booster.predict(rows[{features}]))

fleet = sf.Fleet(
    "demand",
    query="select * from upcoming where store = :store",
    subsets=[{{"store": number}} for number in range({subsets})],
    train=train,
    space={{}},
    metric="loss",
    predict=predict,
    predict_query="select * exclude (store) from upcoming where store = :store",
    predict_scan="select * from upcoming",
)
"""

_fleet = None


def train_models(folder: Path, trees: int) -> list[Path]:
    """Subsets take turns at a few models. Each gets a copy of its own, so nothing is saved by that."""
    import lightgbm as lgb

    checkpoints = []
    for seed in range(4):
        noise = np.random.default_rng(seed)
        x = noise.normal(size=(3000, len(FEATURES)))
        y = np.sin(x @ noise.normal(size=len(FEATURES))) + x[:, 0] * x[:, 1] + noise.normal(size=len(x))
        checkpoints.append(checkpoint := folder / f"model-{seed}")
        checkpoint.mkdir()
        booster = lgb.train({"verbosity": -1, "num_threads": 1}, lgb.Dataset(x, y, feature_name=FEATURES), trees)
        booster.save_model(checkpoint / "model.txt")
    return checkpoints


def make_project(folder: Path, subsets: int, checkpoints: list[Path]) -> list[tuple[str, Path]]:
    """Give each subset's model, as its id and its folder in the store."""
    (folder / "data").mkdir(parents=True)
    (folder / "rows").mkdir()
    (folder / "fleet.py").write_text(FLEET_FILE.format(features=FEATURES, subsets=subsets))
    (folder / "sweepfleet.toml").write_text(f"[limits]\nsweeps = {PROCESSES}\n")
    noise, tables = np.random.default_rng(0), []
    days = pa.array(RUN_DATE + timedelta(day) for day in range(DAYS) for _ in range(PRODUCTS))
    for store in range(subsets):
        features = {name: noise.normal(size=len(days)) for name in FEATURES}
        rows = pa.table({"day": days, "product": np.tile(np.arange(PRODUCTS), DAYS), **features})
        pq.write_table(rows, folder / "rows" / f"{store}.parquet")
        tables.append(rows.append_column("store", pa.repeat(store, len(rows))))
    pq.write_table(pa.concat_tables(tables), folder / "data" / "upcoming.parquet")
    return seed_models(folder / "fleet.py", checkpoints)


def load_fleet(folder: Path, together) -> None:
    global _fleet
    _fleet = runpy.run_path(str(folder / "fleet.py"))["fleet"]
    threadpoolctl.threadpool_limits(1)
    together.wait()


def forecast_plainly(folder: Path, store: int, model: str, checkpoint: Path) -> tuple[float, float, float]:
    """Give when it began and ended, and the CPU time of `predict` alone."""
    began, rows = time.time(), pq.ParquetFile(folder / "rows" / f"{store}.parquet").read(use_threads=False)
    before = time.process_time()
    frame = _fleet.predict(SimpleNamespace(path=checkpoint), SimpleNamespace(table=lambda: rows))
    call = time.process_time() - before
    table = pa.Table.from_pandas(frame, preserve_index=False)
    for name, value in {"store": store, "run_date": RUN_DATE, "model_id": model}.items():
        table = table.append_column(name, pa.repeat(value, len(table)))
    pq.write_table(table, folder / "plain" / f"{store}.parquet")
    return began, time.time(), call


def plain_loop(folder: Path, models: list[tuple[str, Path]]) -> tuple[float, float]:
    """Give the seconds of a second pass, when the processes are warm, and those of a typical call."""
    (folder / "plain").mkdir()
    context, jobs = multiprocessing.get_context("spawn"), [(folder, n, *model) for n, model in enumerate(models)]
    with ProcessPoolExecutor(PROCESSES, context, load_fleet, (folder, context.Barrier(PROCESSES))) as pool:
        for some in (jobs[:20], jobs):
            began, ended, calls = zip(*pool.map(forecast_plainly, *zip(*some, strict=True), chunksize=5), strict=True)
    return max(ended) - min(began), statistics.median(calls)


def predict(folder: Path, to: str, *, watch_memory: bool = False) -> Timed:
    command = [Path(sys.executable).with_name("sweepfleet"), "predict", "fleet.py", "--json"]
    return timed([*command, "--to", to, "--param", f"run_date={RUN_DATE}"], folder, watch_memory=watch_memory)


def seconds_at_work(folder: Path, run: Timed, to: str) -> float:
    """From the first task on any lane until the last file is written."""
    first = min(span.started for lane in state_of(folder, run).lanes for span in lane.spans)
    return max(file.stat().st_mtime for file in (folder / to).iterdir()) - first


def require_same_rows(folder: Path, to: str) -> None:
    order = [(name, "ascending") for name in ("store", "day", "product")]
    ours, plain = (pq.read_table(folder / name).sort_by(order) for name in (to, "plain"))
    assert ours.equals(plain.select(ours.column_names).cast(ours.schema)), "The two sides wrote different rows."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subsets", type=int, default=1000)
    parser.add_argument("--trees", type=int, default=300, help="in each model, of 31 leaves")
    options = parser.parse_args()
    many, few = options.subsets, options.subsets // 10

    with tempfile.TemporaryDirectory() as temporary:
        checkpoints = train_models(Path(temporary), options.trees)
        large, small = Path(temporary, "large"), Path(temporary, "small")
        floor, call = plain_loop(large, make_project(large, many, checkpoints))
        size = (checkpoints[0] / "model.txt").stat().st_size
        print(
            f"One call loads {size / 1e6:.2f} MB of trees and predicts {DAYS * PRODUCTS} rows in {call * 1e3:.0f} ms."
        )
        print(f"A plain loop over {many:,} subsets, in {PROCESSES} warm processes: {floor:.1f} s", flush=True)

        first = predict(large, "first", watch_memory=True)
        again = predict(large, "again")
        for to, run, rows in (("first", first, "which scans its rows"), ("again", again, "with its rows in the store")):
            require_same_rows(large, to)
            seconds = seconds_at_work(large, run, to)
            print(
                f"sweepfleet, {rows}: {seconds:.1f} s, or {seconds / floor:.2f} times the loop "
                f"({run.seconds:.1f} s with start-up, or {run.seconds / floor:.2f} times)",
                flush=True,
            )

        make_project(small, few, checkpoints)
        least = predict(small, "first", watch_memory=True).peak_bytes
        print(
            f"Memory: {least / 1e9:.2f} GB for {few:,} subsets and {first.peak_bytes / 1e9:.2f} GB for {many:,}, "
            f"or {first.peak_bytes / least:.2f} times"
        )


if __name__ == "__main__":
    main()

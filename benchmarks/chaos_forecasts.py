"""Kills a predict batch while it writes to a Snowflake table. chaos_blocks does so for Parquet.

After each kill, every subset must have all of its old rows or all of its new ones. The next batch starts on what the
kill left, and after every fifth kill a rerun must complete the batch. Then two batches write at once, and each subset
must end with the rows of one. A broken promise is an error.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import tempfile
import threading
import time
from collections import Counter, defaultdict
from contextlib import closing
from datetime import date
from multiprocessing.process import BaseProcess
from pathlib import Path

import psutil
import pyarrow as pa

import tests.support.isolation  # noqa: F401
from benchmarks.seeded_models import seed_models
from sweepfleet.base.overrides import attributes_set
from sweepfleet.cache.sources import SnowflakeSource
from sweepfleet.orchestrator.batch.spec import Request
from sweepfleet.orchestrator.cluster.preflight import Preflight
from sweepfleet.orchestrator.fleet.project import load_project
from sweepfleet.orchestrator.forecasts import Author, Forecast, open_target
from sweepfleet.orchestrator.launch import launched
from tests.support.cluster import ray_cluster
from tests.support.forecasts import read_forecasts
from tests.support.warehouse import Warehouse
from tests.support.warehouse import warehouse as start_warehouse

SUBSETS = 200
YESTERDAY, TODAY = date(2026, 1, 30), date(2026, 1, 31)
KILLS_IN_A_ROW = 5
PATIENCE = 900  # seconds
_PRELOADED = ["pandas", "ray.tune", "sweepfleet.orchestrator.launch", "tests.support.forecasts"]

# A forecast's length changes from round to round, so that rows which were merged and not replaced would show.
FLEET_FILE = """
import os
import time
from pathlib import Path

import pyarrow as pa
import sweepfleet as sf

ROUND, MEETING = int(os.environ.get("ROUND", 0)), os.environ.get("MEETING")

def meet_the_other_batch(store):
    Path(MEETING, f"{{ROUND}}-{{store}}").touch()
    while len(os.listdir(MEETING)) < 2 * len(list(Path(MEETING).glob(f"{{ROUND}}-*"))):
        time.sleep(0.002)

def count(store, round):
    return 5 + (37 * round + 11 * store) % 20

def train(config, data):
    raise AssertionError("The models are seeded.")

def predict(model, data):
    time.sleep(0.005)
    rows = count(data.subset["store"], ROUND)
    table = pa.table({{"round": [ROUND] * rows, "row": range(rows)}})
    if MEETING:
        meet_the_other_batch(data.subset["store"])
    return table

fleet = sf.Fleet(
    "demand",
    query="select :store as store",
    subsets=[{{"store": number}} for number in range({subsets})],
    train=train,
    space={{}},
    metric="loss",
    predict=predict,
)
"""


class TableWatch:
    """Sees what the writer of a table is doing, in the warehouse's log of statements."""

    target = "snowflake:db.public.forecasts"

    def __init__(self, warehouse: Warehouse, dice: random.Random) -> None:
        self._warehouse, self._dice = warehouse, dice

    def begin(self) -> None:
        self._warehouse.reset()
        self._verb = self._dice.choice(["put", "copy", "delete", "delete", "insert", "insert"])
        self._warehouse.slow(0.3, matching=f"{self._verb} ")

    def step(self) -> str | None:
        verbs = [query.sql.split()[0] for query in self._warehouse.queries()]
        # The first load is the batch's check of the target, and has no rows.
        return f"at {self._verb.upper()}" if verbs.count("put") > 1 and verbs[-1] == self._verb else None


def run_batch(file: Path, target: str, variables: dict[str, str]) -> None:
    """A batch without Prefect and the check of each node, which cost seconds and write no forecast."""
    os.environ.update(variables)
    request = Request(params={"run_date": TODAY}, predict_to=target, trains=False)
    with attributes_set(Preflight, check=lambda *_, **__: None), launched(load_project(file), request) as batch:
        batch.wait(PATIENCE)
        batch.raise_if_broken()
        unwritten = [each for each in batch.state().subsets if each.forecast.state not in ("done", "kept")]
        assert not unwritten, unwritten[0]


class Chaos:
    def __init__(self, folder: Path, address: str, warehouse: Warehouse, dice: random.Random) -> None:
        self._folder, self._file = folder, folder / "project/fleet.py"
        self._warehouse, self._dice = warehouse, dice
        (self._file.parent / "data").mkdir(parents=True)
        self._file.write_text(FLEET_FILE.format(subsets=SUBSETS))
        self._file.with_name("sweepfleet.toml").write_text(f'cluster.address = "{address}"\nlimits.sweeps = 1\n')
        (checkpoint := folder / "checkpoint").mkdir()
        (checkpoint / "model").write_text("model")
        self._models = [model for model, _ in seed_models(self._file, [checkpoint])]
        self._count = load_project(self._file).module.count
        self._numbers = itertools.count(1)
        self._processes = multiprocessing.get_context("forkserver")
        self._processes.set_forkserver_preload(_PRELOADED)

    def fill(self, target: str) -> None:
        """Give each subset rows of round 0, for yesterday and today."""
        forecasts = []
        for day, store in itertools.product((YESTERDAY, TODAY), range(SUBSETS)):
            rows = pa.table({"round": [0] * self._count(store, 0), "row": range(self._count(store, 0))})
            forecasts.append(Forecast({"store": store}, {"run_date": day}, self._models[store], rows))
        source, store = SnowflakeSource("test"), load_project(self._file).settings.open_store()
        with closing(open_target(target, Author("demand"), source, store, threading.Event())) as opened:
            opened.check([each.labels for each in forecasts])
            assert not any(map(any, opened.replace(forecasts)))

    def survive(self, watch: TableWatch, kills: int) -> str:
        steps, mixed, reruns, outran, after = Counter[str](), 0, 0, 0, self._rounds(watch.target)
        while steps.total() < kills:
            number, before = next(self._numbers), after
            watch.begin()
            batch = self._start(watch.target, number)
            if step := self._kill_in_a_write(batch, watch):
                after = self._rounds(watch.target)
                assert all(now in (then, number) for then, now in zip(before, after, strict=True)), (before, after)
                steps[step] += 1
                mixed += 0 < after.count(number) < SUBSETS
                print(f"  kill {steps.total()}, {step}: {after.count(number)} of {SUBSETS} subsets are new", flush=True)
                if steps.total() % KILLS_IN_A_ROW and steps.total() < kills:
                    continue
                batch, reruns = self._start(watch.target, number), reruns + 1
            else:
                outran += 1
            self._finish(batch)
            after = self._rounds(watch.target)
            assert after == [number] * SUBSETS, f"Round {number} was left as {after}."
        return (
            f"Snowflake: {kills} kills {dict(steps)}, of which {mixed} left a mix of old and new subsets. "
            f"No subset was partial or doubled, and {reruns} reruns completed. {outran} batches outran their kill."
        )

    def race(self, watch: TableWatch) -> str:
        """The two batches wait for each other at the end of each `predict`, so that their writes meet."""
        self._warehouse.reset()
        numbers, meeting = [next(self._numbers), next(self._numbers)], tempfile.mkdtemp(dir=self._folder)
        for batch in [self._start(watch.target, number, MEETING=meeting) for number in numbers]:
            self._finish(batch)
        after = self._rounds(watch.target)
        assert set(after) <= set(numbers), f"Rounds {numbers} left rows of {after}."
        first, second = map(after.count, numbers)
        return f"Snowflake: of two batches at once, {first} subsets have the rows of one and {second} of the other."

    def _start(self, target: str, number: int, **variables: str) -> BaseProcess:
        # A child makes a token for Ray as it imports this file, and must use the cluster's.
        arguments = (self._file, target, {**os.environ, "ROUND": str(number), **variables})
        batch = self._processes.Process(target=run_batch, args=arguments, daemon=True)
        batch.start()
        return batch

    def _finish(self, batch: BaseProcess) -> None:
        batch.join(PATIENCE)
        assert batch.exitcode == 0, f"A batch ended with status {batch.exitcode}."

    def _kill_in_a_write(self, batch: BaseProcess, watch: TableWatch) -> str | None:
        """The batch is frozen for a second look, so a kill never lands after the step that it is counted for."""
        process = psutil.Process(batch.pid)
        while batch.is_alive():
            if watch.step():
                process.suspend()
                while process.status() != psutil.STATUS_STOPPED:
                    time.sleep(0.001)
                if step := watch.step():
                    batch.kill()
                    batch.join()
                    return step
                process.resume()
            time.sleep(0.02)
        return None

    def _rounds(self, target: str) -> list[int]:
        """Give the round of each subset's rows, having checked that they are whole and yesterday's untouched."""
        found = defaultdict(list)
        for row in read_forecasts(target, self._warehouse):
            found[row["run_date"], row["store"]].append((row["round"], row["row"], row["model_id"]))
        assert found.keys() == {(day, store) for day in (YESTERDAY, TODAY) for store in range(SUBSETS)}, found.keys()
        for (day, store), rows in found.items():
            number = rows[0][0] if day == TODAY else 0
            whole = [(number, row, self._models[store]) for row in range(self._count(store, number))]
            assert sorted(rows) == whole, f"The rows of store {store} for {day} are not those of one forecast."
        return [found[TODAY, store][0][0] for store in range(SUBSETS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--races", type=int, default=3, help="of two batches")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    dice = random.Random(options.seed)

    with (
        tempfile.TemporaryDirectory() as temporary,
        start_warehouse(Path(temporary, "warehouse")) as warehouse,
        ray_cluster({"cpu": 8}, join=False) as nodes,
    ):
        os.environ.update(warehouse.env, SNOWFLAKE_DEFAULT_CONNECTION_NAME="test")
        chaos = Chaos(Path(temporary), nodes.address, warehouse, dice)
        watch = TableWatch(warehouse, dice)
        chaos.fill(watch.target)
        print(chaos.survive(watch, options.kills), flush=True)
        for _ in range(options.races):
            print(chaos.race(watch), flush=True)


if __name__ == "__main__":
    main()

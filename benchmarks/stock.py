"""What a fleet is compared with. It runs in a project's folder, and prints each subset's scores as JSON.

    stock.py tune FLEET    a process per subset with stock Tune and reuse_actors=True, one per CPU at once
    stock.py loop FLEET    the same trials in a plain loop, in one warm process per CPU

It takes the query, `prepare`, `train` and the space from the fleet's file, and uses nothing else of sweepfleet.
"""

import importlib
import json
import logging
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"

import duckdb
import ray
from ray import tune
from ray.tune.search import Searcher
from ray.tune.search.sample import Integer, LogUniform

from sweepfleet.base.overrides import attributes_set


class ColdAx(Searcher):
    """Ax's own client with its defaults. Ray's AxSearch does not work with this Ax."""

    def __init__(self, space: Mapping[str, Any], metric: str, seed: int) -> None:
        from ax import Client, RangeParameterConfig

        super().__init__(metric=metric, mode="min")
        ranges = [
            RangeParameterConfig(
                name,
                (domain.lower, domain.upper - isinstance(domain, Integer)),
                "int" if isinstance(domain, Integer) else "float",
                scaling="log" if isinstance(domain.sampler, LogUniform) else "linear",
            )
            for name, domain in space.items()
        ]
        self._client, self._indices = Client(random_seed=seed), {}
        self._client.configure_experiment(ranges)
        self._client.configure_optimization(f"-{metric}")

    def suggest(self, trial_id: str) -> dict[str, Any]:
        [(self._indices[trial_id], config)] = self._client.get_next_trials(1).items()
        return dict(config)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self._client.complete_trial(self._indices[trial_id], {self.metric: result[self.metric]})

    def save(self, checkpoint_path: str) -> None:
        pass


def load(file: str) -> Any:
    sys.path.insert(0, str(Path.cwd()))
    return importlib.import_module(Path(file).stem).fleet


def query(sql: str, values: Mapping[str, Any]) -> Any:
    database = duckdb.connect()
    for file in Path("data").glob("*.parquet"):
        database.read_parquet(str(file)).create_view(file.stem)
    bound = {name: values[name] for name in re.findall(r":(\w+)", sql)}
    return database.execute(re.sub(r":(\w+)", r"$\1", sql), bound).to_arrow_table()


def prepared(fleet: Any, subset: Mapping[str, Any]) -> SimpleNamespace:
    table = query(fleet.query, {**(fleet.params or {}), **subset})
    return SimpleNamespace(prepared=fleet.prepare(SimpleNamespace(table=lambda: table)))


def tune_one(file: str, subset: Mapping[str, Any], seed: int, address: str, storage: str) -> list[float]:
    fleet = load(file)
    ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    searcher = ColdAx(fleet.space, fleet.metric, seed) if fleet.search == "ax" else None
    grid = tune.Tuner(
        tune.with_parameters(fleet.train, data=prepared(fleet, subset)),
        param_space=None if searcher else fleet.space,
        tune_config=tune.TuneConfig(
            search_alg=searcher, num_samples=fleet.trials, max_concurrent_trials=1, reuse_actors=True
        ),
        run_config=tune.RunConfig(name=str(seed), storage_path=storage, verbose=0),
    ).fit()
    return [float(result.metrics_dataframe[fleet.metric].min()) for result in grid]


def loop_one(file: str, subset: Mapping[str, Any]) -> list[float]:
    fleet = load(file)
    data, scores = prepared(fleet, subset), []
    for _ in range(fleet.trials):
        reports: list[Mapping[str, float]] = []
        with attributes_set(tune, report=lambda metrics, to=reports, **_: to.append(metrics)):
            fleet.train({name: domain.sample() for name, domain in fleet.space.items()}, data)
        scores.append(min(report[fleet.metric] for report in reports))
    return scores


def main(side: str, file: str, *arguments: str) -> None:
    if side == "one":
        print(json.dumps(tune_one(file, *json.loads(arguments[0]))))
        return
    fleet = load(file)
    subsets = query(fleet.subsets, fleet.params or {}).to_pylist()
    if side == "loop":
        with ProcessPoolExecutor() as processes:
            print(json.dumps(list(zip(subsets, processes.map(partial(loop_one, file), subsets), strict=True))))
        return
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, ThreadPoolExecutor(os.cpu_count()) as threads:
        address = ray.init(include_dashboard=False, log_to_driver=False, _temp_dir=folder).address_info["address"]

        def in_a_process(seed: int) -> list[float]:
            command = [sys.executable, __file__, "one", file, json.dumps([subsets[seed], seed, address, folder])]
            return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])

        print(json.dumps(list(zip(subsets, threads.map(in_a_process, range(len(subsets))), strict=True))))
        ray.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])

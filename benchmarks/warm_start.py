"""Sets warm starts beside the plain method on LCBench, and beside cold sweeps on subsets that are unlike each other.

    python -m benchmarks.warm_start lcbench22.csv.gz

Fleets are replayed through the product's searcher without Ray, one sweep after another, so that many seeds are quick.
A sweep learns only from the trials that earlier sweeps of the same replay ran.
"""

import argparse
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pyarrow.compute
import pyarrow.csv
from threadpoolctl import threadpool_limits

from benchmarks import lcbench_fleet
from benchmarks.curves import TRIALS, header, mean_curve, row, trials_to_reach
from sweepfleet.orchestrator import search
from sweepfleet.orchestrator.search import History, Observation, Point, Proposal
from sweepfleet.orchestrator.search.points import Array, fingerprint

Subset: TypeAlias = Callable[[Point], float]
Method: TypeAlias = Callable[[Sequence[History], int], list[Proposal]]

SPACE = search.Space(lcbench_fleet.SPACE)
BOWLS = 22


def lcbench(path: Path, seed: int) -> list[Subset]:
    table = pyarrow.csv.read_csv(path)
    tasks = table["task"].unique().to_pylist()
    return [lcbench_fleet.Lookup(table.filter(pyarrow.compute.field("task") == task)).regret for task in tasks]


def unrelated(seed: int) -> list[Subset]:
    """Make bowls, each with its own optimum and its own parameters that matter."""
    rng = np.random.default_rng([seed, 1])
    places = SPACE.features([SPACE.draw(rng) for _ in range(2000)])

    def subset(optimum: Array, weights: Array) -> Subset:
        median = np.median((places - optimum) ** 2 @ weights)
        return lambda point: float((SPACE.features([point])[0] - optimum) ** 2 @ weights / median)

    return [subset(optimum, rng.lognormal(size=len(optimum))) for optimum in places[:BOWLS]]


def cold(siblings: Sequence[History], seed: int) -> list[Proposal]:
    return []


def plain(siblings: Sequence[History], seed: int) -> list[Proposal]:
    """Start with the five latest winners that differ."""
    winners = [min(each.observations, key=lambda trial: trial.score or 0).point for each in siblings]
    return [Proposal(point, "siblings") for point in {fingerprint(each): each for each in winners}.values()][:5]


def ours(siblings: Sequence[History], seed: int) -> list[Proposal]:
    return search.warm_starts(SPACE, search="ax", mode="min", trials=TRIALS, seed=seed, own=None, siblings=siblings)


def sweep(subset: Subset, starts: Sequence[Proposal], engine: str, seed: int) -> History:
    searcher = search.SweepSearcher(
        SPACE,
        search=engine,
        metric="regret",
        mode="min",
        seed=seed,
        trials=TRIALS,
        patience=None,
        starts=starts,
        finished=[],
        unfinished=[],
    )
    observations = []
    for trial_id in map(str, range(TRIALS)):
        searcher.suggest(trial_id)
        point = searcher.proposal(trial_id).point
        observations.append(Observation(point, subset(point)))
        searcher.on_trial_complete(trial_id, {"regret": observations[-1].score})
    return History(observations)


def replay(make_fleet: Callable[[int], list[Subset]], method: Method, engine: str, seed: int) -> Array:
    """Give a fleet's mean regret after each trial. Its first sweep is left out, since that is cold for all methods."""
    subsets, rng = make_fleet(seed), np.random.default_rng(seed)
    histories: list[History] = []
    for at, sweep_seed in zip(rng.permutation(len(subsets)), rng.integers(2**32, size=len(subsets)), strict=True):
        histories.append(sweep(subsets[at], method(histories[::-1], int(sweep_seed)), engine, int(sweep_seed)))
    return mean_curve([[trial.score or 0 for trial in each.observations] for each in histories[1:]])


def report(curves: dict[str, Array]) -> None:
    """Each method has a curve for each seed. Warm sweeps inherit from one another, so a whole fleet is one sample."""
    header()
    target = curves["cold"].mean(axis=0)[-1]
    for name, each in curves.items():
        row(name, each.mean(axis=0), f"trials to match {TRIALS} cold: {trials_to_reach(each.mean(axis=0), target)}")
    for name in sorted(curves.keys() - {"ours"}):
        gaps = curves["ours"] - curves[name]
        row(f"ours - {name}", gaps.mean(axis=0))
        row("  standard error", gaps.std(axis=0, ddof=1) / np.sqrt(len(gaps)))


def _warm_up(engine: str) -> None:
    # A limit set later would not reach the thread on which Ax fits.
    os.environ["OMP_NUM_THREADS"] = "1"
    search.preload(engine)
    threadpool_limits(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path, help="the LCBench extract, as gzipped CSV")
    parser.add_argument("--search", choices=["ax", "optuna", "random"], default="ax")
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    if not options.path.is_file():
        parser.error(f"{options.path} is not a file")

    fleets: list[tuple[str, Callable[[int], list[Subset]], list[Method]]] = [
        ("LCBench", partial(lcbench, options.path), [cold, plain, ours]),
        ("Unrelated subsets", unrelated, [cold, ours]),
    ]
    with ProcessPoolExecutor(initializer=_warm_up, initargs=(options.search,)) as processes:
        for title, make_fleet, methods in fleets:
            print(f"\n{title}", flush=True)
            runs = {each.__name__: partial(replay, make_fleet, each, options.search) for each in methods}
            report({name: np.array(list(processes.map(run, range(options.seeds)))) for name, run in runs.items()})


if __name__ == "__main__":
    main()

"""Replays fleets through the product's searcher, with and without warm starts.

    python -m benchmarks.warm_start lcbench22.csv.gz

The file holds LCBench's final validation accuracy for the same configurations on many data sets. Each is a subset, and
a trial is answered by the nearest row. Regret is 0 at a subset's best row and 1 at its median.
A sweep learns only from the trials that earlier sweeps of the same replay ran.
"""

import argparse
import csv
import gzip
import json
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
from ray import tune

from sweepfleet.orchestrator.search import (
    History,
    Observation,
    Point,
    Proposal,
    Space,
    SweepSearcher,
    preload,
    warm_starts,
)
from sweepfleet.orchestrator.search.points import Array, fingerprint

Subset: TypeAlias = Callable[[Point], float]
Method: TypeAlias = Callable[[Sequence[History], int], list[Proposal]]

TRIALS = 20
SHOWN = (1, 2, 3, 5, 10, 20)
SPACE = Space(
    {
        "batch_size": tune.lograndint(16, 513),
        "max_dropout": tune.uniform(0, 1),
        "max_units": tune.lograndint(64, 1025),
        "num_layers": tune.randint(1, 5),
        "learning_rate": tune.loguniform(1e-4, 1e-1),
        "momentum": tune.uniform(0.1, 0.99),
        "weight_decay": tune.uniform(1e-5, 0.1),
    }
)


def lcbench(path: Path) -> list[Subset]:
    tasks = defaultdict(list)
    with gzip.open(path, "rt") as file:
        for row in csv.DictReader(file):
            tasks[row.pop("task")].append({name: float(value) for name, value in row.items()})

    def subset(rows: list[Point]) -> Subset:
        places = SPACE.features(rows)
        accuracy = np.array([row["val_accuracy"] for row in rows])
        regret = (accuracy.max() - accuracy) / (accuracy.max() - np.median(accuracy))
        return lambda point: float(regret[((places - SPACE.features([point])) ** 2).sum(axis=1).argmin()])

    return [subset(rows) for rows in tasks.values()]


def unrelated(count: int, seed: int) -> list[Subset]:
    """Make bowls, each with its own optimum and its own parameters that matter."""
    rng = np.random.default_rng([seed, 1])
    places = SPACE.features([SPACE.draw(rng) for _ in range(2000)])

    def subset(optimum: Array, weights: Array) -> Subset:
        median = np.median((places - optimum) ** 2 @ weights)
        return lambda point: float((SPACE.features([point])[0] - optimum) ** 2 @ weights / median)

    return [subset(optimum, rng.lognormal(size=len(optimum))) for optimum in places[:count]]


def cold(siblings: Sequence[History], seed: int) -> list[Proposal]:
    return []


def plain(siblings: Sequence[History], seed: int) -> list[Proposal]:
    """Start with the five latest winners that differ."""
    winners = [min(each.observations, key=lambda trial: trial.score or 0).point for each in reversed(siblings)]
    return [Proposal(point, "siblings") for point in {fingerprint(each): each for each in winners}.values()][:5]


def ours(siblings: Sequence[History], seed: int) -> list[Proposal]:
    return warm_starts(SPACE, search="ax", mode="min", trials=TRIALS, seed=seed, own=None, siblings=siblings)


def sweep(subset: Subset, starts: Sequence[Proposal], search: str, seed: int) -> History:
    searcher = SweepSearcher(
        SPACE,
        search=search,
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


def replay(subsets: Sequence[Subset], method: Method, search: str, lanes: int, seed: int) -> Array:
    """Give the regret after each trial of each sweep. The sweeps on the other lanes are not yet there to learn from."""
    rng = np.random.default_rng(seed)
    histories: list[History] = []
    for at, sweep_seed in zip(rng.permutation(len(subsets)), rng.integers(2**32, size=len(subsets)), strict=True):
        siblings = histories[: max(0, len(histories) - lanes + 1)]
        histories.append(sweep(subsets[at], method(siblings, int(sweep_seed)), search, int(sweep_seed)))
    regrets = np.array([[trial.score for trial in each.observations] for each in histories])
    return np.minimum.accumulate(regrets, axis=1)


def report(title: str, regrets: dict[str, Array], lanes: int) -> None:
    """Print mean regrets, from arrays of seed x sweep x trial. The first sweep of each lane is cold for all methods."""

    def line(name: str, cells: Sequence[str]) -> None:
        print(f"{name:<24}", *(f"{cell:>15}" for cell in cells))

    later = {name: each[:, lanes:].reshape(-1, TRIALS) for name, each in regrets.items()}
    print(f"\n{title}: {len(later['cold'])} sweeps that had a finished sibling")
    line("trials", [*map(str, SHOWN), f"to match {TRIALS} cold"])
    whole = {f"{name}, all sweeps": each.reshape(-1, TRIALS) for name, each in regrets.items()}
    for group in (later, whole):
        target = next(iter(group.values()))[:, -1].mean()
        for name, each in group.items():
            means = each.mean(axis=0)
            matches = next((str(at + 1) for at, mean in enumerate(means) if mean <= target + 1e-12), "-")
            line(name, [*(f"{means[trials - 1]:.3f}" for trials in SHOWN), matches])
    for name in sorted(later.keys() - {"ours"}):
        gaps = later["ours"] - later[name]
        means, errors = gaps.mean(axis=0), gaps.std(axis=0, ddof=1) / np.sqrt(len(gaps))
        line(f"ours - {name} (± s.e.)", [f"{means[trials - 1]:+.3f} ± {errors[trials - 1]:.3f}" for trials in SHOWN])
    # Warm sweeps inherit from one another, so the standard errors above understate how much whole fleets differ.
    for name, each in regrets.items():
        print(f"{name} at {TRIALS} trials, by seed:", *(f"{mean:.3f}" for mean in each[:, lanes:, -1].mean(axis=1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path, help="the LCBench extract, as gzipped CSV")
    parser.add_argument("--search", choices=["ax", "optuna", "random"], default="ax")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--lanes", type=int, default=1, help="sweeps at once")
    parser.add_argument("--json", type=Path, help="also write every sweep's regrets here")
    args = parser.parse_args()
    if not args.path.is_file():
        parser.error(f"{args.path} is not a file")

    preload(args.search)
    tasks = lcbench(args.path)
    fleets: dict[str, tuple[list[list[Subset]], list[Method]]] = {
        "LCBench": ([tasks] * args.seeds, [cold, plain, ours]),
        "Unrelated subsets": ([unrelated(len(tasks), seed) for seed in range(args.seeds)], [cold, ours]),
    }
    document = {}
    for title, (by_seed, methods) in fleets.items():
        started = time.process_time()
        regrets = {
            method.__name__: np.array(
                [replay(subsets, method, args.search, args.lanes, seed) for seed, subsets in enumerate(by_seed)]
            )
            for method in methods
        }
        report(title, regrets, args.lanes)
        seconds = (time.process_time() - started) / (len(methods) * args.seeds * len(tasks))
        print(f"{seconds:.2f} CPU seconds per sweep of {TRIALS} trials", flush=True)
        document[title] = {name: each.tolist() for name, each in regrets.items()}
    if args.json:
        args.json.write_text(json.dumps(document))


if __name__ == "__main__":
    main()

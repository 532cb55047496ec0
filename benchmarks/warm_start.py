"""Sets warm starts beside simpler methods on like subsets, and beside cold sweeps on unlike ones.

    python -m benchmarks.warm_start lcbench22.csv.gz

Fleets are replayed through the product's searcher without Ray, one sweep after another, so that many seeds are quick.
A sweep learns only from the trials that earlier sweeps of the same replay ran.
"""

import argparse
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pyarrow.compute
import pyarrow.csv
from threadpoolctl import threadpool_limits

from benchmarks import lcbench_fleet
from benchmarks.curves import SHORT_TRIALS, TRIALS, header, row, spread
from sweepfleet.orchestrator import search
from sweepfleet.orchestrator.search import Observation, PastSweep, Point, Proposal
from sweepfleet.orchestrator.search.points import Array, fingerprint

Subset: TypeAlias = Callable[[Point], float]
Method: TypeAlias = Callable[[Sequence[PastSweep], int, int], list[Proposal]]

SPACE = search.Space(lcbench_fleet.SPACE)
BOWLS = 22


def lcbench(path: Path, seed: int) -> list[Subset]:
    table = pyarrow.csv.read_csv(path)
    tasks = table["task"].unique().to_pylist()
    return [lcbench_fleet.Lookup(table.filter(pyarrow.compute.field("task") == task)).regret for task in tasks]


def unrelated(seed: int) -> list[Subset]:
    """Make bowls, each with its own optimum and its own parameters that matter."""
    rng = np.random.default_rng([seed, 1])
    return _bowls(rng.random((BOWLS, len(SPACE.axes))), rng.lognormal(size=(BOWLS, len(SPACE.axes))), rng)


def alike(seed: int) -> list[Subset]:
    """Make bowls that differ a little. A searcher gains on them up to its last trial, so scouts could only harm."""
    rng, axes = np.random.default_rng([seed, 1]), len(SPACE.axes)
    optima = np.clip(rng.random(axes) + rng.normal(0, 0.12, (BOWLS, axes)), 0, 1)
    return _bowls(optima, rng.lognormal(size=axes) * rng.lognormal(0, 0.5, (BOWLS, axes)), rng)


def _bowls(optima: Array, weights: Array, rng: np.random.Generator) -> list[Subset]:
    places = SPACE.features_at(rng.random((2000, len(SPACE.axes))))

    def bowl(optimum: Array, weights: Array) -> Subset:
        median = np.median((places - optimum) ** 2 @ weights)
        return lambda point: float((SPACE.features([point])[0] - optimum) ** 2 @ weights / median)

    return list(map(bowl, SPACE.features_at(optima), weights))


def cold(siblings: Sequence[PastSweep], trials: int, seed: int) -> list[Proposal]:
    return []


def plain(siblings: Sequence[PastSweep], trials: int, seed: int) -> list[Proposal]:
    """Start with the five latest winners that differ."""
    winners = [min(each, key=lambda trial: trial.score or 0).point for each in siblings]
    return [Proposal(point, "siblings") for point in {fingerprint(each): each for each in winners}.values()][:5]


def ours(siblings: Sequence[PastSweep], trials: int, seed: int) -> list[Proposal]:
    return search.warm_starts(
        SPACE, search="ax", mode="min", trials=trials, patience=None, seed=seed, own=None, siblings=siblings
    )


def no_scouts(siblings: Sequence[PastSweep], trials: int, seed: int) -> list[Proposal]:
    """Leave the scouts' trials to the searcher."""
    return [each for each in ours(siblings, trials, seed) if each.origin != "scout"]


def random_scouts(siblings: Sequence[PastSweep], trials: int, seed: int) -> list[Proposal]:
    """Give the scouts' trials to random points."""
    rng = np.random.default_rng([seed, 3])
    starts = ours(siblings, trials, seed)
    return [replace(each, point=SPACE.draw(rng)) if each.origin == "scout" else each for each in starts]


def sweep(subset: Subset, starts: Sequence[Proposal], engine: str, trials: int, seed: int) -> PastSweep:
    searcher = search.SweepSearcher(
        SPACE,
        search=engine,
        metric="regret",
        mode="min",
        seed=seed,
        trials=trials,
        patience=None,
        starts=starts,
        finished=[],
        unfinished=[],
    )
    observations = []
    for trial_id in map(str, range(trials)):
        searcher.suggest(trial_id)
        proposal = searcher.proposal(trial_id)
        observations.append(Observation(proposal.point, subset(proposal.point), proposal.origin))
        searcher.on_trial_complete(trial_id, {"regret": observations[-1].score})
    return list(observations)


def replay(make_fleet: Callable[[int], list[Subset]], method: Method, engine: str, trials: int, seed: int) -> Array:
    """Give each sweep's regret after each trial. The first sweep is left out, since that is cold for all methods."""
    subsets, rng = make_fleet(seed), np.random.default_rng([seed, 2])
    histories: list[PastSweep] = []
    for at, sweep_seed in zip(rng.permutation(len(subsets)), rng.integers(2**32, size=len(subsets)), strict=True):
        starts = method(histories[::-1], trials, int(sweep_seed))
        histories.append(sweep(subsets[at], starts, engine, trials, int(sweep_seed)))
    return np.minimum.accumulate([[trial.score or 0 for trial in each] for each in histories[1:]], axis=1)


def report(title: str, rival: str, theirs: Array, mine: Array) -> None:
    """The regrets are by fleet, sweep and trial. Warm sweeps inherit from one another, so a fleet is one sample."""
    print(f"\n{title}: {len(mine)} fleets, {mine.shape[2]} trials a sweep")
    header()
    gaps = (mine - theirs).mean(axis=1)
    row(rival, theirs.mean(axis=(0, 1)), spread(theirs[:, :, -1].mean(axis=1)))
    row("ours", mine.mean(axis=(0, 1)), spread(mine[:, :, -1].mean(axis=1)))
    row("difference", gaps.mean(axis=0))
    row("standard error", gaps.std(axis=0, ddof=1) / np.sqrt(len(gaps)))


def _warm_up(engine: str) -> None:
    search.preload(engine)
    threadpool_limits(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path, help="the LCBench extract, as gzipped CSV")
    parser.add_argument("--search", choices=["ax", "optuna", "random"], default="ax")
    parser.add_argument("--seeds", type=int, default=100, help="how many fleets on LCBench; the bowls get a tenth")
    parser.add_argument("--trials", type=int, nargs="+", default=[TRIALS, SHORT_TRIALS], help="of every sweep")
    options = parser.parse_args()
    if not options.path.is_file():
        parser.error(f"{options.path} is not a file")

    few = max(options.seeds // 10, 2)
    comparisons: list[tuple[str, Callable[[int], list[Subset]], list[Method], int]] = [
        ("LCBench", partial(lcbench, options.path), [plain, no_scouts, random_scouts], options.seeds),
        ("Like bowls", alike, [plain, no_scouts], few),
        ("Unrelated bowls", unrelated, [cold], few),
    ]
    with ProcessPoolExecutor(initializer=_warm_up, initargs=(options.search,)) as processes:
        for trials, (title, make_fleet, rivals, seeds) in itertools.product(options.trials, comparisons):
            mine, *others = (
                np.array([*processes.map(partial(replay, make_fleet, method, options.search, trials), range(seeds))])
                for method in (ours, *rivals)
            )
            half = mine.shape[1] // 2
            for rival, theirs in zip(rivals, others, strict=True):
                report(title, rival.__name__, theirs, mine)
                report(f"{title}, later half of the sweeps", rival.__name__, theirs[:, half:], mine[:, half:])


if __name__ == "__main__":
    main()

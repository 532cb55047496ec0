"""What refits save and what they cost, beside a sweep every night.

A replay plays each night through the product's own policy, and judges that night's model on the next day's rows.
With --real, seven nights of real batches are run both ways instead.
"""

import argparse
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import sweepfleet as sf
from benchmarks import nights_real
from benchmarks.nights_fleets import SPACE, SUBSETS, WINDOW, DailyRows, flights, made_up
from benchmarks.nights_replay import Replayed, replay
from sweepfleet.orchestrator.search.points import Array

NIGHTS = 56
EVERY_NIGHT = "a sweep every night"
POLICIES: dict[str, dict[str, Any]] = {
    EVERY_NIGHT: {},
    "28d, and when 25% worse": {"retune": "28d", "retune_if_worse": 0.25},
    "28d alone": {"retune": "28d"},
    "a random config, never tuned": {"retune": "never", "trials": 1},
}
FLEETS: dict[str, Callable[[int, int], list[DailyRows]]] = {"Flights": flights, "Made up": made_up}


def mean_and_error(samples: Sequence[float] | Array, digits: int) -> str:
    return f"{np.mean(samples):.{digits}f} ± {np.std(samples, ddof=1) / np.sqrt(len(samples)):.{digits}f}"


def nights_until_swept(run: Replayed, subsets: Sequence[DailyRows]) -> list[int]:
    """For each subset that moved. 1 is the first night that has a day of its new rows."""
    moved = {at: rows.moves_on + 1 - WINDOW for at, rows in enumerate(subsets) if rows.moves_on}
    return [1 + int(np.argmax([*run.swept[night:, at], True])) for at, night in moved.items()]


def report(runs: dict[str, list[Replayed]], fleets: Sequence[Sequence[DailyRows]]) -> None:
    """All policies see the same rows for a seed, so each ratio is taken within a seed."""
    print(f"{'':34}{'times fewer trials':>20}{'error, % more':>16}   nights until a moved subset is swept")
    for name, ours in runs.items():
        pairs = list(zip(ours, runs[EVERY_NIGHT], strict=True))
        fewer = [theirs.trials.sum() / run.trials.sum() for run, theirs in pairs]
        more = [100 * (run.errors.mean() / theirs.errors.mean() - 1) for run, theirs in pairs]
        waits = Counter(wait for pair in zip(ours, fleets, strict=True) for wait in nights_until_swept(*pair))
        late = {"later": sum(count for wait, count in waits.items() if wait > 3)}
        counts = ", ".join(f"{wait}: {count}" for wait, count in ({n: waits[n] for n in (1, 2, 3)} | late).items())
        print(f"{name:34}{mean_and_error(fewer, 1):>20}{mean_and_error(more, 2):>16}   {counts if waits else ''}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--real", action="store_true", help="run real batches, and give the ratio of lane time")
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--first-seed", type=int, default=0, help="the policy was chosen on seeds from 100")
    parser.add_argument("--search", choices=["ax", "optuna", "random"], default="random", help="after the warm starts")
    options = parser.parse_args()
    if options.real:
        nights_real.compare()
        return
    if options.seeds < 2:
        parser.error("a standard error needs at least two seeds")

    threadpool_limits(1)
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    fleet = sf.Fleet(
        "nights", query="-", subsets=[], train=lambda *_: None, space=SPACE, metric="mae", search=options.search
    )
    for title, make in FLEETS.items():
        print(f"\n{title}: {SUBSETS} subsets, {NIGHTS} nights, {fleet.trials} trials a sweep, {len(seeds)} seeds")
        rows = {seed: make(seed, NIGHTS) for seed in seeds}
        runs = {
            name: [replay(replace(fleet, seed=seed, **policy), rows[seed], NIGHTS) for seed in seeds]
            for name, policy in POLICIES.items()
        }
        report(runs, list(rows.values()))


if __name__ == "__main__":
    main()

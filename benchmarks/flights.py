"""On the demo's flights: what warm starts gain, and how long it takes to reach stock Tune's error.

An error is a destination's best validation error so far, in minutes, averaged over the destinations. The uses of lane
time are those that `sweepfleet report` shows.

    python -m benchmarks.flights --quick    # only one batch of sweepfleet's warm sweeps
"""

import argparse
import re
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.curves import TRIALS, best_so_far, header, mean_curve, row, trials_to_reach
from benchmarks.harness import run_batch, run_stock, state_of
from sweepfleet.demo import write_project
from sweepfleet.orchestrator.results.report.timeline import Timeline
from sweepfleet.orchestrator.results.status import BatchStatus
from sweepfleet.orchestrator.search.points import Array

MORE_TRIALS = 4


class Flights:
    def __init__(self, folder: Path, destinations: int, seeds: int) -> None:
        write_project(folder)
        self._folder, self._seeds = folder, seeds
        self._source = (
            (folder / "flights.py").read_text().replace('"destinations": 8', f'"destinations": {destinations}')
        )

    def ours(self, trials: int, *, warm: bool) -> tuple[Array, float]:
        """Give the error after each trial, and the seconds that a batch takes on an empty store, over all seeds."""
        curves, seconds = [], []
        uses: defaultdict[str, float] = defaultdict(float)
        for seed in range(self._seeds):
            self._write(trials=trials, warm_start=warm, seed=seed)
            run = run_batch(self._folder, "flights.py")
            seconds.append(run.seconds)
            for use, spent in Timeline(BatchStatus.of(state_of(self._folder, run))).lane_seconds.items():
                uses[use] += spent / self._seeds
            curves.append(best_so_far(self._folder, "flights", "dest"))
            shutil.rmtree(self._folder / ".sweepfleet")
        errors, by_seed = np.mean(curves, axis=0), ", ".join(f"{curve[-1]:.3f}" for curve in curves)
        note = f"{errors[-1]:.4f} in {np.mean(seconds):.0f} s; by seed: {by_seed}"
        row(f"{'warm' if warm else 'cold'}, {trials} trials", errors, note)
        held = sum(uses.values())
        shares = ", ".join(f"{use} {spent / held:.1%}" for use, spent in uses.items())
        print(f"{'':18} lanes held {held:.0f} s: {shares}", flush=True)
        return errors, float(np.mean(seconds))

    def stock(self) -> tuple[Array, float]:
        self._write(trials=TRIALS)
        run = run_stock(self._folder, "flights.py")
        errors = mean_curve([scores for _, scores in run.json])
        row("stock Tune, Ax", errors, f"{errors[-1]:.4f} in {run.seconds:.0f} s")
        return errors, run.seconds

    def _write(self, **arguments: object) -> None:
        text = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
        (self._folder / "flights.py").write_text(re.sub(r"trials=\d+", text, self._source))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--destinations", type=int, default=32)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="run only the warm sweeps, with one seed")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        flights = Flights(Path(folder), options.destinations, 1 if options.quick else options.seeds)
        header()
        if options.quick:
            flights.ours(TRIALS, warm=True)
            return
        cold, _ = flights.ours(TRIALS, warm=False)
        warm, warm_seconds = flights.ours(TRIALS, warm=True)
        print(f"Warm trials that match {TRIALS} cold ones: {trials_to_reach(warm, cold[-1])}")

        stock, stock_seconds = flights.stock()
        # Shorter sweeps teach each other less, so the error is checked in batches of that many trials.
        first = trials_to_reach(warm, stock[-1]) or TRIALS + MORE_TRIALS
        for trials in range(first, 2 * TRIALS + 1, MORE_TRIALS):
            errors, seconds = (warm, warm_seconds) if trials == TRIALS else flights.ours(trials, warm=True)
            if errors[-1] <= stock[-1]:
                print(f"Stock Tune's error is reached in {seconds / stock_seconds:.2f} of its time")
                break
        else:
            print(f"Stock Tune's error was not reached in {2 * TRIALS} trials")


if __name__ == "__main__":
    main()

"""On the demo's flights: what warm starts gain, and how long it takes to reach stock Tune's error.

An error is a destination's best validation error so far, in minutes, averaged over the destinations.
"""

import argparse
import re
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

import sweepfleet as sf
from benchmarks.harness import run_batch, run_stock
from sweepfleet.demo import write_project
from sweepfleet.orchestrator.search.points import Array

TRIALS = 20
SHOWN = (1, 2, 3, 5, 8, 10, 20)


class Flights:
    def __init__(self, folder: Path, destinations: int) -> None:
        write_project(folder)
        self._folder = folder
        self._source = (
            (folder / "flights.py").read_text().replace('"destinations": 8', f'"destinations": {destinations}')
        )

    def ours(self, trials: int, **arguments: object) -> tuple[Array, float]:
        """Give the error after each trial, and the seconds that the batch took on an empty store."""
        self._write(trials=trials, **arguments)
        seconds, scores = run_batch(self._folder, "flights.py").seconds, defaultdict(list)
        for trial in sf.results("flights", store=self._folder / ".sweepfleet").trials().to_pylist():
            scores[trial["dest"]].append(np.inf if trial["score"] is None else trial["score"])
        shutil.rmtree(self._folder / ".sweepfleet")
        return _errors(list(scores.values())), seconds

    def stock(self) -> tuple[Array, float]:
        self._write(trials=TRIALS)
        run = run_stock(self._folder, "flights.py")
        return _errors([scores for _, scores in run.json]), run.seconds

    def _write(self, **arguments: object) -> None:
        text = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
        (self._folder / "flights.py").write_text(re.sub(r"trials=\d+", text, self._source))


def _errors(scores: list[list[float]]) -> Array:
    return np.asarray(np.minimum.accumulate(scores, axis=1).mean(axis=0))


def _show(label: str, errors: Array, note: str = "") -> None:
    print(
        f"{label:16}", *(f"{errors[at - 1]:7.3f}" if at <= len(errors) else " " * 7 for at in SHOWN), note, flush=True
    )


def _trials_to_reach(errors: Array, target: float) -> int | None:
    return next((at + 1 for at, error in enumerate(errors) if error <= target), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--destinations", type=int, default=12)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        flights = Flights(Path(folder), options.destinations)
        print(f"{'trials':16}", *(f"{at:7}" for at in SHOWN))
        means = {}
        for name in ("cold", "warm"):
            runs = [flights.ours(TRIALS, warm_start=name == "warm", seed=seed) for seed in range(options.seeds)]
            means[name] = np.mean([errors for errors, _ in runs], axis=0)
            _show(
                name, means[name], "by seed: " + ", ".join(f"{errors[-1]:.3f} in {took:.0f} s" for errors, took in runs)
            )
        print(f"Warm trials that match {TRIALS} cold ones: {_trials_to_reach(means['warm'], means['cold'][-1])}")

        stock, stock_seconds = flights.stock()
        _show("stock Tune, Ax", stock, f"{stock_seconds:.0f} s")
        # Shorter sweeps teach each other less, so the error is checked in a batch of that many trials.
        for trials in range(_trials_to_reach(means["warm"], stock[-1]) or TRIALS, TRIALS, 2):
            errors, seconds = flights.ours(trials)
            _show(f"warm, {trials} trials", errors, f"{errors[-1]:.3f} in {seconds:.0f} s")
            if errors[-1] <= stock[-1]:
                print(f"Stock Tune's error is reached in {seconds / stock_seconds:.2f} of its time")
                break
        else:
            print(f"Stock Tune's error was not reached in fewer than {TRIALS} trials")


if __name__ == "__main__":
    main()

"""Many small sweeps: sweepfleet against stock Tune, and against a plain loop. Start-up is included on all sides."""

import argparse
import statistics
import tempfile
from pathlib import Path

import sweepfleet as sf
from benchmarks.harness import Timed, run_batch, run_stock
from benchmarks.mlp import write_project

TRIALS = 8
PILOT_STEPS = 200


def trial_seconds(folder: Path) -> list[float]:
    seconds: list[float] = sf.results("mlp", store=folder / ".sweepfleet").trials()["seconds"].to_pylist()
    return seconds


def steps_lasting(seconds: float, subsets: int) -> int:
    """Size a trial by a pilot batch. With a fixed number of steps, a faster machine would flatter the ratio."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = write_project(Path(temporary), subsets=subsets, trials=TRIALS, steps=PILOT_STEPS)
        run_batch(folder, "fleet.py")
        return max(round(PILOT_STEPS * seconds / statistics.median(trial_seconds(folder))), 1)


def show(name: str, run: Timed, ratio: str) -> None:
    print(f"{name}  {run.seconds:6.1f} s, {sum(len(scores) for _, scores in run.json)} trials: {ratio}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subsets", type=int, default=48)
    parser.add_argument("--seconds", type=float, default=0.15, help="how long a trial should take")
    parser.add_argument("--steps", type=int, help="of the optimizer in a trial, in place of --seconds")
    parser.add_argument("--no-stock", action="store_true", help="leave out stock Tune, which takes five minutes")
    options = parser.parse_args()

    steps = options.steps or steps_lasting(options.seconds, options.subsets)
    with tempfile.TemporaryDirectory() as temporary:
        folder = write_project(Path(temporary), subsets=options.subsets, trials=TRIALS, steps=steps)
        ours = run_batch(folder, "fleet.py")
        seconds = trial_seconds(folder)
        print(
            f"sweepfleet  {ours.seconds:6.1f} s, {len(seconds)} trials of {statistics.median(seconds):.2f} s",
            flush=True,
        )
        floor = run_stock(folder, "fleet.py", "loop")
        show("plain loop", floor, f"sweepfleet takes {ours.seconds / floor.seconds:.2f} times as long")
        if not options.no_stock:
            stock = run_stock(folder, "fleet.py", "tune")
            show("stock Tune", stock, f"{stock.seconds / ours.seconds:.2f} times sweepfleet's time")


if __name__ == "__main__":
    main()

"""Time and memory for 100 and for 1,000 subsets, and a second batch in which nothing has changed."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.harness import Timed, run_batch, state_of
from benchmarks.mlp import write_project


def show(label: str, folder: Path, run: Timed) -> Timed:
    state = state_of(folder, run)
    pulls, memory = (
        sum(each.pulled for each in state.subsets),
        f"{run.peak_bytes / 1e9:.2f} GB" if run.peak_bytes else "",
    )
    print(
        f"{label:32}{run.seconds:7.1f} s {memory:>8}  {state.counts()}, {pulls} pulls, {len(state.lanes)} lanes",
        flush=True,
    )
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subsets", type=int, default=100, help="the smaller size; the larger is ten times as many")
    few = parser.parse_args().subsets

    with tempfile.TemporaryDirectory() as temporary:
        runs = []
        for count in (few, 10 * few):
            folder = write_project(Path(temporary, str(count)), subsets=count, trials=2, steps=20)
            runs.append(
                show(f"{count} subsets of 2 short trials", folder, run_batch(folder, "fleet.py", watch_memory=True))
            )
        small, large = runs
        print(f"Ratios: time {large.seconds / small.seconds:.2f}, memory {large.peak_bytes / small.peak_bytes:.2f}\n")

        folder = write_project(Path(temporary, "again"), subsets=few, trials=20, steps=140)
        first, second = (
            show(label, folder, run_batch(folder, "fleet.py")) for label in (f"{few} subsets of 20 trials", "again")
        )
        print(f"The second batch takes {second.seconds / first.seconds:.1%} of the first one's time")


if __name__ == "__main__":
    main()

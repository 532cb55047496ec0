"""Warm against cold sweeps on LCBench, in real batches.

    python -m benchmarks.lcbench lcbench22.csv.gz

The file holds LCBench's final validation accuracy for the same configurations on many data sets. Each is a subset, and
a trial is answered by the nearest row. Regret is 0 at a subset's best row and 1 at its median.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet

from benchmarks.curves import SHORT_TRIALS, TRIALS, best_so_far, header, row, trials_to_reach
from benchmarks.harness import HERE, run_batch
from sweepfleet.orchestrator.search.points import Array


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path, help="the LCBench extract, as gzipped CSV")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--trials", type=int, nargs="+", default=[TRIALS, SHORT_TRIALS], help="of every warm sweep")
    options = parser.parse_args()
    if not options.path.is_file():
        parser.error(f"{options.path} is not a file")

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "data").mkdir()
        pyarrow.parquet.write_table(pyarrow.csv.read_csv(options.path), folder / "data" / "lcbench.parquet")
        source = (HERE / "lcbench_fleet.py").read_text()

        def regrets(seed: int, trials: int, *, warm: bool) -> Array:
            fleet = source.replace("seed=0", f"seed={seed}, warm_start={warm}").replace("trials=20", f"trials={trials}")
            (folder / "fleet.py").write_text(fleet)
            run_batch(folder, "fleet.py")
            curve = best_so_far(folder, "lcbench", "task")
            shutil.rmtree(folder / ".sweepfleet")
            return curve

        def measure(trials: int, *, warm: bool) -> Array:
            curves = [regrets(seed, trials, warm=warm) for seed in range(options.seeds)]
            mean, ends = np.mean(curves, axis=0), ", ".join(f"{curve[-1]:.3f}" for curve in curves)
            row(f"{'warm' if warm else 'cold'}, {trials} trials", mean, f"by seed: {ends}")
            return np.asarray(mean)

        header()
        warm = {trials: measure(trials, warm=True) for trials in options.trials}
        cold = measure(TRIALS, warm=False)
        for trials, curve in warm.items():
            reached = trials_to_reach(curve, cold[-1]) or f"over {trials}"
            print(f"Warm trials that match {TRIALS} cold ones, when siblings had {trials}: {reached}")


if __name__ == "__main__":
    main()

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

from benchmarks.curves import TRIALS, best_so_far, header, row, trials_to_reach
from benchmarks.harness import HERE, run_batch
from sweepfleet.orchestrator.search.points import Array


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path, help="the LCBench extract, as gzipped CSV")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    if not options.path.is_file():
        parser.error(f"{options.path} is not a file")

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "data").mkdir()
        pyarrow.parquet.write_table(pyarrow.csv.read_csv(options.path), folder / "data" / "lcbench.parquet")
        source = (HERE / "lcbench_fleet.py").read_text()

        def regrets(seed: int, *, warm: bool) -> Array:
            (folder / "fleet.py").write_text(source.replace("seed=0", f"seed={seed}, warm_start={warm}"))
            run_batch(folder, "fleet.py")
            curve = best_so_far(folder, "lcbench", "task")
            shutil.rmtree(folder / ".sweepfleet")
            return curve

        header()
        means = {}
        for name in ("cold", "warm"):
            curves = [regrets(seed, warm=name == "warm") for seed in range(options.seeds)]
            means[name] = np.mean(curves, axis=0)
            row(name, means[name], "by seed: " + ", ".join(f"{curve[-1]:.3f}" for curve in curves))
        print(f"Warm trials that match {TRIALS} cold ones: {trials_to_reach(means['warm'], means['cold'][-1])}")


if __name__ == "__main__":
    main()

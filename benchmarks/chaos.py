"""The long chaos run: kills at random on three nodes, on a folder and on S3, then a full disk and damaged records.

Last come the kills of a predict batch, which `python -m benchmarks.chaos_forecasts` runs alone, and those of racing
batches of blocks, which `python -m benchmarks.chaos_blocks` does.
A broken promise is an error.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.chaos import survive
from tests.support.s3 import s3_server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="on each kind of store, and on a Snowflake target")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, s3_server() as s3:
        for offset, (kind, store) in enumerate((("folder", f"{folder}/store"), ("s3", s3.new_store_url()))):
            began = time.monotonic()
            kills, trials, starts = survive(Path(folder, kind), store, kills=options.kills, seed=options.seed + offset)
            print(
                f"{kind}: {sum(kills.values())} kills {kills} in {time.monotonic() - began:.0f} s. {trials} trials are "
                f"recorded, none lost or repeated; {starts - trials} unfinished ones began again.",
                flush=True,
            )
    damage = [sys.executable, "-m", "benchmarks.chaos_damage", "--seed", str(options.seed)]
    subprocess.run(["unshare", "--map-root-user", "--mount", *damage], check=True)
    forecasts = [sys.executable, "-m", "benchmarks.chaos_forecasts", "--kills", str(options.kills)]
    subprocess.run([*forecasts, "--seed", str(options.seed)], check=True)
    subprocess.run([sys.executable, "-m", "benchmarks.chaos_blocks", "--seed", str(options.seed)], check=True)


if __name__ == "__main__":
    main()

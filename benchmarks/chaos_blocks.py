"""Kills in blocks, commits, folds, `gc` and target writes, while two batches, `gc` and a rollback race.

tests/support/chaos_blocks.py says how. A broken promise is an error.
"""

import argparse
import subprocess
import sys
import tempfile

from tests.support.s3 import s3_server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=int, default=700, help="kills with the store and the target in folders")
    parser.add_argument("--s3", type=int, default=300, help="kills with both on moto's S3 server")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as root, s3_server() as s3:
        for kind, url in (("folder", root), ("s3", s3.new_store_url())):
            with tempfile.TemporaryDirectory() as project:
                given = [project, f"{url}/stores", f"{url}/targets/forecasts", getattr(options, kind), options.seed]
                command = [sys.executable, "-m", "tests.support.chaos_blocks", *map(str, given)]
                print(f"{kind}: {subprocess.check_output(command, text=True)}", end="", flush=True)


if __name__ == "__main__":
    main()

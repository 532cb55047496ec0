"""What the journal costs for a night of small refits, and how long `status` then takes, as a fleet grows.

    python -m benchmarks.journal [--subsets 1000 10000 100000] [--nights 3]

The store is a local folder, and the models are made up. Each night is a new process, which opens the journal, and for
each block of 100 subsets reads their outcomes and publishes their refits. That, and saving the batch's state once, is
the CPU that is counted, for the last night. `status` is the whole command, at its best of three.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from tests.support import block_nights

BLOCK = 100


def night(folder: str, count: int, number: int) -> tuple[float, int]:
    """Gives the seconds of CPU, and the peak of memory in bytes."""
    records, subsets, states = FleetRecords(Store(folder), "demand"), block_nights.stores(count), []
    records.store.initialise()
    batch, listed = block_nights.begun(records), sorted(each.id for each in subsets)
    began = time.process_time()
    records.update_summary(keep=2, retune_days=28, listed=listed)
    for some in (subsets[start : start + BLOCK] for start in range(0, count, BLOCK)):
        paused = time.process_time()
        models = block_nights.refits(records, some, number, batch.id)
        states += map(block_nights.shown, some, models)
        began += time.process_time() - paused
        block_nights.publish(records, some, models)
    records.save_batch(block_nights.ended(batch, states))
    return time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def seconds_of(*arguments: str) -> float:
    """In CPU, which other work on the machine does not change."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-m", "sweepfleet", *arguments], check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--subsets", type=int, nargs="+", default=[1000, 10_000, 100_000])
    parser.add_argument("--nights", type=int, default=3)
    options, first = parser.parse_args(), None
    print(f"{'subsets':>8}{'ms a subset':>13}{'peak MB':>9}{'B a night':>11}{'gc s':>7}{'status s':>10}{'ratio':>7}")
    for count in options.subsets:
        with tempfile.TemporaryDirectory() as folder:
            for number in range(options.nights):
                with ProcessPoolExecutor(1) as process:
                    cpu, peak = process.submit(night, folder, count, number).result()
            gc = seconds_of("gc", "--store", folder)
            status = min(seconds_of("status", "demand", "--store", folder) for _ in range(3))
            files = (file for file in Path(folder).rglob("*") if file.is_file() and file.suffix != ".pack")
            stored, first = sum(file.stat().st_size for file in files) / count / options.nights, first or status
            costs = f"{1000 * cpu / count:13.2f}{peak / 1e6:9,.0f}{stored:11,.0f}{gc:7.1f}"
            print(f"{count:8,}{costs}{status:10.2f}{status / first:7.2f}", flush=True)


if __name__ == "__main__":
    main()

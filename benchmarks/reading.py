"""Times the reading of a large fleet: its winners, its status and its report.

    python -m benchmarks.reading [--subsets 1000] [--trials 20]

The store is a local folder with two batches of made-up records. Each figure is the best of five.
"""

import argparse
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import sweepfleet as sf
from sweepfleet.base.overrides import attributes_set
from sweepfleet.cache.store.backends import Folder
from sweepfleet.display.status import status_document
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.results.report import write_report
from sweepfleet.orchestrator.results.status import StatusReader
from tests.support.history import large_fleet


def best_time(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, setup="gc.enable()", number=1, repeat=5))


def measure(name: str, work: Callable[[], object], store: Path, command: list[str]) -> None:
    files, read = [], Folder.read
    with attributes_set(Folder, read=lambda folder, path: files.append(store / path) or read(folder, path)):
        work()
    ours = best_time(work)
    line = [sys.executable, "-m", "sweepfleet", *command, "--store", str(store)]
    whole = best_time(lambda: subprocess.run(line, check=True, stdout=subprocess.DEVNULL))
    print(f"{name:<16}{len(files):7,}{ours:10.3f} s{whole:14.2f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--subsets", type=int, default=1000)
    parser.add_argument("--trials", type=int, default=20)
    sizes = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        store, report = Path(folder, "store"), Path(folder, "report.html")
        records = large_fleet(store, sizes.subsets, sizes.trials).records
        print(f"{'':<16}{'files':>7}{'in Python':>12}{'whole command':>16}")
        measure("winners", lambda: sf.results("demand", store=store).table(), store, ["best", "demand"])
        reopened = partial(FleetRecords, records.store, records.fleet)

        def status() -> object:
            return status_document(StatusReader(reopened()).read(), records.store)

        measure("status --json", status, store, ["status", "demand", "--json"])
        measure("report", lambda: write_report(reopened(), report), store, ["report", "demand", "--out", str(report)])
        print(f"\nThe report is {report.stat().st_size / 1e6:.1f} MB.")


if __name__ == "__main__":
    main()

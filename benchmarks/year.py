"""Times the commands that look at a fleet, after 36 nights and after 365.

    python -m benchmarks.year [--subsets 20] [--small 1000]

The fleet binds run_date, sweeps 10 trials every 28 days, refits between, and keeps 5 models. Its nights are played
with the product's own decisions and made-up trials, into a local folder. gc runs before the last five nights and after
each of them. The commands are timed in this process, since starting Python would hide a difference. The two stores take
turns, and each figure is the best of five.

Then a fleet of small subsets has a year of made-up refits in blocks of 100, with a gc each week, and its files and
bytes are counted. That leaves out its sweeps, logs and snapshots.
"""

import argparse
import contextlib
import io
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from sweepfleet import cli
from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.batch.spec import Request
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.launch import launched
from tests.support import block_nights
from tests.support.played_nights import PlayedNights

NIGHTS = (36, 365)
REPEATS = 5


def command(*arguments: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        if status := cli.main([str(each) for each in arguments]):
            raise RuntimeError(f"{arguments} ended with status {status}.")


def gc(fleet: PlayedNights, *flags: str) -> None:
    """Expire what a gc on the fleet's last night would have."""
    week = round(time.time() - fleet.time + 6.5 * 86400)
    command("gc", "--store", fleet.store.url, "--older-than", f"{week}s", *flags)


def unchanged_run(fleet: PlayedNights) -> None:
    with launched(fleet.project, Request(scheduled_for=str(fleet.run_date))) as batch:
        batch.wait(600)
        batch.raise_if_broken()
        if set(counts := batch.state().counts()) != {"unchanged"}:
            raise RuntimeError(f"The batch was to find nothing to do, and ended with {counts}.")


def count_a_year(folder: Path, count: int) -> None:
    records, subsets = FleetRecords(Store(str(folder)), "demand"), block_nights.stores(count)
    records.store.initialise()
    records.update_summary(keep=5)
    for night in range(1, NIGHTS[-1] + 1):
        block_nights.play_night(records, subsets, night)
        if night % 7 == 0 or night in NIGHTS:
            command("gc", "--store", folder)
        if night in NIGHTS:
            sizes = [file.size for file in records.store.walk("")]
            print(f"{count:,} small subsets, {night} nights: {len(sizes):,} files, {sum(sizes) / 1e6:,.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--subsets", type=int, default=20)
    parser.add_argument("--small", type=int, default=1000)
    given = parser.parse_args()
    options = {"subsets": given.subsets, "dated": True, "trials": 10, "retune": "28d", "keep": 5}
    # The source would not confirm the made-up rows.
    options["max_age"] = "7d"
    seconds: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))

    def measure(name: str, nights: int, work: Callable[[], None]) -> None:
        began = time.perf_counter()
        work()
        seconds[name][nights].append(time.perf_counter() - began)

    with tempfile.TemporaryDirectory() as folder:
        fleets = {nights: PlayedNights(Path(folder, str(nights)), nights, **options) for nights in NIGHTS}
        for nights, fleet in fleets.items():
            for _ in range(nights - REPEATS):
                fleet.play()
            gc(fleet)
        for nights, fleet in [*fleets.items()] * REPEATS:
            fleet.play()
            measure("gc --dry-run", nights, partial(gc, fleet, "--dry-run"))
            measure("gc", nights, partial(gc, fleet))
        for nights, fleet in [*fleets.items()] * REPEATS:
            measure("plan", nights, partial(command, "plan", fleet.file, "--param", f"run_date={fleet.run_date}"))
            for reader in ("status", "best"):
                measure(reader, nights, partial(command, reader, "demand", "--store", fleet.store.url))
            measure("unchanged run", nights, partial(unchanged_run, fleet))

        print(f"{'':<16}{NIGHTS[0]:>5} nights{NIGHTS[1]:>5} nights{'ratio':>8}")
        for name, times in seconds.items():
            few, many = (min(times[nights]) for nights in NIGHTS)
            print(f"{name:<16}{few:10.3f} s{many:10.3f} s{many / few:8.2f}")
        few, many = (
            sum("/checkpoints/" in file.path for file in each.store.walk("fleets")) for each in fleets.values()
        )
        print(f"{'checkpoints':<16}{few:12,}{many:12,}{many / few:8.2f}")
        count_a_year(Path(folder, "small"), given.small)


if __name__ == "__main__":
    main()

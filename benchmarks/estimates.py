"""Compares what `plan` expects of a night with what it then takes, on the fleets of `night`, `speed` and the demo.

    python -m benchmarks.estimates [night] [first-night] [speed] [demo]

Time is that of the whole command `sweepfleet run`. Lane time is the time for which it held lanes. Each fleet first has
one night of history, which for `first-night` and `demo` is of another kind than the next.
"""

import argparse
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks import mlp, night, speed
from benchmarks.harness import Timed, state_of, timed
from sweepfleet import demo
from sweepfleet.base.units import counted

TOLERANCE = 1 / 3


class Nights:
    """Runs one project night after night."""

    def __init__(self, name: str, folder: Path, fleet: str, *, predicts: bool) -> None:
        self._name, self._folder, self._fleet, self._day = name, folder, fleet, night.RUN_DATE
        self._target = ["--predict-to", "forecasts"] if predicts else []
        self._last = _work(self._command("run", *self._target))

    def next(self, *flags: str) -> list[float]:
        """Plan and run the next night, and give the expected time and lane time as shares of the real ones."""
        self._day += timedelta(1)
        plan, run = self._command("plan", *flags).json, self._command("run", *self._target, *flags)
        lanes = state_of(self._folder, run).lanes
        held = sum(lane.closed - lane.placed for lane in lanes if lane.placed and lane.closed)
        pairs = [(plan["expected_seconds"], run.seconds), (plan["lane_hours"]["tonight"] * 3600, held)]
        figures = "".join(f"{expected:9.1f}{real:7.1f}{expected / real:6.2f}" for expected, real in pairs)
        print(f"{self._name:<12}{figures}   {_work(run)} after {self._last}", flush=True)
        self._last = _work(run)
        return [expected / real for expected, real in pairs]

    def _command(self, name: str, *flags: str) -> Timed:
        command = [Path(sys.executable).with_name("sweepfleet"), name, self._fleet, "--json", *flags]
        return timed([*command, "--param", f"run_date={self._day}"], self._folder)


def _work(run: Timed) -> str:
    counts = Counter(each["work"] for each in run.json["subsets"] if each["work"])
    return " and ".join(counted(count, work) for work, count in counts.most_common())


def on_night(subsets: int, *, from_nothing: bool) -> list[float]:
    with night.night_of(subsets) as (folder, server):
        if from_nothing:
            shutil.rmtree(folder / ".sweepfleet")
            source = (folder / "fleet.py").read_text()
            (folder / "fleet.py").write_text(source.replace("    metric=", "    trials=3,\n    metric="))
        nights = Nights("first-night" if from_nothing else "night", folder, "fleet.py", predicts=True)
        for table in ("sales", "upcoming"):
            server.execute(f"update {table} set x0 = x0 + 0.001")
        return nights.next()


def on_speed(subsets: int) -> list[float]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = mlp.write_project(Path(temporary), subsets=subsets, trials=speed.TRIALS, steps=speed.PILOT_STEPS)
        nights = Nights("speed", folder, "fleet.py", predicts=False)
        points = pq.read_table(file := folder / "data" / "points.parquet")
        pq.write_table(points.filter(pc.field("a") < 2), file, row_group_size=10 * mlp.ROWS)
        return nights.next()


def on_demo() -> list[float]:
    with tempfile.TemporaryDirectory() as temporary:
        demo.write_project(folder := Path(temporary))
        flights = pq.read_table(file := folder / "data" / "flights.parquet")
        pq.write_table(flights.filter((pc.field("month") < 12) | (pc.field("day") != 30)), file)
        nights = Nights("demo", folder, "flights.py", predicts=True)
        pq.write_table(flights, file)
        return nights.next() + nights.next("--force")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="by default all")
    parser.add_argument("--night-subsets", type=int, default=500, help="`first-night` has a third as many")
    parser.add_argument("--speed-subsets", type=int, default=48)
    options = parser.parse_args()
    cases: dict[str, Callable[[], list[float]]] = {
        "night": lambda: on_night(options.night_subsets, from_nothing=False),
        "first-night": lambda: on_night(max(1, options.night_subsets // 3), from_nothing=True),
        "speed": lambda: on_speed(options.speed_subsets),
        "demo": on_demo,
    }
    if unknown := set(options.names) - cases.keys():
        parser.error(f"{', '.join(unknown)} is none of {', '.join(cases)}")

    print(f"{'':12}{'time, in seconds':>22}{'lane time':>22}\n{'':12}{'     plan   real ratio' * 2}")
    worst = max(abs(ratio - 1) for name in options.names or cases for ratio in cases[name]())
    print(f"`plan` is off by {worst:.0%} at most. Goal: {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()

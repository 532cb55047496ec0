"""Runs the benchmarks one after another: `make bench`, or `make bench ARGS="speed scale"`."""

import argparse
import subprocess
import sys

NAMES = (
    "speed",
    "lane_use",
    "scale",
    "flights",
    "shared_memory",
    "pull",
    "reading",
    "report",
    "admission",
    "chaos",
    "predict",
    "target",
    "scan",
    "night",
    "estimates",
    "many",
    "nights",
    "year",
    "bad_loads",
    "journal",
    "accuracy",
    "deadline",
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}; by default all")
parser.add_argument("--lcbench", metavar="FILE", help="also measure warm starts on this LCBench extract")
options = parser.parse_args()

commands = [[name] for name in options.names or NAMES]
if options.lcbench:
    commands += [["lcbench", options.lcbench], ["warm_start", options.lcbench]]
for name, *arguments in commands:
    print(f"\n== {name}", flush=True)
    if status := subprocess.call([sys.executable, "-m", f"benchmarks.{name}", *arguments]):
        sys.exit(status)

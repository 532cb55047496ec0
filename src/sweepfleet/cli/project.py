"""`sweepfleet demo` and `sweepfleet init`."""

import runpy
import shlex
from contextlib import chdir
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from sweepfleet.cli.accuracy import accuracy
from sweepfleet.cli.common import BatchFlags
from sweepfleet.cli.report import report
from sweepfleet.cli.run import run
from sweepfleet.cluster_configs import CHOICES


def demo(
    folder: Annotated[Path, Parameter(help="Where the project is written.")] = Path("sweepfleet-demo"),
    /,
    *,
    all_: Annotated[bool, Parameter(name="--all", help="All 105 destinations, not only the eight busiest.")] = False,
) -> int:
    """Write a project that predicts flight delays, one model per destination. Train it, predict, and score it."""
    from sweepfleet.demo import ALL_DESTINATIONS, FORECASTS, next_steps, write_project

    write_project(folder)
    print(f"The project is in {folder}; its fleet is in flights.py.", flush=True)
    with chdir(folder):
        flags = BatchFlags(param=[f"destinations={ALL_DESTINATIONS}"] if all_ else None)
        status = run("flights.py", flags=flags, predict_to=FORECASTS)
        print()
        report("flights")
        if status == 0:
            for script in ("show_forecasts.py", "compare.py"):
                print()
                runpy.run_path(script)
            print("\nThe real errors in minutes, against the baseline of the same flight's delay a week earlier:")
            accuracy("flights")
    print(f"\n{next_steps(folder)}")
    return status


def init(
    folder: Annotated[Path, Parameter(help="Where the project is written.")] = Path(),
    /,
    *,
    cluster: Annotated[str | None, Parameter(help=f"Add a cluster's config: {', '.join(CHOICES)}.")] = None,
) -> None:
    """Start a project. Files that are there already are left as they are."""
    from sweepfleet.starter import starter_files, write_new

    contents = starter_files(folder.resolve().name, cluster)
    kept = write_new(folder, contents)
    for name in contents:
        print(f"{'Kept your' if name in kept else 'Wrote'} {folder / name}")
    print(f"\nNext: sweepfleet try {shlex.quote(str(folder / 'fleet.py'))}")

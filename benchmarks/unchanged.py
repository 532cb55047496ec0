"""A batch in which nothing has changed: this checkout against an earlier commit, by turns, each on its own store."""

import argparse
import compileall
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import HERE, Timed, timed
from benchmarks.mlp import write_project


def export(commit: str, folder: Path) -> Path:
    folder.mkdir()
    archive = subprocess.run(["git", "archive", commit], cwd=HERE.parent, stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return folder


def run_from(checkout: Path, project: Path) -> Timed:
    # The earlier commit keeps a Prefect database, which must not be the user's.
    variables = [f"PYTHONPATH={checkout / 'src'}", f"PREFECT_HOME={project.with_suffix('.prefect')}"]
    command = [sys.executable, "-P", "-m", "sweepfleet", "run", "fleet.py", "--json"]
    return timed(["env", "-u", "PREFECT_API_URL", *variables, *command], project)


def unchanged_seconds(checkout: Path, project: Path) -> float:
    run = run_from(checkout, project)
    if (statuses := {subset["status"] for subset in run.json["subsets"]}) != {"unchanged"}:
        raise SystemExit(f"The batch of {checkout} should have had nothing to do, but its subsets are {statuses}.")
    return run.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default="8823932", metavar="COMMIT")
    parser.add_argument("--subsets", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary:
        sides = []
        for name, checkout in (("earlier", export(options.against, Path(temporary, "code"))), ("now", HERE.parent)):
            # An installed package has its bytecode, and an export has none.
            for folder in ("src", "cache", "flows", "orchestrator"):
                compileall.compile_dir(checkout / folder, quiet=1)
            project = write_project(Path(temporary, name), subsets=options.subsets, trials=1, steps=1)
            run_from(checkout, project)
            sides.append((checkout, project))
        turns = [[unchanged_seconds(*side) for side in sides] for _ in range(options.repeats)]
    earlier, now = map(statistics.median, zip(*turns, strict=True))
    print(f"{options.subsets} unchanged subsets, the median of {options.repeats} batches")
    print(f"{options.against:14}{earlier:5.1f} s\n{'this checkout':14}{now:5.1f} s: {now / earlier:.2f} of that")


if __name__ == "__main__":
    main()

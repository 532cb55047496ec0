"""The share of held lane time that goes to trials, when a pull takes as long as its sweep.

Four logical GPUs run trials that sleep for a second. The rows come from the tests' warehouse, which delays each query.

    python -m benchmarks.lane_use --subsets 12    # a short run, in which warming up weighs more
"""

import argparse
import os
import tempfile
from pathlib import Path

from tests.support.cluster import ray_cluster
from tests.support.warehouse import warehouse
from tests.support.workspace import Workspace, finish

LANES = 4
CODE = """
def train(config, data):
    began = time.time()
    time.sleep(1)
    note(data, seconds=time.time() - began)
    report((config["x"] - 0.3) ** 2 + (config["y"] - 0.6) ** 2, saved=config)
"""


def share_in_trials(folder: Path, search: str, trials: int) -> str:
    workspace = Workspace(folder, source={"snowflake": "test"}, limits={"pulls": LANES})
    space = '{"x": tune.uniform(0, 1), "y": tune.uniform(0, 1)}'
    workspace.write_fleet(CODE, trials=trials, search=repr(search), space=space, resources="sf.Resources(gpu=1)")
    with workspace.running() as batch:
        batch.wait(3600)
        state = finish(batch)
    lanes = [lane for lane in state.lanes if lane.placed]
    held = sum(lane.closed - lane.placed for lane in lanes)
    warming = sum((lane.ready or lane.closed) - lane.placed for lane in lanes)
    in_sweeps = sum(span.ended - span.started for lane in lanes for span in lane.spans)
    # The trials time themselves, so that all that the product adds counts against it.
    in_trials = sum(entry["seconds"] for entry in workspace.journal.read())
    parts = {"trials": in_trials, "warming up": warming, "between trials": in_sweeps - in_trials}
    parts["between sweeps"] = held - sum(parts.values())
    shares = ", ".join(f"{use} {spent / held:.1%}" for use, spent in parts.items())
    return f"{len(lanes)} lanes held {held:.0f} s: {shares}; {warming / len(lanes):.1f} s to warm a lane up"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--subsets", type=int, default=100)
    parser.add_argument("--trials", type=int, default=20, help="for each subset, and the seconds that a pull takes")
    parser.add_argument("--search", nargs="+", default=["ax"])
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, warehouse(Path(folder, "warehouse")) as server:
        os.environ.update(server.env)
        server.execute("create table sales (region varchar, units integer)")
        server.execute("insert into sales values " + ", ".join(f"('r{n}', {n})" for n in range(options.subsets)))
        server.slow(options.trials, matching="units")
        with ray_cluster({"cpu": LANES, "gpu": LANES}):
            for search in options.search:
                print(f"{search:8}{share_in_trials(Path(folder, search), search, options.trials)}", flush=True)


if __name__ == "__main__":
    main()

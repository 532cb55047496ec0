"""What four parallel trials add to a node's memory when each reads all of a 1 GB prepared value."""

import tempfile
from pathlib import Path

from tests.support.cluster import ray_cluster
from tests.support.workspace import Workspace

TRIALS = 4
CODE = """
import numpy, psutil, pyarrow, torch

def prepare(data):
    numbers = numpy.ones(125_000_000)
    return {"numpy": numpy.asarray, "torch": torch.from_numpy, "arrow": pyarrow.array}[data.subset["region"]](numbers)

def meet(data, event):
    note(data, event)
    while len(notes(data, event)) < 4:
        time.sleep(0.05)
    note(data, f"memory {event}", pss=psutil.Process().memory_full_info().pss)
    while len(notes(data, f"memory {event}")) < 4:
        time.sleep(0.05)

def train(config, data):
    meet(data, "before")
    total = float(numpy.asarray(data.prepared).sum())
    meet(data, "after")
    return {"loss": total}
"""


def main() -> None:
    kinds = ("numpy", "torch", "arrow")
    with tempfile.TemporaryDirectory() as folder, ray_cluster({"cpu": TRIALS}):
        workspace = Workspace(Path(folder), kinds)
        resources = f"sf.Resources(parallel_trials={TRIALS})"
        workspace.write_fleet(CODE, prepare="prepare", trials=TRIALS, resources=resources)
        for subset in workspace.run().subsets:
            kind = subset.subset["region"]
            before, after = (
                sum(entry["pss"] for entry in workspace.journal.read(region=kind, event=f"memory {when}"))
                for when in ("before", "after")
            )
            print(f"{kind:6} {TRIALS} trials on {subset.score * 8e-9:.2f} GB add {(after - before) / 1e9:.2f} GB")


if __name__ == "__main__":
    main()

"""Loads each destination's winning model, and sets its error beside the naive baseline's."""

import tempfile
from pathlib import Path

import torch

import sweepfleet as sf

results = sf.results("flights")

print("Mean error in minutes, on each destination's last fifth of flights:")
print(f"{'dest':6}{'model':>8}{'naive':>8}{'gain':>7}")
for row in results.table().to_pylist():
    if row["score"] is not None:
        winner = results.best({"dest": row["dest"]})
        with tempfile.TemporaryDirectory() as folder:
            naive = torch.load(Path(winner.download(folder), "model.pt"))["baseline"]
        print(f"{row['dest']:6}{winner.score:8.2f}{naive:8.2f}{1 - winner.score / naive:7.0%}")

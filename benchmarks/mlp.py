"""Writes a project of made-up subsets, whose trials fit a small torch MLP."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

ROWS = 1_000
FLEET = """
import tempfile
from pathlib import Path

import torch
from ray import tune

import sweepfleet as sf

def prepare(data):
    table = data.table()
    columns = [torch.tensor(table[name].to_pylist(), dtype=torch.float32) for name in ("a", "b", "y")]
    return torch.stack(columns[:2], dim=1), columns[2].unsqueeze(1)

def train(config, data):
    x, y = data.prepared
    model = torch.nn.Sequential(torch.nn.Linear(2, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=config["lr"])
    for _ in range({steps}):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
    with tempfile.TemporaryDirectory() as folder:
        torch.save(model.state_dict(), Path(folder, "model.pt"))
        tune.report(dict(loss=loss.item()), checkpoint=tune.Checkpoint.from_directory(folder))

fleet = sf.Fleet(
    "mlp",
    query="select a, b, y from points where store = :store",
    subsets="select distinct store from points",
    prepare=prepare,
    train=train,
    space=dict(lr=tune.loguniform(1e-4, 1e-1)),
    metric="loss",
    trials={trials},
    search="random",
)
"""


def write_project(folder: Path, *, subsets: int, trials: int, steps: int) -> Path:
    a, b = np.random.default_rng(0).normal(size=(2, subsets * ROWS))
    store = np.repeat(np.arange(subsets), ROWS)
    (folder / "data").mkdir(parents=True)
    table = pa.table({"store": store, "a": a, "b": b, "y": np.sin(a + store) * b})
    pq.write_table(table, folder / "data" / "points.parquet", row_group_size=10 * ROWS)
    (folder / "fleet.py").write_text(FLEET.format(steps=steps, trials=trials))
    (folder / "sweepfleet.toml").write_text('[cluster]\nnode_dir = ".node"\n')
    return folder

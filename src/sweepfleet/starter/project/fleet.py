"""One model per region. Replace the query, `prepare` and `train` with your own."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from ray import tune

import sweepfleet as sf


def prepare(data: sf.Data) -> Any:
    """Turn one subset's rows into tensors. This runs once per snapshot, and all trials share its value."""
    table = data.table().sort_by("day")  # rows come in any order
    price, units = (torch.tensor(table[name].to_pylist(), dtype=torch.float32) for name in ("price", "units"))
    split = len(table) * 4 // 5
    x = ((price - price[:split].mean()) / price[:split].std()).unsqueeze(1)
    return (x[:split], units[:split]), (x[split:], units[split:])


def train(config: dict[str, Any], data: sf.Data) -> None:
    (x, y), (x_valid, y_valid) = data.prepared
    model = torch.nn.Sequential(
        torch.nn.Linear(1, config["width"]), torch.nn.ReLU(), torch.nn.Linear(config["width"], 1), torch.nn.Flatten(0)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=config["lr"])
    for _ in range(5):
        for _ in range(20):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
        loss = torch.nn.functional.mse_loss(model(x_valid), y_valid).item()
        with tempfile.TemporaryDirectory() as folder:
            torch.save(model.state_dict(), Path(folder, "model.pt"))
            tune.report({"loss": loss}, checkpoint=tune.Checkpoint.from_directory(folder))


fleet = sf.Fleet(
    "demand",
    query="select day, price, units from sales where region = :region",
    subsets="select distinct region from sales",
    prepare=prepare,
    train=train,
    space={"lr": tune.loguniform(1e-3, 1.0), "width": tune.choice([8, 32, 128])},
    metric="loss",
    mode="min",
    trials=10,
    resources=sf.Resources(cpu=1),
)

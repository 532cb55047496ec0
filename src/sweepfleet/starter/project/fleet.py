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
    if len(table) < 10:
        raise sf.Skip("too few rows")
    price, units = (torch.tensor(table[name].to_pylist(), dtype=torch.float32) for name in ("price", "units"))
    split = len(table) * 4 // 5
    x = ((price - price[:split].mean()) / price[:split].std()).unsqueeze(1)
    return (x[:split], units[:split]), (x[split:], units[split:])


def train(config: dict[str, Any], data: sf.Data) -> None:
    (x, y), (x_valid, y_valid) = data.prepared
    if data.final:  # the config is chosen, so the held-out days can be learnt from too
        x, y = torch.cat([x, x_valid]), torch.cat([y, y_valid])
    model = torch.nn.Sequential(
        torch.nn.Linear(1, config["width"]), torch.nn.ReLU(), torch.nn.Linear(config["width"], 1), torch.nn.Flatten(0)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=config["lr"])
    for epoch in range(int(data.final.metrics["epochs"]) if data.final else 5):
        for _ in range(20):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
        loss = torch.nn.functional.mse_loss(model(x_valid), y_valid).item()
        with tempfile.TemporaryDirectory() as folder:
            torch.save(model.state_dict(), Path(folder, "model.pt"))
            tune.report({"loss": loss, "epochs": epoch + 1}, checkpoint=tune.Checkpoint.from_directory(folder))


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
    retune="28d",  # new rows get a refit with the best config, and a sweep only this often
    retune_if_worse=0.25,  # or sooner, when a refit is this much worse than usual
    final_fit=True,  # then train the winner once more, with data.final set
    keep=5,  # the models per region that `sweepfleet gc` keeps
    resources=sf.Resources(cpu=1),
)

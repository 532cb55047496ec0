"""One model per region. Replace the queries, `prepare`, `train` and `predict` with your own."""

import tempfile
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from ray import tune

import sweepfleet as sf

# Training. If you edit `prepare`, `train` or anything that they use, every region trains again.


def features(rows: pa.Table, mean: float, spread: float) -> torch.Tensor:
    return ((torch.tensor(rows["price"].to_pylist(), dtype=torch.float32) - mean) / spread).unsqueeze(1)


def network(width: int) -> torch.nn.Module:
    return torch.nn.Sequential(
        torch.nn.Linear(1, width), torch.nn.ReLU(), torch.nn.Linear(width, 1), torch.nn.Flatten(0)
    )


def prepare(data: sf.Data) -> Any:
    """Turn one subset's rows into tensors. This runs once per snapshot, and all trials share its value."""
    rows = data.table().sort_by("day")  # rows come in any order
    if len(rows) < 10:
        raise sf.Skip("too few rows")
    split = len(rows) * 4 // 5
    prices = rows["price"].to_numpy()[:split]
    mean, spread = float(prices.mean()), float(prices.std()) or 1.0
    data.save(mean=mean, spread=spread)  # each model keeps these, since `prepare` does not run for a forecast
    x, y = features(rows, mean, spread), torch.tensor(rows["units"].to_pylist(), dtype=torch.float32)
    return (x[:split], y[:split]), (x[split:], y[split:])


def train(config: dict[str, Any], data: sf.Data) -> None:
    (x, y), (x_valid, y_valid) = data.prepared
    if data.final:  # the config is chosen, so the held-out days can be learnt from too
        x, y = torch.cat([x, x_valid]), torch.cat([y, y_valid])
    torch.manual_seed(0)
    net = network(config["width"])
    optimizer = torch.optim.Adam(net.parameters(), lr=config["lr"])
    for epoch in range(int(data.final.metrics["epochs"]) if data.final else 5):
        for _ in range(20):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(net(x), y).backward()
            optimizer.step()
        loss = torch.nn.functional.mse_loss(net(x_valid), y_valid).item()
        with tempfile.TemporaryDirectory() as folder:
            torch.save(net.state_dict(), Path(folder, "model.pt"))
            tune.report({"loss": loss, "epochs": epoch + 1}, checkpoint=tune.Checkpoint.from_directory(folder))


# Forecasts. You can edit these, or add to them, and nothing trains again.
# If you split this file, give them a module that training does not import: an imported module counts as a whole.


def load(model: Any) -> torch.nn.Module:
    net = network(model.config["width"])
    net.load_state_dict(torch.load(model.path / "model.pt"))
    return net.requires_grad_(False)


def predict(model: Any, data: sf.Data) -> pa.Table:
    """Forecast the rows of `predict_query` with the model that serves this region."""
    rows = data.table()
    units = load(model)(features(rows, model.saved["mean"], model.saved["spread"]))
    return pa.table({"day": rows["day"], "units": units.numpy()})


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
    predict=predict,
    predict_query="select day, price from upcoming where region = :region order by day",
    # What really happened. `sweepfleet accuracy` scores the forecasts against it.
    actuals=sf.Actuals("select region, day, units from sales", on="day", value="units"),
    resources=sf.Resources(cpu=1),
)

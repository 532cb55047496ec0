"""One model per destination, which predicts a flight's arrival delay at the moment that it leaves the gate."""

import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ray import tune

import sweepfleet as sf

EPOCHS = 6
BATCH = 512
CARRIERS = ["9E", "AA", "AS", "B6", "DL", "EV", "F9", "FL", "HA", "MQ", "OO", "UA", "US", "VX", "WN", "YV"]
ORIGINS = ["EWR", "JFK", "LGA"]

# arr_time and air_time are known only after landing and would give the answer away, so they are not selected.
QUERY = """
select month, day, sched_dep_time, sched_arr_time, dep_delay, carrier, origin, arr_delay
from flights
where dest = :dest and arr_delay is not null
"""

DESTINATIONS = "select dest from flights group by dest order by count(*) desc, dest limit :destinations"


def features(flights: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    leaves, lands = (flights[name] // 100 * 60 + flights[name] % 100 for name in ("sched_dep_time", "sched_arr_time"))
    numbers = [
        np.clip(flights["dep_delay"], -20, 120),
        (lands - leaves) % 1440,  # a generous schedule lets a flight make up time
        np.sin(leaves * math.tau / 1440),
        np.cos(leaves * math.tau / 1440),
    ]
    flags = [flights["carrier"] == name for name in CARRIERS] + [flights["origin"] == name for name in ORIGINS]
    return np.stack(numbers, axis=1), np.stack(flags, axis=1)


def prepare(data: sf.Data) -> Any:
    """Train on a destination's earlier flights, and validate on its last fifth. This runs once per snapshot."""
    table = data.table()
    # Rows come in any order. Sorting by every column makes the split the same each time.
    table = table.sort_by([(name, "ascending") for name in table.column_names])
    flights = {name: table[name].to_numpy() for name in table.column_names}
    split = len(table) * 4 // 5
    if split == 0:
        raise sf.Skip("a single flight cannot be split into training and validation")

    numbers, flags = features(flights)
    mean, spread = numbers[:split].mean(axis=0), numbers[:split].std(axis=0) + 1e-6
    x = torch.tensor(np.hstack([np.clip((numbers - mean) / spread, -5, 5), flags]), dtype=torch.float32)
    # The model learns the minutes lost or made up after leaving the gate.
    y = torch.tensor(flights["arr_delay"] - flights["dep_delay"], dtype=torch.float32)
    scaling = {"mean": torch.tensor(mean), "spread": torch.tensor(spread)}
    return (x[:split], y[:split]), (x[split:], y[split:]), scaling


def network(inputs: int, config: dict[str, Any]) -> torch.nn.Module:
    return torch.nn.Sequential(
        torch.nn.Linear(inputs, config["width"]),
        torch.nn.ReLU(),
        torch.nn.Dropout(config["dropout"]),
        torch.nn.Linear(config["width"], 1),
        torch.nn.Flatten(0),
    )


def train(config: dict[str, Any], data: sf.Data) -> None:
    (x, y), (x_valid, y_valid), scaling = data.prepared
    torch.manual_seed(0)
    model = network(x.shape[1], config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=config["lr"], weight_decay=config["weight_decay"])
    # The naive baseline: a flight arrives as late as it left.
    baseline = y_valid.abs().mean().item()

    for _ in range(EPOCHS):
        model.train()
        for rows in torch.randperm(len(x)).split(BATCH):
            optimizer.zero_grad()
            torch.nn.functional.l1_loss(model(x[rows]), y[rows]).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            error = (model(x_valid) - y_valid).abs().mean().item()
        with tempfile.TemporaryDirectory() as folder:
            torch.save({"weights": model.state_dict(), "baseline": baseline, **scaling}, Path(folder, "model.pt"))
            tune.report({"mae": error}, checkpoint=tune.Checkpoint.from_directory(folder))


fleet = sf.Fleet(
    "flights",
    query=QUERY,
    subsets=DESTINATIONS,
    params={"destinations": 8},
    prepare=prepare,
    train=train,
    space={
        "lr": tune.loguniform(1e-4, 3e-1),
        "weight_decay": tune.loguniform(1e-5, 1.0),
        "width": tune.lograndint(8, 128),
        "dropout": tune.uniform(0.0, 0.5),
    },
    metric="mae",
    mode="min",
    trials=12,
    retune="28d",  # new rows get a refit with the best config, and a sweep only this often
    retune_if_worse=0.25,  # or sooner, when a refit is this much worse than usual
    keep=5,  # the models per destination that `sweepfleet gc` keeps
    resources=sf.Resources(cpu=1),
)

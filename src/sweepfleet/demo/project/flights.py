"""One model per destination, which predicts a flight's arrival delay at the moment that it leaves the gate."""

import math
import tempfile
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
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
where dest = :dest and make_date(year, month, day) < :run_date and arr_delay is not null
"""

# The week that begins on the run date, of which no model has seen a flight.
NEXT_WEEK = """
select make_date(year, month, day) as flown_on, carrier, flight, origin, sched_dep_time, sched_arr_time, dep_delay
from flights
where dest = :dest and make_date(year, month, day) - :run_date between 0 and 6 and dep_delay is not null
"""

# How late the flights really arrived. The baseline is the same flight's delay a week earlier.
ARRIVALS = """
select dest, make_date(year, month, day) as flown_on, carrier, flight, origin, arr_delay
from flights
where month >= 11 and arr_delay is not null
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


def scaled(numbers: np.ndarray, flags: np.ndarray, mean: np.ndarray, spread: np.ndarray) -> torch.Tensor:
    return torch.tensor(np.hstack([np.clip((numbers - mean) / spread, -5, 5), flags]), dtype=torch.float32)


def columns(table: pa.Table) -> dict[str, np.ndarray]:
    return {name: table[name].to_numpy() for name in table.column_names}


def in_order(data: sf.Data) -> tuple[pa.Table, int]:
    """Give a destination's flights by date, and the place at which their last fifth begins."""
    table = data.table()
    # Rows come in any order. Sorting by every column makes the split the same each time.
    return table.sort_by([(name, "ascending") for name in table.column_names]), len(table) * 4 // 5


def prepare(data: sf.Data) -> Any:
    """Train on a destination's earlier flights, and validate on its last fifth. This runs once per snapshot."""
    table, split = in_order(data)
    flights = columns(table)
    if split == 0:
        raise sf.Skip("a single flight cannot be split into training and validation")

    numbers, flags = features(flights)
    mean, spread = numbers[:split].mean(axis=0), numbers[:split].std(axis=0) + 1e-6
    x = scaled(numbers, flags, mean, spread)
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
            torch.save({"weights": model.state_dict(), **scaling}, Path(folder, "model.pt"))
            tune.report({"mae": error}, checkpoint=tune.Checkpoint.from_directory(folder))


def delays(model: Any, flights: pa.Table) -> np.ndarray:
    """Predict arrival delays with a stored model, which scales its inputs as it did in training."""
    stored = torch.load(f"{model.path}/model.pt")
    x = scaled(*features(columns(flights)), stored["mean"].numpy(), stored["spread"].numpy())
    trained = network(x.shape[1], model.config).eval()
    trained.load_state_dict(stored["weights"])
    with torch.no_grad():
        return np.asarray(flights["dep_delay"].to_numpy() + trained(x).numpy())


def evaluate(model: Any, data: sf.Data) -> float:
    """Score the new model and the serving one on the same flights: tonight's last fifth."""
    table, split = in_order(data)
    return float(np.abs(delays(model, table[split:]) - table[split:]["arr_delay"].to_numpy()).mean())


def predict(model: Any, data: sf.Data) -> pa.Table:
    flights = data.table()
    return flights.append_column("predicted_delay", pa.array(delays(model, flights).round(1)))


def as_late_as_it_left(data: sf.Data) -> pa.Table:
    flights = data.table()
    return flights.append_column("predicted_delay", flights["dep_delay"].cast(pa.float64()))


fleet = sf.Fleet(
    "flights",
    query=QUERY,
    subsets=DESTINATIONS,
    params={"destinations": 8, "run_date": date(2013, 12, 16)},  # the table ends with 2013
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
    promote="guarded",  # a new model serves unless `evaluate` finds it over 10% worse than the serving one
    evaluate=evaluate,
    predict=predict,
    predict_query=NEXT_WEEK,
    fallback=as_late_as_it_left,  # for a destination that has no model
    actuals=sf.Actuals(
        ARRIVALS, on=["flown_on", "carrier", "flight", "origin"], value="arr_delay", forecast="predicted_delay"
    ),
    resources=sf.Resources(cpu=1),
)

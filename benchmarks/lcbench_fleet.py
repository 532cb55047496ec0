"""LCBench as a fleet: each data set is a subset, and a trial is answered by the nearest row."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from ray import tune

import sweepfleet as sf

SPACE = {
    "batch_size": tune.lograndint(16, 513),
    "max_dropout": tune.uniform(0, 1),
    "max_units": tune.lograndint(64, 1025),
    "num_layers": tune.randint(1, 5),
    "learning_rate": tune.loguniform(1e-4, 1e-1),
    "momentum": tune.uniform(0.1, 0.99),
    "weight_decay": tune.uniform(1e-5, 0.1),
}
LOGARITHMIC = ("batch_size", "max_units", "learning_rate")


class Lookup:
    def __init__(self, rows: pa.Table) -> None:
        self._places = _place({name: rows[name].to_numpy() for name in SPACE})
        self._ranges = np.ptp(self._places, axis=0)
        accuracy = rows["val_accuracy"].to_numpy()
        self._regrets = (accuracy.max() - accuracy) / (accuracy.max() - np.median(accuracy))

    def regret(self, config: Mapping[str, Any]) -> float:
        distances = (((self._places - _place(config)) / self._ranges) ** 2).sum(axis=1)
        return float(self._regrets[distances.argmin()])


def _place(values: Mapping[str, Any]) -> np.ndarray:
    return np.column_stack([np.log(values[name]) if name in LOGARITHMIC else values[name] for name in SPACE])


def train(config: dict[str, Any], data: sf.Data) -> dict[str, float]:
    return {"regret": Lookup(data.table()).regret(config)}


fleet = sf.Fleet(
    "lcbench",
    query="select * from lcbench where task = :task",
    subsets="select distinct task from lcbench",
    train=train,
    space=SPACE,
    metric="regret",
    trials=20,
    seed=0,
)

"""The fleet of the `night` benchmark: a small LightGBM model for each store. Every side calls `fit` and `forecast`."""

import tempfile
import time
from pathlib import Path

import lightgbm as lgb
import numpy as np
import pyarrow as pa
from ray import tune

import sweepfleet as sf
from sweepfleet.cache.model import Model

FEATURES = [f"x{number}" for number in range(8)]
HELD_OUT = 56  # days
ROUNDS = 170
CONFIG = {"learning_rate": 0.03}


def features(rows: pa.Table) -> np.ndarray:
    return np.column_stack([rows[name].to_numpy() for name in FEATURES])


def fit(config: dict[str, float], rows: pa.Table, folder: Path) -> float:
    """Save a model in the folder, and give its error on the last days."""
    rows = rows.sort_by("day")
    x, y = features(rows), rows["units"].to_numpy()
    options = {**config, "num_threads": 1, "verbosity": -1}
    booster = lgb.train(options, lgb.Dataset(x[:-HELD_OUT], y[:-HELD_OUT]), ROUNDS)
    booster.save_model(folder / "model.txt")
    return float(np.abs(booster.predict(x[-HELD_OUT:], num_threads=1) - y[-HELD_OUT:]).mean())


def forecast(folder: Path, rows: pa.Table) -> pa.Table:
    booster = lgb.Booster(model_file=folder / "model.txt")
    return pa.table({"day": rows["day"], "units": booster.predict(features(rows), num_threads=1)})


def train(config: dict[str, float], data: sf.Data) -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows, began = data.table(), time.thread_time()
        metrics = {"mae": fit(config, rows, Path(folder)), "cpu": time.thread_time() - began}
        tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


def predict(model: Model, data: sf.Data) -> pa.Table:
    return forecast(model.path, data.table())


fleet = sf.Fleet(
    "demand",
    subsets="select distinct store from upcoming",
    query="select * from sales where store = :store",
    train=train,
    space={"learning_rate": tune.loguniform(0.01, 0.3)},
    metric="mae",
    retune="never",
    predict=predict,
    predict_query="select * from upcoming where store = :store",
)

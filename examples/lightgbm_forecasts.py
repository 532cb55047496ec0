"""LightGBM on pandas, with early stopping, a final fit and forecasts.

It reads the `sales` table that `sweepfleet init` writes:

    sweepfleet run lightgbm_forecasts.py --predict-to forecasts
"""

import tempfile
from pathlib import Path

import lightgbm as lgb
import pandas as pd
from ray import tune

import sweepfleet as sf

HELD_OUT_DAYS = 14
DAYS_AHEAD = 7


def features(rows):
    return pd.DataFrame({"price": rows["price"], "weekday": pd.to_datetime(rows["day"]).dt.weekday})


def load(model):
    return lgb.Booster(model_file=model.path / "model.txt")


def prepare(data):
    rows = data.table().to_pandas()
    if len(rows) < 3 * HELD_OUT_DAYS:
        raise sf.Skip("too few days")
    return features(rows), rows["units"]


def train(config, data):
    x, y = data.prepared
    params = {**config, "objective": "l2", "metric": "l1", "verbosity": -1}
    if data.final:
        # No day is held out now, so stop at the round where the winning trial did.
        booster = lgb.train(params, lgb.Dataset(x, y), int(data.final.metrics["rounds"]))
        metrics = {}
    else:
        past, recent = slice(None, -HELD_OUT_DAYS), slice(-HELD_OUT_DAYS, None)
        booster = lgb.train(
            params,
            lgb.Dataset(x[past], y[past]),
            num_boost_round=1000,
            valid_sets=[lgb.Dataset(x[recent], y[recent])],
            callbacks=[lgb.early_stopping(20, verbose=False)],
        )
        metrics = {"mae": booster.best_score["valid_0"]["l1"], "rounds": booster.best_iteration}
    # Tune's own LightGBM callback saves at the last round, which early stopping never reaches.
    with tempfile.TemporaryDirectory() as folder:
        booster.save_model(Path(folder, "model.txt"))
        tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


def evaluate(model, data):
    x, y = (part.tail(HELD_OUT_DAYS) for part in data.prepared)
    return (load(model).predict(x) - y).abs().mean()


def predict(model, data):
    """Forecast the coming days at the latest price."""
    [latest] = data.table().to_pylist()
    days = pd.date_range(latest["day"], periods=DAYS_AHEAD + 1, inclusive="right").date
    coming = pd.DataFrame({"day": days, "price": latest["price"]})
    return coming.assign(units=load(model).predict(features(coming)))


fleet = sf.Fleet(
    "demand-lightgbm",
    query="select day, price::double as price, units from sales where region = :region order by day",
    subsets="select distinct region from sales",
    prepare=prepare,
    train=train,
    space={
        "learning_rate": tune.loguniform(0.02, 0.3),
        "num_leaves": tune.lograndint(4, 64),
        "min_data_in_leaf": tune.randint(2, 20),
    },
    metric="mae",
    trials=12,
    retune="28d",
    final_fit=True,
    promote="guarded",
    evaluate=evaluate,
    predict=predict,
    predict_query="select day, price::double as price from sales where region = :region order by day desc limit 1",
)

r"""Two rival fleets that forecast a week of flights to each destination: a model for each, and one pooled model.

Both use LightGBM, and give a P10 and a P90. They read the `flights` table that `sweepfleet demo` writes:

    sweepfleet backtest flight_counts.py:each --against flight_counts.py:pooled \
        --from 2013-07-01 --to 2013-12-23 --every 7d
"""

import tempfile
from pathlib import Path

import lightgbm as lgb
import pandas as pd
from ray import tune

import sweepfleet as sf

DAYS_AHEAD = 7
HELD_OUT_DAYS = 28
# Each is at least DAYS_AHEAD, so it is known on the run date.
LAGS = (7, 14, 21, 28)
QUANTILES = {"p10": 0.1, "p90": 0.9}
OUTPUTS = {"flights": 0.5, **QUANTILES}

BUSIEST = "select dest from flights where month <= 6 group by dest order by count(*) desc, dest limit 20"
DAILY = f"""
    select dest, make_date(year, month, day) as date, count(*) as flights
    from flights where dest in ({BUSIEST}) group by all
"""


def with_features(data, days_ahead=0):
    """Give a row for each destination and day. Counts are divided by their usual level, so that they can be pooled."""
    rows = data.table().to_pandas(date_as_object=False)
    days = pd.date_range(rows["date"].min(), data.params["run_date"] + pd.Timedelta(days=days_ahead - 1), name="date")
    counts = rows.pivot(index="date", columns="dest", values="flights").reindex(days).fillna(0)
    lags = pd.DataFrame({f"lag{lag}": counts.shift(lag).stack() for lag in LAGS}).dropna()
    level = lags.mean(axis=1).clip(lower=1)
    features = lags.div(level, axis=0).assign(weekday=lags.index.get_level_values("date").weekday)
    return features, counts.stack()[features.index] / level, level


def prepare(data):
    return with_features(data)


def train(config, data):
    x, y, level = data.prepared
    dates = x.index.get_level_values("date")
    recent = dates > dates.max() - pd.Timedelta(days=HELD_OUT_DAYS)
    learnt = slice(None) if data.final else ~recent
    rows, boosters = lgb.Dataset(x[learnt], y[learnt]), {}
    # A trial is scored on the median alone, so only the final fit needs the other two.
    for name, quantile in OUTPUTS.items() if data.final else [("flights", 0.5)]:
        boosters[name] = lgb.train({**config, "objective": "quantile", "alpha": quantile, "verbosity": -1}, rows, 60)
    mae = ((boosters["flights"].predict(x[recent]) - y[recent]) * level[recent]).abs().mean()
    with tempfile.TemporaryDirectory() as folder:
        for name, booster in boosters.items():
            booster.save_model(Path(folder, name))
        tune.report({"mae": mae}, checkpoint=tune.Checkpoint.from_directory(folder))


def predict(model, data):
    x, _, level = with_features(data, DAYS_AHEAD)
    x = x[x.index.get_level_values("date").date >= data.params["run_date"]]
    shares = {name: lgb.Booster(model_file=model.path / name).predict(x) for name in OUTPUTS}
    return pd.DataFrame(shares, x.index).mul(level[x.index], axis=0)


shared = {
    "prepare": prepare,
    "train": train,
    "space": {
        "learning_rate": tune.loguniform(0.03, 0.3),
        "num_leaves": tune.lograndint(4, 32),
        "min_data_in_leaf": tune.randint(5, 30),
    },
    "metric": "mae",
    "trials": 6,
    "retune": "never",
    "final_fit": True,
    "predict": predict,
    "actuals": sf.Actuals(DAILY, on=["dest", "date"], value="flights", quantiles=QUANTILES),
}
each = sf.Fleet(
    "each", query=f"select * from ({DAILY}) where dest = :dest and date < :run_date", subsets=BUSIEST, **shared
)
pooled = sf.Fleet("pooled", query=f"select * from ({DAILY}) where date < :run_date", subsets=None, **shared)

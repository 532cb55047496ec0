"""A fleet in a package under src/, whose trials are logged to MLflow.

Copy the data/ folder that `sweepfleet init` writes to the project's folder, and run this there:

    export MLFLOW_TRACKING_URI=http://localhost:5000
    mlflow experiments create --experiment-name demand-curve
    sweepfleet run shop.fleet:fleet --predict-to forecasts

The experiment is made first, since lanes that start together would each try to make it. On a cluster, give the nodes
the address in sweepfleet.toml, under [cluster]: runtime_env = { env_vars = { MLFLOW_TRACKING_URI = "..." } }
"""

from ray import tune

import sweepfleet as sf
from shop.forecast import predict
from shop.model import train
from shop.tracking import log_to_mlflow

fleet = sf.Fleet(
    "demand-curve",
    query="select price::double as price, units from sales where region = :region order by day",
    subsets="select distinct region from sales",
    train=train,
    space={"degree": tune.randint(1, 5), "half_life": tune.loguniform(7, 365)},
    metric="mae",
    trials=8,
    callbacks=log_to_mlflow,
    predict=predict,
)

"""Logs each trial as an MLflow run. It is apart from model.py, so that editing it trains nothing."""

import os

from ray.air.integrations.mlflow import MLflowLoggerCallback


def log_to_mlflow(sweep):
    """Runs on the lane's node, once for each sweep or refit."""
    tags = {"batch": sweep.batch, **sweep.subset}
    return [MLflowLoggerCallback(os.environ["MLFLOW_TRACKING_URI"], experiment_name=sweep.fleet, tags=tags)]

"""A curve of demand against price, in which recent days count for more."""

import tempfile
from pathlib import Path

import numpy as np
from ray import tune

HELD_OUT_DAYS = 14


def train(config, data):
    table = data.table()
    price, units = (table[name].to_numpy() for name in ("price", "units"))
    past, recent = slice(None, -HELD_OUT_DAYS), slice(-HELD_OUT_DAYS, None)
    weights = 0.5 ** (np.arange(len(table))[::-1] / config["half_life"])
    curve = np.polyfit(price[past], units[past], config["degree"], w=weights[past])
    mae = np.abs(np.polyval(curve, price[recent]) - units[recent]).mean()
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "curve.npy"), curve)
        tune.report({"mae": mae}, checkpoint=tune.Checkpoint.from_directory(folder))

"""The demand over the range of past prices. It is apart from model.py, so that editing it trains nothing."""

import numpy as np
import pyarrow as pa


def predict(model, data):
    charged = data.table()["price"].to_numpy()
    prices = np.linspace(charged.min(), charged.max(), 11)
    return pa.table({"price": prices, "units": np.polyval(np.load(model.path / "curve.npy"), prices)})

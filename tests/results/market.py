"""Six real nights of a fleet with actuals, the last of which goes wrong in every way that a night can."""

import json
import os
import random
import tempfile
from datetime import date, timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from sweepfleet import cli
from tests.support.forecasts import read_forecasts

FLEET_FILE = """
import json, statistics, tempfile
from datetime import timedelta
from pathlib import Path

import pyarrow as pa
from ray import tune
import sweepfleet as sf

def trouble(data):
    return data.table()["trouble"][-1].as_py()

def custom(data):
    if trouble(data) == "bad rows":
        raise ValueError("the till sent Tuesday twice")

def train(config, data):
    units, fault = data.table()["units"].to_pylist(), trouble(data)
    if fault == "fails":
        raise ValueError("too few rows to split")
    week = [statistics.mean(units[-7 * config["weeks"] + day :: 7]) for day in range(7)]
    loss = statistics.mean(abs(a - b) for a, b in zip(units[-35:-28], week)) + config["lr"]
    spike = 40 if fault == "spike" else 1
    week = [each * spike * (1.3 if data.subset["store"] == "Lille" else 1) for each in week]
    model = dict(week=week, error=dict(worse=15.0, harder=9.3).get(fault, 10.0))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model").write_text(json.dumps(model))
        loss *= 1.39 if fault == "harder" else spike
        tune.report(dict(loss=loss), checkpoint=tune.Checkpoint.from_directory(folder))

def evaluate(model, data):
    return json.loads((model.path / "model").read_text())["error"]

def predict(model, data):
    if trouble(data) == "no price":
        raise KeyError("price")
    days = [data.params["run_date"] + timedelta(ahead) for ahead in range(7)]
    return pa.table(dict(day=days, units=json.loads((model.path / "model").read_text())["week"]))

fleet = sf.Fleet(
    "market",
    query="select day, units, trouble from sales where region = :region and store = :store and day < :run_date "
    "order by day",
    subsets="select distinct region, store from sales",
    train=train,
    evaluate=evaluate,
    predict=predict,
    actuals=sf.Actuals("select region, store, day, units from sales", on="day", value="units"),
    checks=sf.Checks(custom=custom),
    promote="guarded",
    space=dict(weeks=tune.choice([3, 4]), lr=tune.loguniform(0.0001, 0.1)),
    metric="loss",
    search="random",
    trials=3,
    retune="never",
    retune_if_worse=None,
)
"""
LONG_NAME = "Llanfairpwllgwyngyll_Superstore"
STORES = f"""Aalborg Bergen Bilbao Bremen Brno Cork Dijon Ghent Graz Kaunas Leeds Lille {LONG_NAME} Lund Malaga Nantes
Porto Riga Split Tartu Turku Utrecht""".split()
# By night and store. A subset's last row tells the fleet's code what to do.
TROUBLE = {
    (2, "Bergen"): "spike",
    (3, "Bergen"): "bad rows",
    (5, "Bilbao"): "fails",
    (5, "Bremen"): "bad rows",
    (5, "Brno"): "worse",
    (5, "Cork"): "harder",
    (5, "Dijon"): "no price",
}
PINNED, ROLLED_BACK, CLOSED = "Ghent", "Graz", "Kaunas"


def day(night):
    return date(2026, 3, 1) + timedelta(night)


def label(store):
    return f"region=emea,store={store}"


def sweepfleet(*arguments, status=0):
    """Give what --json printed. The fixture `command` lasts for only one test, and these nights serve many."""
    with tempfile.TemporaryFile("w+") as printed, os.fdopen(os.dup(1), "w") as usual:
        os.dup2(printed.fileno(), 1)
        try:
            ended = cli.main([str(each) for each in arguments])
        finally:
            os.dup2(usual.fileno(), 1)
        printed.seek(0)
        assert ended == status, printed.read()
        return printed.read()


def sold(store, night):
    size = 100 + 10 * STORES.index(store)
    return round(size * (1, 0.8, 0.8, 0.9, 1, 1.3, 1.5)[night % 7] * random.Random(f"{store}{night}").gauss(1, 0.08))


def run(night, *, stores=STORES, to="forecasts", status=0):
    rows = [
        {"region": "emea", "store": store, "day": day(past), "units": sold(store, past)}
        | {"trouble": TROUBLE.get((night, store), "") if past == night - 1 else ""}
        for store in stores
        for past in range(-42, night)
    ]
    pq.write_table(pa.Table.from_pylist(rows), "data/sales.parquet")
    dated = f"--param=run_date={day(night)}"
    return json.loads(sweepfleet("run", "fleet.py", dated, "--predict-to", to, "--json", status=status))


def play():
    """In the current folder. Writes good.html and bad.html, and gives what `run --json` said of those nights."""
    Path("data").mkdir()
    Path("fleet.py").write_text(FLEET_FILE)
    for night in range(3):
        run(night)
    sweepfleet("rollback", "market", "--subset", label("Bergen"))
    run(3, status=1)
    good = run(4)
    sweepfleet("report", "market", "--out", "good.html")

    sweepfleet("promote", "market", "--subset", label(PINNED), "--pin")
    bad = run(5, stores=[each for each in STORES if each != CLOSED], to="moved", status=1)
    sweepfleet("rollback", "market", "--subset", label(ROLLED_BACK))
    sweepfleet("report", "market", "--out", "bad.html")
    return {"good": good, "bad": bad}


def written(folder, store):
    """Give a store's forecasts in both targets, by the night that issued them and the night that they are for."""
    rows = (
        row for target in ("forecasts", "moved") for row in read_forecasts(folder / target) if row["store"] == store
    )
    return {((row["run_date"] - day(0)).days, (row["day"] - day(0)).days): row["units"] for row in rows}

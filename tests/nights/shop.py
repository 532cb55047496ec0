"""A project whose forecasts say where they came from: which rows, which night, and which code wrote and read them."""

from datetime import date
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.forecasts import read_forecasts

FLEET_FILE = """
import json, math, tempfile, time
from pathlib import Path

import pyarrow as pa
from ray import tune
import sweepfleet as sf

def train(config, data):
    rows, edit = data.table().to_pydict(), {train_edit!r}
    {in_train}
    model = dict(level={encode}(rows["units"][-1]), scale={encode!r}, total=sum(rows["units"]), last=max(rows["day"]))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model").write_text(json.dumps(dict(model, edit=edit), default=str))
        tune.report(dict(loss=config["x"]), checkpoint={checkpoint})

def evaluate(model, data):
    {in_evaluate}
    return abs({decode}(json.loads((model.path / "model").read_text())["level"]) - data.table()["units"][0].as_py())

def predict(model, data):
    found = json.loads((model.path / "model").read_text())
    return pa.table(dict(
        units=[round({decode}(found["level"]), 6) * {factor}],
        scale=[found["scale"]],
        read_as=[{decode!r}],
        trained_on=[found["total"]],
        saw=[found["last"]],
        edit=[found["edit"]],
        given=[sum(data.table()["units"].to_pylist())],
    ))

fleet = sf.Fleet(
    {name!r},
    query="select day, units from sales where region = :region and day < :run_date order by day",
    subsets="select distinct region from sales",
    train=train,
    evaluate=evaluate,
    predict=predict,
    space=dict(x=tune.uniform(0, 1)),
    metric="loss",
    search="random",
    **{options!r},
)
"""
PLAIN, LOG = {"encode": "float", "decode": "float"}, {"encode": "math.log1p", "decode": "math.expm1"}


def january(day):
    return date(2026, 1, day)


class Shop:
    """In the current folder. A model forecasts the last units that it saw, and is evaluated on the first."""

    def __init__(self, command, regions=("emea",), **options):
        self.command, self.options = command, {"trials": 2, **options}
        self.code = {**PLAIN, "name": "demand", "train_edit": 0, "factor": 1, "in_train": "", "in_evaluate": ""}
        self.code["checkpoint"] = "tune.Checkpoint.from_directory(folder)"
        self.sales = {region: {} for region in regions}
        Path("data").mkdir()
        self.edit()

    def edit(self, file="fleet.py", **changes):
        """Change the code, or the arguments of `Fleet`. A file of another name is a copy, and changes nothing."""
        code = self.code | {name: value for name, value in changes.items() if name in self.code}
        options = self.options | {name: value for name, value in changes.items() if name not in self.code}
        Path(file).write_text(FLEET_FILE.format(**code, options=options))
        if file == "fleet.py":
            self.code, self.options = code, options

    def sell(self, units, *days, regions=None):
        for region in regions or self.sales:
            self.sales[region] |= dict.fromkeys(days, units)
        rows = [
            {"region": region, "day": january(day), "units": each}
            for region, by_day in self.sales.items()
            for day, each in by_day.items()
        ]
        pq.write_table(pa.Table.from_pylist(rows), "data/sales.parquet")

    def total(self, region, day):
        return sum(units for sold, units in self.sales[region].items() if sold < day)

    def run(self, day, *flags, file="fleet.py", to="forecasts", status=0):
        target = ("--predict-to", to) if to else ()
        return self.command("run", file, *target, *_date(day), "--json", *flags, status=status).json

    def predict(self, day, *flags, to="forecasts", status=0):
        return self.command("predict", "fleet.py", "--to", to, *_date(day), "--json", *flags, status=status).json

    def status(self):
        """Without the list of batches and the side runs' models, which `status` only names."""
        found = self.command("status", "demand", "--json").json
        return found | {"batches": None, "subsets": [each | {"backtest": None} for each in found["subsets"]]}

    def forecasts(self, target="forecasts"):
        """By region and day."""
        rows = read_forecasts(target) if Path(target).exists() else []
        found = {(row["region"], row["run_date"].day): row for row in rows}
        assert len(found) == len(rows), "A forecast is in the target twice."
        return found

    def units(self, target="forecasts"):
        """Of a shop with one region, by day."""
        return {day: row["units"] for (_, day), row in self.forecasts(target).items()}


def _date(day):
    return "--param", f"run_date={january(day) if isinstance(day, int) else day}"

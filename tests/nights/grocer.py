"""A project with enough subsets and rows for the checks. A model forecasts the units of the last week."""

from datetime import date, timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.forecasts import read_forecasts

FLEET_FILE = """
import tempfile
from pathlib import Path

import pyarrow as pa
from ray import tune
import sweepfleet as sf

def prepare(data):
    if min(data.table()["units"].to_pylist()) < 0:
        raise sf.Skip("it has negative units")

def train(config, data):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model").write_text(str(sum(data.table()["units"].to_pylist()[-7:])))
        tune.report(dict(loss=config["x"]), checkpoint=tune.Checkpoint.from_directory(folder))

def predict(model, data):
    level, first = float((model.path / "model").read_text()), data.subset["category"] == {first!r}
    return pa.table(dict(week=pa.array(({forecast}) if first else [level], pa.float64())))

def fallback(data):
    return pa.table(dict(week=[-1.0]))

def custom(data):
    if max(data.table()["units"].to_pylist()) > {most}:
        raise ValueError("nobody sells so much")

fleet = sf.Fleet(
    "grocer",
    query={query!r},
    subsets="select distinct category from sales",
    prepare=prepare,
    train=train,
    predict=predict,
    space=dict(x=tune.uniform(0, 1)),
    metric="loss",
    search="random",
    trials=1,
    retune="never",
    {more}
)
"""
QUERY = "select day, units from sales where category = :category and day < :run_date {} order by day"
FIRST_NIGHT = date(2026, 3, 1)


def day(night):
    return FIRST_NIGHT + timedelta(night)


class Grocer:
    """In the current folder. Nights are numbered from 0, and the first has 40 days of sales behind it."""

    def __init__(self, command, categories="abcdef", **code):
        self.command, self.categories = command, list(categories)
        self.code = {"forecast": "[level]", "more": "", "most": 20, "query": QUERY.format("")}
        Path("data").mkdir()
        self.edit(**code)

    def edit(self, **code):
        """`forecast` is what the first category gets."""
        self.code |= code
        Path("fleet.py").write_text(FLEET_FILE.format(**self.code, first=self.categories[0]))

    def load(self, night, spoil=lambda rows: rows):
        rows = [
            {"category": category, "day": day(sold), "units": 10 + sold % 3}
            for category in self.categories
            for sold in range(-40, night)
        ]
        pq.write_table(pa.Table.from_pylist(spoil(rows), pa.Table.from_pylist(rows).schema), "data/sales.parquet")

    def night(self, night, spoil=lambda rows: rows, *flags, status=0):
        self.load(night, spoil)
        return self.run(night, *flags, status=status)

    def run(self, night, *flags, status=0):
        return self.ask("run", night, "--predict-to", "forecasts", *flags, status=status)

    def predict(self, night, *flags, status=0):
        return self.ask("predict", night, "--to", "forecasts", *flags, status=status)

    def ask(self, verb, night, *flags, status=0):
        return self.command(verb, "fleet.py", "--param", f"run_date={day(night)}", "--json", *flags, status=status).json

    def status(self):
        return self.command("status", "grocer", "--json").json

    def issued(self):
        """By category: the model that serves, and the forecasts by night."""
        found = {each["subset"]["category"]: (each["serving"], {}) for each in self.status()["subsets"]}
        for row in read_forecasts("forecasts"):
            found[row["category"]][1][(row["run_date"] - FIRST_NIGHT).days] = row["week"]
        return found


def times(factor, where=lambda row: True):
    return lambda rows: [row | {"units": row["units"] * factor} if where(row) else row for row in rows]


def doubled(rows):
    return rows * 2

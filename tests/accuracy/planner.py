"""A project whose forecasts are whatever a test has planned for their run date."""

from datetime import date, datetime, timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

FLEET_FILE = """
import tempfile
from pathlib import Path

from ray import tune
import sweepfleet as sf

def train(config, data):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model").touch()
        tune.report(dict(loss=1), checkpoint=tune.Checkpoint.from_directory(folder))

def predict(model, data):
    rows = data.table()
    return rows.drop_columns([name for name in rows.column_names if name.lower() == "issued"])

fleet = sf.Fleet(train=train, predict=predict, space=dict(), metric="loss", search="random", trials=1, {arguments})
"""
ACTUALS = {"query": "select * from sales", "on": "day", "value": "units"}
_SQL_TYPES = {str: "varchar", float: "float", int: "int", date: "date", datetime: "timestamp_ntz"}


def day(number):
    return date(2025, 12, 31) + timedelta(number)


class Planner:
    """In the current folder. Days are numbered from 1 January 2026."""

    def __init__(self, command):
        self.command, self.target, self._warehouse = command, "forecasts", None
        Path("data").mkdir()
        self.define()

    def move_to(self, warehouse):
        self._warehouse = warehouse
        Path("sweepfleet.toml").write_text('[source]\nsnowflake = "test"\n')

    def define(self, name="demand", plans="plans", pooled=False, params=None, actuals=True, **changes):
        where = "true" if pooled else "region = :region"
        arguments = {
            "name": name,
            "query": f"select issued from {plans} where {where} and issued <= :run_date",
            "subsets": None if pooled else f"select distinct region from {plans} where issued = :run_date",
            "predict_query": f"select * from {plans} where {where} and issued = :run_date",
            "params": params,
        }
        text = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
        text += f", actuals=sf.Actuals(**{ACTUALS | changes!r})" * actuals
        Path(f"{name}.py").write_text(FLEET_FILE.format(arguments=text))

    def table(self, name, rows):
        if self._warehouse is None:
            pq.write_table(rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows), f"data/{name}.parquet")
            return
        columns = ", ".join(f"{column} {_SQL_TYPES[type(value)]}" for column, value in rows[0].items())
        values = ", ".join("(" + ", ".join(f"'{value}'" for value in row.values()) + ")" for row in rows)
        self._warehouse.execute(f"create or replace table db.public.{name} ({columns})")
        self._warehouse.execute(f"insert into db.public.{name} values {values}")

    def sell(self, **regions):
        """Each region has its units by day."""
        rows = [(region, *each) for region, days in regions.items() for each in days.items()]
        self.table("sales", [{"region": region, "day": day(number), "units": units} for region, number, units in rows])

    def plan(self, *forecasts, table="plans"):
        """Each is a region, a run date, and its units by day."""
        rows = [
            {"region": region, "issued": day(issued), "day": day(number), "units": float(units)}
            for region, issued, days in forecasts
            for number, units in days.items()
        ]
        self.table(table, rows)

    def run(self, number, *flags, name="demand", status=0):
        arguments = "--predict-to", f"{self.target}{name.removeprefix('demand')}", "--param", f"run_date={day(number)}"
        return self.command("run", f"{name}.py", *arguments, "--json", *flags, status=status).json

    def accuracy(self, *flags, fleet="demand", status=0):
        """With the fleet's file, it is as of day 1, which every test plans for."""
        flags += ("--param", f"run_date={day(1)}") * fleet.endswith(".py")
        return self.command("accuracy", fleet, "--json", *flags, status=status).json

    def groups(self, by, *names):
        groups = self.accuracy("--by", by)["groups"]
        keys = [next(iter(each[by].values())) if by == "subset" else each[by] for each in groups]
        return {key: tuple(each[name] for name in names) for key, each in zip(keys, groups, strict=True)}

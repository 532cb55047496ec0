"""Many subsets by one query, and further tables, through real batches on files."""

import json
import threading
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sweepfleet import SweepfleetError
from sweepfleet.cache.rows.scan_query import ScanMismatchError
from sweepfleet.cache.sources import FilesSource
from sweepfleet.orchestrator.batch.executors.rows import RowsFinder
from sweepfleet.orchestrator.journal import garbage
from sweepfleet.orchestrator.preview import preview
from tests.support.workspace import Workspace, by_region, statuses

# Only these two have rows, since a subset that is empty needs no lane.
SALES = {"amer": [1, 2, 3], "emea": [4, 5]}
SUBSETS = [{"region": region} for region in (*SALES, *(f"gone-{number}" for number in range(10)))]
QUERY, SCAN = "select units from sales where region = :region order by units desc", "select * from sales"
UNDERIVED = QUERY.replace(":region", ":region || ''")
UPCOMING = "select -units as units from sales where region = :region"
TABLES = {"prices": "select price from prices", "best": "select max(units) as units from sales where region = :region"}

CODE = """
def train(config, data):
    report(config["x"], saved=data.table()["units"].to_pylist())

def predict(model, data):
    return data.table()
"""
CODE_WITH_TABLES = """
import pyarrow as pa

def seen(data):
    return [data.table("prices")["price"][0].as_py(), data.table("best")["units"][0].as_py()]

def prepare(data):
    return seen(data)

def train(config, data):
    report(config["x"], saved=[data.prepared, seen(data)])

def predict(model, data):
    return pa.table({"units": seen(data)})
"""


@pytest.fixture
def queries(monkeypatch):
    """Counts the queries by what they were asked for. A scan is wrapped in the query's ORDER BY."""
    counts, read = Counter(), FilesSource.read

    def counting(source, query, cancel):
        counts[SCAN if SCAN in query.sql else query.sql] += 1
        return read(source, query, cancel)

    monkeypatch.setattr(FilesSource, "read", counting)
    return counts


@pytest.fixture
def workspace(trials, tmp_path):
    made = Workspace(tmp_path / "project")
    made.set_sales(SALES)
    return made


def write_fleet(workspace, code=CODE, subsets=SUBSETS, **more):
    texts = {name: repr(value) for name, value in {"query": QUERY, **more}.items()}
    functions = {name: name for name in ("prepare", "predict") if f"def {name}" in code}
    workspace.write_fleet(code, subsets=subsets, trials=1, **texts, **functions)


def set_price(workspace, price):
    pq.write_table(pa.table({"price": [price]}), workspace.folder / "data" / "prices.parquet")


def forecasts(folder):
    rows = pq.read_table(folder).to_pylist()
    return {region: sorted(row["units"] for row in rows if row["region"] == region) for region in SALES}


def planned(workspace):
    return {each.subset.values["region"]: (each.work, each.reason) for each in preview(workspace.spec()).subsets}


def test_a_batch_pulls_many_subsets_together_and_trains_on_the_query_s_rows_whatever_the_scan(
    workspace, queries, tmp_path
):
    write_fleet(workspace, scan=f"{SCAN} where units % 2 = 0", predict_query=UPCOMING)
    assert any("`scan` is not used" in line for line in preview(workspace.spec()).explanation)

    first = workspace.run(predict_to=str(tmp_path / "out"))

    assert first.counts() == {"done": 2, "empty": 10}
    assert all(subset.pulled for subset in first.subsets)
    assert (queries.total(), queries[SCAN], workspace.saved("amer")) == (6, 0, "[3, 2, 1]")
    assert forecasts(tmp_path / "out") == {"amer": [-3, -2, -1], "emea": [-5, -4]}

    queries.clear()
    assert workspace.run(subsets=SUBSETS[:3], refresh=True).counts() == {"unchanged": 2, "empty": 1}
    assert queries == {QUERY: 3}

    write_fleet(workspace, max_age="1h")
    [warning] = workspace.run().warnings
    assert (warning.startswith("The rows of `query` are up to"), queries) == (True, {QUERY: 3})


def test_the_rows_for_training_and_for_the_forecasts_are_pulled_side_by_side(workspace, monkeypatch, tmp_path):
    both, read = threading.Barrier(2, timeout=30), FilesSource.read

    def meeting(source, query, cancel):
        if "count(*)" in query.sql:
            both.wait()
        return read(source, query, cancel)

    monkeypatch.setattr(FilesSource, "read", meeting)
    write_fleet(workspace, predict_query=UPCOMING)

    assert workspace.run(predict_to=str(tmp_path / "out")).counts() == {"done": 2, "empty": 10}
    assert forecasts(tmp_path / "out") == {"amer": [-3, -2, -1], "emea": [-5, -4]}


def test_a_scan_that_differs_from_the_query_stops_the_batch_and_then_is_not_used(workspace):
    write_fleet(workspace, query=UNDERIVED, scan=f"{SCAN} where units != 2")

    with pytest.raises(ScanMismatchError, match="region=amer it gives 2 rows, and the query 3"):
        workspace.run()
    assert not workspace.spec().records.outcomes()

    [warning] = workspace.run().warnings
    assert (warning.startswith("`scan` is not used"), workspace.saved("amer")) == (True, "[3, 2, 1]")


@pytest.mark.parametrize(
    ("query", "units"),
    [
        ("select units from sales where region = :region and units >= 0", [1, 1, 3]),
        ("select units from sales where lower(region) = lower(:region)", [-2, 1, 1, 3, 7]),
        ("select units from sales where region = :region or units = 9", [-2, 1, 1, 3, 9]),
        ("select distinct units from sales where region = :region", [-2, 1, 3]),
        ("select units from sales where region = :region order by units desc limit 2", [3, 1]),
        ("with s as (from sales order by units desc) select units from s where region = :region", [3, 1, 1, -2]),
        (
            "select a.units from (select 9 as units) a left join sales b on b.units = a.units and region = :region",
            [9],
        ),
    ],
)
def test_a_scan_beside_any_query_leaves_a_subset_the_query_s_rows(workspace, command, query, units):
    workspace.set_sales({"amer": [1, -2, 3, 1], "AMER": [7], "emea": [9]})
    write_fleet(workspace, query=query, scan=SCAN)

    command("run", workspace.folder / "fleet.py")

    saved = json.loads(workspace.saved("amer"))
    assert (saved if "order by" in query else sorted(saved)) == units


def test_a_table_with_a_typo_costs_no_scan(workspace, queries):
    write_fleet(workspace, query=UNDERIVED, scan=SCAN, tables={"prices": "select prize from sales"})

    with pytest.raises(SweepfleetError, match="prize"):
        workspace.run()
    assert SCAN not in queries


def test_tables_reach_every_function_are_pulled_once_and_count_as_rows(workspace, queries, tmp_path):
    set_price(workspace, 10)
    write_fleet(workspace, CODE_WITH_TABLES, SUBSETS[:2], tables=TABLES)

    assert workspace.run(refresh=True, predict_to=str(tmp_path / "out")).counts() == {"done": 2}
    assert queries == {TABLES["prices"]: 1, TABLES["best"]: 2, QUERY: 2}
    assert workspace.saved("amer") == "[[10, 3], [10, 3]]"
    assert forecasts(tmp_path / "out") == {"amer": [3, 10], "emea": [5, 10]}
    assert set(planned(workspace).values()) == {(None, "unchanged")}

    queries.clear()
    set_price(workspace, 10)
    assert planned(workspace)["amer"][1].startswith('the table "prices" has no fresh snapshot')
    assert workspace.run().counts() == {"unchanged": 2}
    assert queries == {TABLES["prices"]: 1}

    set_price(workspace, 20)
    assert by_region(workspace.run(subsets=SUBSETS[:1]))["amer"].work == "sweep"
    assert workspace.saved("amer") == "[[20, 3], [20, 3]]"
    assert planned(workspace) == {"amer": (None, "unchanged"), "emea": ("sweep", "rows changed")}

    queries.clear()
    removed = garbage.remove(workspace.store, garbage.find_garbage(workspace.store, older_than=3600))
    assert sum(each.kind == "snapshots" for each in removed) == 2
    assert set(planned(workspace).values()) == {(None, "unchanged"), ("sweep", "rows changed")}
    assert not queries


def test_a_damaged_table_is_pulled_again_once_for_all_subsets(workspace, queries):
    set_price(workspace, 30)
    write_fleet(workspace, CODE_WITH_TABLES, SUBSETS[:2], tables=TABLES)
    spec = workspace.spec()
    table = RowsFinder(spec, spec.snapshots_here()).obtain(spec.list_subsets(None)[0])[0].tables["prices"]
    spec.store.replace(table.file.path, b"damaged")

    assert statuses(workspace.run()) == {"amer": "done", "emea": "done"}
    assert (queries[TABLES["prices"]], workspace.saved("emea")) == (2, "[[30, 5], [30, 5]]")

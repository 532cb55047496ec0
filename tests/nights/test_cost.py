"""Prices, what a batch costs, and what `plan` expects."""

from pathlib import Path

import pytest

from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.journal.timings import Timings, read_timings, timings_path

CLUSTER = """
head_node_type: head
available_node_types:
  head: {resources: {CPU: 0}}
  ray.worker.gpu: {max_workers: 1, resources: {CPU: 2, GPU: 1}}
"""
ON_THE_CLUSTER = '[cluster]\nconfig = "cluster.yaml"\n'


@pytest.fixture
def shop(make_shop):
    shop = make_shop("amer", "apac", "emea", "polar", retune="never", promote="guarded", trials=5)
    shop.sell(5, 1, 2, 3)
    Path("cluster.yaml").write_text(CLUSTER)
    return shop


@pytest.fixture
def store(shop):
    return Store(str(Path(".sweepfleet").absolute()))


def configure(prices, cluster=""):
    Path("sweepfleet.toml").write_text(f"{cluster}[cluster.prices]\n{prices}")


def plan(shop, day, *flags):
    return shop.command("plan", "fleet.py", "--param", f"run_date=2026-01-{day:02}", "--json", *flags).json


@pytest.mark.parametrize(
    ("prices", "cluster", "cause"),
    [
        *((f"node = {price}", "", '"node" is') for price in ('"$1.20"', '"1,20"', "-1", "nan", "inf", "true", "[1]")),
        ("node = $1.20", "", "not valid TOML"),
        ("this machine = 1", "", "not valid TOML"),
        ("gpu = 1.2", "", 'names "gpu", which is no node type'),
        ("ray.worker.gpus = 1.2", ON_THE_CLUSTER, 'Did you mean "ray.worker.gpu"?'),
        ("ray.worker.gpu = 1.2\ncpu = 1", ON_THE_CLUSTER, 'names "cpu"'),
        ("head = 0.1", ON_THE_CLUSTER, 'no price for the node type "ray.worker.gpu"'),
    ],
)
def test_bad_prices_get_status_2_and_an_example(shop, prices, cluster, cause):
    configure(prices, cluster)

    said = shop.command("plan", "fleet.py", status=2).err

    assert cause in said
    assert "like this:\n[cluster.prices]\n" in said


def test_a_batch_with_a_missing_price_is_refused_before_it_stores_anything(shop):
    configure('"this machine" = 1')

    assert 'no price for the node type "node"' in shop.command("run", "fleet.py", status=2).err
    assert not Path(".sweepfleet").exists()


def test_a_batch_keeps_the_cost_of_its_own_night_and_a_failed_subset_has_one(shop, store):
    shop.edit(in_train='assert data.subset["region"] != "polar"')
    configure("node = 3.6")
    first = shop.run(3, status=1)["batch"]
    before = FleetRecords(store, "demand").batch(first).cost
    configure("")
    second = shop.run(4, status=1)["batch"]

    priced, unpriced = map(FleetRecords(store, "demand").batch, (first, second))
    assert (priced.cost, priced.cost.unit, unpriced.cost.unit) == (before, "currency", "node-hours")
    for batch, price in ((priced, 3.6), (unpriced, 1)):
        held = sum(lane.closed - lane.placed for lane in batch.lanes if lane.placed)
        assert batch.cost.total == pytest.approx(held / 3600 * price / 2)
        assert sum(each.cost for each in batch.subsets) + batch.cost.overhead == pytest.approx(batch.cost.total)
        assert all(each.cost > 0 for each in batch.subsets)


def test_batches_measure_every_step_but_a_side_run_changes_no_timing(shop, store):
    shop.run(3)
    first = read_timings(store, "demand")
    shop.run(4, "--no-promote", to="side")
    assert read_timings(store, "demand") == first
    assert first.steps.keys() == {"pull", "staging", "sweep", "forecast"}
    assert "`evaluate` has not run yet" in " ".join(plan(shop, 4)["explanation"])
    shop.run(3, "--subset", "region=emea", "--force")
    assert read_timings(store, "demand").start_up == first.start_up > 0

    store.replace(timings_path("demand"), b"{")
    assert "count only trials" in " ".join(plan(shop, 4)["explanation"])
    shop.run(5)

    assert read_timings(store, "demand").steps.keys() == {"pull", "staging", "refit", "evaluate", "forecast"}


def test_plan_counts_the_whole_night_whatever_kind_the_last_one_was(shop, store):
    configure("ray.worker.gpu = 7200", ON_THE_CLUSTER)
    assert plan(shop, 3)["expected_cost"] is None
    configure("")
    shop.run(3)
    configure("ray.worker.gpu = 7200", ON_THE_CLUSTER)
    # A trial of these tests' lanes counts as 0.1 s.
    steps = {"pull": 900, "staging": 200, "sweep": 99.9, "refit": 9.9, "evaluate": 50, "forecast": 40}
    fixed = Timings(start_up=1000, first_rows=300, lane_start=70, lane_idle=30, wind_down=2000)
    store.replace(timings_path("demand"), fixed.plus((step, 0, seconds) for step, seconds in steps.items()))

    refits, sweeps, rerun = plan(shop, 4), plan(shop, 4, "--force"), plan(shop, 3)

    for night, visit in ((refits, 300), (sweeps, 790), (rerun, 40)):
        assert night["lane_hours"]["tonight"] * 3600 == pytest.approx(4 * visit + 2 * 100)
        assert [each["expected_cost"] for each in night["subsets"]] == pytest.approx([visit] * 4)
        assert (night["expected_overhead_cost"], night["expected_cost"]) == pytest.approx((200, 4 * visit + 200))
        assert night["expected_node_hours"] == pytest.approx(night["lane_hours"]["tonight"] / 2)
    hours = refits["lane_hours"]
    assert (hours["typical_night"], hours["sweeping_every_night"]) == (
        hours["tonight"],
        sweeps["lane_hours"]["tonight"],
    )
    # The refits wait for their pulls, the sweeps for their lanes, and the rerun pulls nothing.
    for night, between in ((refits, 900 + 300), (sweeps, 300 + 100 + 2 * 790), (rerun, 100 + 2 * 40)):
        assert 0 < night["expected_seconds"] - (1000 + between + 2000) < 90

    configure("", ON_THE_CLUSTER)
    unpriced = plan(shop, 4)
    assert (unpriced["expected_cost"], unpriced["cost_unit"]) == (refits["expected_node_hours"], "node-hours")
    assert "and costs 0.19 node-hours." in shop.command("plan", "fleet.py").out

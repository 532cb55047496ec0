"""What the loop charges to each subset, and what it measures for later estimates."""

from dataclasses import replace

import pytest

from sweepfleet.orchestrator.batch.loop import metering
from sweepfleet.orchestrator.batch.loop.state import BatchLane
from sweepfleet.orchestrator.capacity import LanePermit, Prices
from sweepfleet.orchestrator.journal.batches import LaneState, Span
from sweepfleet.orchestrator.journal.models import Failure
from sweepfleet.orchestrator.journal.timings import Timings
from sweepfleet.orchestrator.lanes.messages import BlockResult, VisitResult
from tests.capacity.helpers import GB, kind, shape
from tests.loop.simulation import Odds, World
from tests.loop.test_step import any_world


def priced(world, **prices):
    world.state = replace(world.state, rules=replace(world.state.rules, prices=Prices(prices)))
    return world


def test_whatever_goes_wrong_the_subsets_and_the_overhead_add_up_to_the_time_that_lanes_were_held():
    paid = 0
    for seed in range(150):
        batch = priced(any_world(seed), node=7200).run().progress
        lanes = [lane for lane in batch.lanes if lane.placed]
        held = {lane.id: max([lane.closed, *(span.ended for span in lane.spans)]) - lane.placed for lane in lanes}

        assert sum(each.cost for each in batch.subsets) + batch.cost.overhead == pytest.approx(batch.cost.total), seed
        assert batch.cost.total == pytest.approx(sum(held[lane.id] * lane.rate / 3600 for lane in lanes)), seed
        paid += batch.cost.total > batch.cost.overhead > 0
    assert paid > 100


def test_a_subset_that_loses_every_lane_pays_for_them_in_node_hours():
    batch = World(0, 1, Odds(lane_lost=1)).run().progress
    in_blocks = sum(span.ended - span.started for lane in batch.lanes for span in lane.spans)

    assert (batch.subsets[0].state, batch.cost.unit) == ("failed", "node-hours")
    assert batch.subsets[0].cost == pytest.approx(in_blocks / 2 / 3600)


def failed_after(seconds):
    return VisitResult(steps={"staging": seconds}, failure=Failure.of("ValueError", "no"))


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (BlockResult({0: failed_after(1), 1: failed_after(9)}), [2, 10, 0]),
        (BlockResult({0: failed_after(1)}, going_on=1), [1, 11, 0]),
        (BlockResult({1: failed_after(30)}), [0, 12, 0]),
        (BlockResult(), [4, 4, 4]),
    ],
)
def test_each_subset_of_a_block_pays_for_its_own_visit(result, expected):
    shown = LaneState(id="lane", hosts=1, opened=0, rate=3600, spans=(Span(subset=0, subsets=3, started=100),))
    lane = BatchLane(LanePermit("lane", shape(), "node"), shown, "busy", 100, block=(0, 1, 2))

    state = metering.block_ended(replace(World(0, 3).state, now=112, lanes={"lane": lane}), "lane", result)

    assert [state.subsets[position].cost for position in range(3)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("lane", "share"),
    [(shape(cpu=4), 1 / 4), (shape(cpu=2, gpu=0.5, parallel=2), 1 / 2), (shape(memory=48 * GB), 3 / 4)],
)
def test_a_lane_pays_for_the_largest_part_that_it_holds_of_anything(lane, share):
    assert Prices({"node": 2}).rate(lane, kind(16, 2, memory=64 * GB)) == 2 * share


def test_a_node_type_that_joins_without_a_price_stops_nothing_and_counts_at_the_highest():
    batch = priced(World(0, 1), small=1, large=4).run().progress

    assert (batch.counts(), {lane.rate for lane in batch.lanes}) == ({"done": 1}, {2})
    assert 'no price for "node"' in batch.warnings[0]


def test_a_whole_night_replaces_a_timing_and_one_subset_hardly_moves_it():
    def night(subsets, seconds):
        return Timings().plus([("forecast", 1000, seconds)] * subsets)

    usual = night(500, 1).plus([("forecast", 10**9, 60), ("staging", 1000, 5)])

    assert usual.updated_by(night(1, 11)).of("forecast", 1000) == pytest.approx(1.1)
    slower = usual.updated_by(night(200, 3))
    assert [slower.of("forecast", size) for size in (900, 5000, 10**8)] == [3, 3, 60]
    assert (slower.of("staging", None), slower.of("evaluate", 1000)) == (5, None)

"""Seeded random clusters and batches, run to their end on the real admission function."""

import itertools
import math
import random
from collections import Counter, defaultdict

import pytest

from benchmarks.admission import NODE_START, SLOW_POLL, Batch, Simulation, Sweep, night
from sweepfleet.orchestrator.capacity.admission import decide
from sweepfleet.orchestrator.capacity.ranking import STARVED
from tests.capacity.helpers import GB, kind, shape

SEEDS = range(40)


def draw_cluster(draw):
    sizes = draw.sample([(8, 0), (8, 1), (16, 2), (16, 4)], draw.randint(1, 3))
    return [
        kind(cpu, gpu, 32 * GB, draw.randint(1, 3), f"{cpu}-{gpu}", autoscaled=draw.random() < 0.5)
        for cpu, gpu in sizes
    ]


def draw_batch(draw, name, types, sweeps, **more):
    while True:
        cpu, gpu = draw.choice([0.5, 1, 2, 3, 8]), draw.choice([0, 0, 0.15, 0.5, 0.6, 1, 2])
        parallel = draw.choice([1, 1, 2])
        shapes = [shape(cpu, gpu, memory * GB, parallel) for memory in draw.sample([1, 2, 4, 16], 2)]
        if all(any(node.room().count(lane.footprint) for node in types) for lane in shapes):
            break
    settings = {
        "arrives": draw.uniform(0, 600),
        "priority": draw.choice([0, 0, 1]),
        "max_lanes": draw.choice([None, None, 1, 3]),
    }
    work = [Sweep(draw.choice(shapes), (draw.uniform(20, 200),) * parallel) for _ in range(sweeps)]
    return Batch(name, sweeps=work, **settings | more)


def draw_case(seed):
    draw = random.Random(seed)
    types = draw_cluster(draw)
    cap = draw.choice([None, None, 1, 2, 3])
    batches = [draw_batch(draw, f"b{n}", types, draw.randint(1, 30), max_nodes=cap) for n in range(draw.randint(1, 5))]
    return types, batches, cap


def lanes_by_node(simulation):
    lanes = defaultdict(list)
    for batch in simulation.live:
        for lane in batch.lanes.values():
            lanes[lane.node].append(lane)
    return lanes


def gpu_in_use(lanes):
    devices = Counter()
    for lane in lanes:
        trial = lane.shape.trial
        shares = ([1] * int(trial.gpu) or [trial.gpu] * bool(trial.gpu)) * lane.shape.parallel_trials
        for device, share in zip(lane.devices, shares, strict=True):
            devices[device] += share
    return devices


def has_room(node, lanes, wanted):
    """Worked out apart from the product's own packing."""
    shapes = [wanted, *(lane.shape for lane in lanes)]
    used, gpu = gpu_in_use(lanes), wanted.trial.gpu
    free = [1 - used[device] + 1e-9 for device in range(int(node.size.gpu))]
    pieces = sum(int(left / min(gpu, 1)) for left in free) if gpu else 0
    return (
        sum(s.trial.cpu * s.parallel_trials for s in shapes) <= node.size.cpu
        and sum(s.trial.memory * s.parallel_trials for s in shapes) <= node.size.memory
        and (not gpu or pieces >= max(gpu, 1) * wanted.parallel_trials)
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_no_node_device_or_limit_is_ever_overbooked_and_every_sweep_runs(seed):
    types, batches, cap = draw_case(seed)

    def check(simulation):
        by_node = lanes_by_node(simulation)
        awaited = by_node.pop(None, [])
        for name, lanes in by_node.items():
            size = simulation.nodes[name].size
            assert sum(lane.shape.trial.cpu * lane.shape.parallel_trials for lane in lanes) <= size.cpu
            assert sum(lane.shape.trial.memory * lane.shape.parallel_trials for lane in lanes) <= size.memory
            assert all(device < size.gpu and used <= 1 + 1e-9 for device, used in gpu_in_use(lanes).items())
        assert cap is None or len(by_node) + len(awaited) <= cap
        assert all(len(batch.lanes) <= (batch.max_lanes or len(batch.lanes)) for batch in simulation.live)
        counts = Counter(node.type_name for node in simulation.nodes.values())
        assert all(counts[node.name] <= node.maximum for node in types)

    simulation = Simulation(batches, types, check)
    simulation.run(until=200_000)

    assert all(batch.ended is not None for batch in batches)
    assert len(simulation.nodes) == sum(node.maximum for node in types if not node.autoscaled)


def settled_moments(seed):
    """Give the moments at which sweeps wait although admission has nothing more to do, with its answers."""
    types, batches, cap = draw_case(seed)
    simulation = Simulation(batches, types)
    ids = (f"extra-{number}" for number in itertools.count())
    for moment in range(0, 3000, 37):
        simulation.run(until=moment)
        queue, nodes = simulation.queue(), list(simulation.nodes.values())
        grants = {each.request: decide(each.request.batch, queue, nodes, ids) for each in queue}
        if any(each.wanted for each in grants) and not any(each.open or each.give_back for each in grants.values()):
            yield simulation, cap, grants


def test_room_that_a_waiting_sweep_fits_lies_idle_only_on_the_one_node_that_is_being_emptied():
    moments = Counter()
    for simulation, cap, grants in itertools.chain.from_iterable(map(settled_moments, SEEDS)):
        by_node = lanes_by_node(simulation)
        at_cap = len(by_node.pop(None, [])) + len(by_node) >= (cap or math.inf)
        idle = {
            node.id
            for node in simulation.nodes.values()
            for request in grants
            for wanted, _ in request.wanted
            if len(request.held) != request.max_lanes
            and (node.id in by_node or not at_cap)
            and has_room(node, by_node.get(node.id, []), wanted)
        }
        emptying = any("room is kept" in grant.reason for grant in grants.values())
        assert len(idle) <= emptying
        assert all(grant.reason for request, grant in grants.items() if request.wanted)
        moments[len(idle)] += 1

    assert moments[0] > 500
    assert moments[1] > 0


@pytest.mark.parametrize("seed", SEEDS)
def test_no_batch_starves_among_batches_that_never_run_out_of_work(seed):
    draw = random.Random(seed)
    types, cap = draw_cluster(draw), draw.choice([None, 1, 2])
    batches = [draw_batch(draw, f"b{number}", types, 3000, max_nodes=cap) for number in range(draw.randint(2, 4))]
    # Each batch ahead may have to wait for the longest sweep to end, and then for a node.
    bound = STARVED + len(batches) * (210 + NODE_START + SLOW_POLL)

    Simulation(batches, types).run(until=600 + bound + SLOW_POLL)

    assert max(batch.longest_wait for batch in batches) < bound
    assert all(batch.first_sweep is not None for batch in batches)


@pytest.mark.parametrize("count", [2, 3, 5])
def test_equal_batches_settle_on_equal_shares_and_then_keep_their_lanes(count):
    draw = random.Random(count)
    lane = shape(gpu=0.5)
    batches = [
        Batch(f"b{number}", 100 * number, [Sweep(lane, (draw.uniform(20, 60),)) for _ in range(2000)])
        for number in range(count)
    ]
    simulation = Simulation(batches, [kind(16, 4, maximum=2)])

    simulation.run(until=600)
    opened = simulation.lanes_opened
    simulation.run(until=1200)

    held = [len(batch.lanes) for batch in batches]
    assert sum(held) == 16
    assert max(held) - min(held) <= 1
    assert simulation.lanes_opened == opened


def test_lanes_spend_nearly_all_their_time_in_sweeps():
    batches, node = night(subsets=200, batches=4, nodes=4, trial_seconds=60, seed=0)
    simulation = Simulation(batches, [node])

    simulation.run()

    assert simulation.gpu_seconds["sweeps"] / simulation.gpu_seconds["lanes"] > 0.98
    assert not simulation.nodes

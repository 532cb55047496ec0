"""The dispatcher and reservations on a real cluster: a head without CPUs, and two raylets with logical GPUs."""

import math
import subprocess
import sys
from collections import Counter

import pytest
import ray
from ray.core.generated import autoscaler_pb2
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group

from sweepfleet.cluster_configs import spot_notice
from sweepfleet.orchestrator.capacity import (
    Amount,
    DispatcherClient,
    LanePermit,
    LaneShape,
    Reservation,
    draining_nodes,
    has_resource,
    lane_for,
    node_types,
    reservation,
    train_placement,
)
from sweepfleet.orchestrator.capacity.dispatcher import NAME, NAMESPACE
from sweepfleet.orchestrator.capacity.ray_internals import node_reports
from sweepfleet.orchestrator.fleet.resources import Resources
from tests.capacity.helpers import GB, shape
from tests.capacity.lanes import BareBatch
from tests.support.cluster import open_groups, ray_cluster
from tests.support.instance_metadata import instance_metadata
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def workers():
    with ray_cluster(*[{"cpu": 8, "gpu": 2}] * 2, on_head={"pull": 1}) as nodes:
        yield nodes.ids()


@pytest.fixture
def start(workers):
    batches = []

    def start(*arguments, **settings):
        batches.append(BareBatch(*arguments, **settings))
        return batches[-1]

    yield start
    for batch in batches:
        batch.end()
    assert not open_groups()


def probe_class():
    # Defined here so that it travels by value: Ray's processes need not import the tests.
    @ray.remote
    class Probe:
        def where(self):
            context = ray.get_runtime_context()
            return context.get_node_id(), tuple(ray.get_gpu_ids()), context.get_placement_group_id()

        def start_others(self, actor_class, needs):
            self.others = [actor_class.options(**options).remote() for options in needs]
            return ray.get([other.where.remote() for other in self.others])

    return Probe


def is_in_use(node):
    return any(report.id == node and report.used.gpu for report in node_reports())


def end_dispatcher():
    DispatcherClient()
    ray.kill(ray.get_actor(NAME, NAMESPACE))
    wait_until(lambda: not ray.util.list_named_actors(all_namespaces=True))


def test_live_nodes_that_run_trials_are_the_types_of_a_fixed_cluster(workers):
    [kind] = node_types(None, live=True)

    assert (kind.cpu, kind.gpu, kind.memory, kind.maximum, kind.autoscaled) == (8, 2, 64 * GB, 2, False)
    assert has_resource("pull", None, live=True)
    assert not has_resource("push", None, live=True)


def test_ray_reports_each_group_and_all_use_per_node(workers):
    bundles, on_first = [{"CPU": 1, "GPU": 0.5, "memory": GB}] * 2, [{"ray.io/node-id": workers[0]}] * 2
    group = placement_group(bundles, bundle_label_selector=on_first)

    report = wait_until(lambda: next((report for report in node_reports() if report.groups), None))
    remove_placement_group(group)

    assert (report.id, report.size) == (workers[0], Amount(8, 2, 64 * GB))
    assert report.groups == (report.used,) == (Amount(2, 1, 2 * GB),)
    assert sum(report.head for report in node_reports()) == 1
    wait_until(lambda: not is_in_use(workers[0]))


def test_hosts_share_their_node_s_devices_evenly_and_no_cpu_is_hidden(start):
    auto = Resources(cpu="auto", gpu="auto", parallel_trials=4)
    [lane] = start("a", lane_for(auto, node_types(None, live=True), data_bytes=0), 1).get(1)

    probe = probe_class()
    actors = [probe.options(**options).remote() for options in (lane.for_runner(), *map(lane.for_host, range(4)))]
    places = ray.get([actor.where.remote() for actor in actors])

    assert lane.for_host(0)["num_cpus"] == 2
    assert {node for node, _, _ in places} == {lane.node()}
    assert sorted(Counter(gpus for _, gpus, _ in places[1:]).values()) == [2, 2]


def test_a_trial_s_own_actors_run_inside_its_lane(start):
    resources = Resources(cpu=1, gpu=0.5, actors_per_trial=[{"cpu": 1}, {"cpu": 2, "gpu": 0.25}])
    [lane] = start("a", lane_for(resources, node_types(None, live=True), data_bytes=0), 1).get(1)
    probe = probe_class()
    host = probe.options(**lane.for_host(0)).remote()

    places = ray.get(host.start_others.remote(probe, [{"num_cpus": 1}, {"num_cpus": 2, "num_gpus": 0.25}]))

    node, _, group = ray.get(host.where.remote())
    assert group is not None
    assert {(place[0], place[2]) for place in places} == {(node, group)}


def test_ray_places_every_lane_that_is_granted_by_device(start):
    batch = start("a", shape(gpu=0.6), 9)

    batch.get(4)

    assert not batch.ask().open
    assert "no room" in batch.reason


def test_a_newcomer_gets_half_as_sweeps_end_and_the_cap_holds_for_both(start):
    first = start("first", shape(gpu=0.5), 99, max_nodes=1)
    first.get(4)
    second = start("second", shape(gpu=0.5), 99)
    wait_until(lambda: not second.ask().open and "limits.nodes" in second.reason)

    assert len(first.finish().give_back) == 2

    second.get(2, beside=[first])
    assert len({*first.nodes(), *second.nodes()}) == 1


def test_lanes_keep_off_what_an_outside_job_holds(start, workers, request):
    outside = probe_class().options(num_cpus=1, num_gpus=2, label_selector={"ray.io/node-id": workers[0]}).remote()
    request.addfinalizer(lambda: ray.kill(outside))
    # A lane that is granted on a stale report is never placed, and only a real batch would give it up.
    wait_until(lambda: any(report.used == Amount(1, 2) and not report.groups for report in node_reports()))
    end_dispatcher()
    batch = start("a", shape(gpu=1), 4)

    batch.get(2)
    assert set(batch.nodes()) == {workers[1]}
    assert "other Ray jobs" in batch.reason

    ray.kill(outside)
    batch.get(4)


def test_a_rebuilt_dispatcher_keeps_train_s_bookings_which_ray_does_not_hold(start):
    train = start("train", shape(gpu=1, workers_per_trial=2), 1)
    [lane] = train.get(1)
    assert all(set(bundle) == {"memory"} for group in open_groups() for bundle in group["bundles"].values())

    ray.kill(ray.get_actor(NAME, NAMESPACE))
    other = start("other", shape(gpu=1), 4)
    wait_until(lambda: not other.ask().open and "has restarted" in other.reason)
    other.get(2, beside=[train])

    assert lane.node() not in other.nodes()
    placement = train_placement(train.shape, lane.node())
    count = placement["num_workers"]
    group = placement_group(
        [placement["resources_per_worker"]] * count, bundle_label_selector=[placement["label_selector"]] * count
    )
    assert group.wait(60)
    wait_until(lambda: is_in_use(lane.node()))
    assert not other.ask().open
    remove_placement_group(group)


def test_a_reservation_ends_with_the_job_that_made_it(workers):
    script = f"""
import os, ray
from sweepfleet.orchestrator.capacity import Amount, LaneShape, LanePermit, Reservation
ray.init(address={ray.get_runtime_context().gcs_address!r})
lane = Reservation(LanePermit("doomed", LaneShape(Amount(1, 1)), {workers[0]!r}))
while not lane.node():
    pass
os._exit(7)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60).returncode == 7

    wait_until(lambda: not open_groups())


def test_a_lane_for_a_new_node_does_not_settle_on_one_that_train_has_booked(workers):
    [kind] = node_types(None, live=True)
    train = Reservation(LanePermit("train", shape(gpu=1, workers_per_trial=2), workers[0]))
    wait_until(train.node)
    lane = Reservation(LanePermit("new", shape(gpu=1), None, node_type=kind, avoid=frozenset(workers[1:])))

    def has_moved_on():
        return not lane.node() and any(group["name"].endswith("new/2") for group in open_groups())

    wait_until(has_moved_on)
    train.release()
    lane.release()
    assert not open_groups()


def test_a_lane_that_is_released_at_once_is_not_removed_while_ray_places_it(workers, monkeypatch):
    states = []

    def remove(group):
        states.append(placement_group_table(group)["stats"]["scheduling_state"])
        remove_placement_group(group)

    monkeypatch.setattr(reservation, "remove_placement_group", remove)
    monkeypatch.setattr(reservation, "_SETTLE_SECONDS", 60)
    tiny = LaneShape(Amount(0.01))
    for n in range(30):
        Reservation(LanePermit(f"brief{n}", tiny, workers[1])).release()

    assert "FINISHED" in states
    assert "QUEUED" not in states
    wait_until(lambda: not any(report.used.cpu for report in node_reports()), timeout=60)


def test_of_many_lanes_that_await_a_node_one_gets_it_and_the_rest_move_on_together(workers, monkeypatch, request):
    [kind] = node_types(None, live=True)
    wait_until(lambda: not any(report.groups for report in node_reports()))
    permits = (LanePermit(str(n), shape(gpu=1), None, node_type=kind, avoid=frozenset(workers[1:])) for n in range(30))
    lanes = [Reservation(permit) for permit in permits]
    request.addfinalizer(lambda: [lane.release() for lane in lanes])
    # Were the lanes to look before one has landed, the last test's group might still seem to hold the node.
    wait_until(lambda: any(group["state"] == "CREATED" for group in open_groups()), timeout=60)

    def first_placeholders():
        assert not any(lane.node() for lane in lanes)
        return [group["state"] for group in open_groups() if group["name"].endswith("/1")]

    with monkeypatch.context() as staying:
        staying.setattr(reservation, "_STAY_SECONDS", math.inf)
        wait_until(lambda: first_placeholders() == ["CREATED"], timeout=60)
    placed = wait_until(lambda: [node for lane in lanes if (node := lane.node())], timeout=60)

    assert placed == [lane.node() for lane in lanes if lane.node()] == workers[:1]
    assert not any(group["name"].endswith("/1") for group in open_groups())


def test_the_dispatcher_imports_neither_tune_nor_torch():
    script = "import sys, sweepfleet.orchestrator.capacity.dispatcher; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()

    assert "ray" in modules
    assert not {"ray.tune", "torch"} & set(modules)


def test_the_dispatcher_ends_by_itself_after_the_last_batch(workers):
    end_dispatcher()
    batch = BareBatch("a", shape(), 1, linger=1)
    batch.get(1)
    assert ray.util.list_named_actors(all_namespaces=True)

    batch.end()

    wait_until(lambda: not ray.util.list_named_actors(all_namespaces=True))


# Last, since a drained node does not come back.
def test_a_draining_node_gives_its_lanes_back_and_gets_no_more(start, workers):
    batch = start("a", shape(gpu=2), 99)
    batch.get(2)
    preemption = autoscaler_pb2.DrainNodeReason.Value("DRAIN_NODE_REASON_PREEMPTION")

    ray._private.worker.global_worker.gcs_client.drain_node(workers[0], preemption, "spot notice", 2**62)

    wait_until(lambda: draining_nodes() == {workers[0]})
    assert not wait_until(lambda: (grant := batch.finish()).give_back and grant).open
    assert batch.nodes() == [workers[1]]


def test_a_spot_notice_drains_the_nodes_of_this_machine_but_not_the_head(start, monkeypatch):
    # A node without a lane would end at once.
    batch = start("a", shape(), 1)
    batch.get(1)
    answers, head = [404, 500, "2100-01-01T00:02:00Z"], ray.get_runtime_context().gcs_address
    monkeypatch.setattr(spot_notice, "_POLL_SECONDS", 0)

    with instance_metadata(answers) as url:
        assert spot_notice.main([url, head]) == 0

    assert answers == []
    wait_until(lambda: draining_nodes() == set(batch.nodes()), timeout=30)

import itertools
from collections import Counter

from sweepfleet.orchestrator.capacity import Amount, HeldLane
from sweepfleet.orchestrator.capacity.admission import decide
from sweepfleet.orchestrator.capacity.ranking import STARVED, TURN
from sweepfleet.orchestrator.capacity.requests import Node, QueuedRequest
from tests.capacity.helpers import GB, kind, request, shape

SMALL, LARGE = shape(cpu=1), shape(cpu=4)
GROWS = [kind(4, maximum=10, autoscaled=True)]
numbers = itertools.count()


def node(name, cpu=4, gpu=0, memory=1000 * GB, **more):
    return Node(name, Amount(cpu, gpu, memory), **more)


def lanes(on, busy=0, idle=0, of=SMALL, **more):
    return [HeldLane(f"held-{next(numbers)}", of, on, index < busy, **more) for index in range(busy + idle)]


def ask(asker, *others, nodes):
    queue = [each if isinstance(each, QueuedRequest) else QueuedRequest(each) for each in (asker, *others)]
    return decide(queue[0].request.batch, queue, nodes, (f"new-{number}" for number in numbers))


def where(grant):
    return Counter(permit.node for permit in grant.open)


def test_a_lone_batch_gets_all_the_room():
    grant = ask(request("a", (SMALL, 99)), nodes=[node("x"), node("y")])

    assert where(grant) == {"x": 4, "y": 4}
    assert "no room" in grant.reason


def test_300_subsets_at_four_sweeps_get_four_lanes():
    grant = ask(request("a", (SMALL, 300), max_lanes=4), nodes=[node("x", 64)])

    assert len(grant.open) == 4
    assert grant.reason == "limits.sweeps allows 4 sweeps at once"


def test_lanes_pack_onto_the_nodes_in_use():
    grant = ask(
        request("a", (SMALL, 5)), request("b", held=lanes("z", busy=1)), nodes=[node("x"), node("y"), node("z")]
    )

    assert where(grant) == {"z": 3, "x": 2}
    assert grant.reason == ""


def test_lanes_without_a_gpu_keep_off_gpu_nodes_while_there_are_others():
    assert where(ask(request("a", (SMALL, 4)), nodes=[node("gpu", 4, 1), node("plain")])) == {"plain": 4}


def test_shares_are_of_resources_and_not_of_lanes():
    small, large, nodes = request("a", (SMALL, 99)), request("b", (LARGE, 99)), [node("x", 16)]

    assert (len(ask(small, large, nodes=nodes).open), len(ask(large, small, nodes=nodes).open)) == (8, 2)


def test_what_one_batch_leaves_of_its_share_goes_to_the_other():
    assert len(ask(request("a", (SMALL, 99)), request("b", (SMALL, 1)), nodes=[node("x", 8)]).open) == 7


def test_a_newcomer_gets_the_next_lane_that_finishes_and_no_running_one():
    held = lanes("x", busy=3, idle=1)

    grant = ask(
        request("a", (SMALL, 99), held=held), QueuedRequest(request("b", (SMALL, 99)), newcomer=True), nodes=[node("x")]
    )

    assert grant.give_back == {held[-1].id}
    assert not grant.open


def test_a_batch_at_its_share_keeps_its_warm_lane():
    a, b = (
        request("a", (SMALL, 99), held=lanes("x", busy=1, idle=1)),
        request("b", (SMALL, 99), held=lanes("x", busy=1)),
    )

    assert not ask(a, b, nodes=[node("x", 3)]).give_back


def test_equals_take_turns_at_a_single_lane():
    a = request("a", (SMALL, 99), held=lanes("x", idle=1))

    def yields(**queued):
        return bool(ask(a, QueuedRequest(request("b", (SMALL, 99)), **queued), nodes=[node("x", 1)]).give_back)

    assert (yields(newcomer=True), yields(waited=TURN - 1), yields(waited=TURN)) == (True, False, True)


def test_a_lane_that_was_waited_for_runs_a_sweep_before_it_is_taken():
    a = QueuedRequest(request("a", (SMALL, 99), held=lanes("x", idle=1)), served=False)

    assert not ask(a, request("b", (SMALL, 99), priority=5), nodes=[node("x", 1)]).give_back


def test_a_higher_priority_takes_everything_until_the_lower_starves():
    high, low = request("high", (SMALL, 99), priority=1), request("low", (SMALL, 99))

    assert len(ask(high, QueuedRequest(low, newcomer=True), nodes=[node("x")]).open) == 4
    assert "higher priority" in ask(low, high, nodes=[node("x")]).reason
    assert len(ask(QueuedRequest(low, waited=STARVED), high, nodes=[node("x")]).open) == 1


def test_one_node_is_emptied_for_a_large_lane_and_the_others_go_on():
    on_x, on_y = lanes("x", busy=1, idle=1), lanes("y", busy=3)
    small, large = request("small", (SMALL, 99), held=on_x + on_y), request("large", (LARGE, 1))

    grant = ask(small, large, nodes=[node("x"), node("y")])

    assert grant.give_back == {on_x[1].id}
    assert where(grant) == {"y": 1}


def test_no_node_is_emptied_for_a_lane_that_would_not_fit_it():
    small, large = request("small", (SMALL, 99), held=lanes("x", busy=1)), request("large", (LARGE, 1))

    assert where(ask(small, large, nodes=[node("x", outside=Amount(cpu=1))])) == {"x": 2}


def test_under_the_cap_a_node_of_the_wrong_kind_is_emptied_too():
    held = lanes("plain", busy=1, idle=1)
    plain, gpu = request("plain", (SMALL, 99), held=held, max_nodes=1), request("gpu", (shape(gpu=1), 1))

    grant = ask(plain, QueuedRequest(gpu, newcomer=True), nodes=[node("plain"), node("gpu", 4, 1)])

    assert (grant.give_back, grant.open) == ({held[1].id}, ())


def test_a_lane_is_replaced_for_a_larger_sweep_and_kept_for_a_smaller():
    roomy = shape(memory=8 * GB)
    held = lanes("x", idle=1)

    grant = ask(request("a", (roomy, 1), (SMALL, 9), held=held, max_lanes=1), nodes=[node("x")])
    assert ([permit.shape for permit in grant.open], grant.give_back) == ([roomy], {held[0].id})

    grant = ask(request("a", (SMALL, 1), held=lanes("x", idle=1, of=roomy)), nodes=[node("x")])
    assert not grant.open
    assert not grant.give_back


def test_halves_of_two_devices_are_not_a_whole_gpu():
    half = shape(gpu=0.5)
    split = lanes("x", busy=1, of=half, devices=(0,)) + lanes("x", busy=1, of=half, devices=(1,))

    assert not ask(request("a", (shape(gpu=1), 1)), request("b", held=split), nodes=[node("x", 8, 2)]).open


def test_as_many_nodes_are_asked_for_as_the_sweeps_fill_and_only_once():
    wanting = request("a", (SMALL, 9), types=GROWS)

    grant = ask(wanting, nodes=[])
    again = ask(wanting.after(grant), nodes=[])

    assert where(grant) == {None: 3}
    assert (again.open, again.give_back, again.reason) == ((), set(), "waiting for the autoscaler to start a node")


def test_the_smallest_cap_counts_the_held_and_awaited_nodes_of_all_batches():
    other = request("b", held=lanes("x", busy=4), max_nodes=3)

    assert where(ask(request("a", (SMALL, 99), types=GROWS, max_nodes=8), other, nodes=[node("x")])) == {None: 2}


def test_a_lower_cap_frees_the_emptiest_nodes_as_their_sweeps_end():
    held = lanes("x", busy=3, idle=1) + lanes("y", busy=1, idle=1)

    grant = ask(request("a", (SMALL, 99), held=held), request("b", max_nodes=1), nodes=[node("x"), node("y")])

    assert (grant.give_back, grant.open) == ({held[-1].id}, ())


def test_nodes_of_outside_jobs_count_against_the_autoscaler_s_maximum():
    taken = [node(str(number), outside=Amount(cpu=4)) for number in range(9)]

    assert where(ask(request("a", (SMALL, 99), types=GROWS), nodes=taken)) == {None: 1}


def test_the_smallest_type_that_holds_the_waiting_sweeps_is_asked_for():
    types = [kind(cpu, gpu, name=f"{cpu}-{gpu}", autoscaled=True) for cpu, gpu in ((4, 0), (16, 0), (64, 1))]

    def first_type(count):
        return ask(request("a", (SMALL, count), types=types), nodes=[]).open[0].node_type.name

    assert (first_type(3), first_type(50)) == ("4-0", "16-0")


def test_a_lane_stops_waiting_for_a_new_node_when_a_live_one_has_room():
    awaiting = lanes(None, busy=1, node_type=GROWS[0])

    grant = ask(request("a", held=awaiting, types=GROWS, max_lanes=1, max_nodes=1), nodes=[node("x")])

    assert (where(grant), grant.give_back) == ({"x": 1}, {awaiting[0].id})


def test_idle_lanes_on_draining_and_dead_nodes_are_taken_back():
    held = lanes("draining", busy=1, idle=1) + lanes("dead", idle=1)

    grant = ask(request("a", (SMALL, 9), held=held), nodes=[node("draining", draining=True)])

    assert (grant.give_back, grant.open) == ({held[1].id, held[2].id}, ())
    assert "drained" in grant.reason

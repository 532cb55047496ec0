from dataclasses import replace

from sweepfleet.orchestrator.capacity import Amount
from sweepfleet.orchestrator.capacity.dispatcher_state import GONE, LAG, QUIET, SHUNNED, DispatcherState
from sweepfleet.orchestrator.capacity.ray_internals import NodeReport
from tests.capacity.helpers import GB, kind, request, shape

LANE = shape(cpu=1)
TYPES = [kind(4, maximum=9, autoscaled=True)]


def report(*groups, loose_cpu=0):
    used = Amount(loose_cpu + sum(group.cpu for group in groups), 0, sum(group.memory for group in groups))
    return [NodeReport("x", Amount(4, 0, 100 * GB), used, groups)]


def state_with(*batches, earlier_lanes=()):
    """Give a state of one 4-CPU node, and each request as it stands after its first grant."""
    state = DispatcherState(0, earlier_lanes)
    state.observe(report(), 0)
    return state, *(batch.after(state.restate(batch, 0)) for batch in batches)


def opened(state, now, lane=LANE, **settings):
    return len(state.restate(request("asker", (lane, 99), **settings), now).open)


def test_a_lane_counts_once_whether_or_not_ray_reports_it_yet():
    state, _ = state_with(request("a", (LANE, 1)))

    state.observe(report(loose_cpu=1), 1)
    assert opened(state, 1) == 2

    state.observe(report(LANE.total, loose_cpu=1), 2)
    assert opened(state, 2) == 2


def test_train_s_own_group_is_not_counted_beside_its_booking():
    train = shape(cpu=1, workers_per_trial=2)
    state, _ = state_with(request("train", (train, 1)))

    state.observe(report(train.held_in_ray, Amount(cpu=2)), 1)

    assert opened(state, 1) == 2


def test_a_lane_just_given_back_is_not_taken_for_an_outside_job():
    state, _ = state_with(request("a", (LANE, 4)))
    state.leave("a", 1)

    state.observe(report(*[LANE.total] * 4), 1.5)

    assert [permit.node for permit in state.restate(request("b", (LANE, 4), types=TYPES), 2).open] == ["x"] * 4


def test_a_dead_batch_s_share_comes_back():
    state, _ = state_with(request("dead", (LANE, 99), max_nodes=1))
    state.observe(report(*[LANE.total] * 4), 1)

    state.observe(report(), GONE)
    assert opened(state, GONE) == 0

    state.observe(report(), GONE + 1)
    assert opened(state, GONE + 1) == 4


def test_a_forgotten_batch_s_groups_are_still_respected():
    state, _ = state_with(request("stopped", (LANE, 3)))

    for now in (1, GONE + 1, GONE + 1 + LAG):
        state.observe(report(*[LANE.total] * 3), now)
        assert opened(state, now, shape(cpu=1, memory=2 * GB)) == 1


def test_no_room_is_kept_for_a_batch_that_has_gone_quiet():
    state, *_ = state_with(request("a", (LANE, 4)), request("quiet", (LANE, 99)))
    state.leave("a", 0)

    assert opened(state, 1) == 2
    assert opened(state, QUIET + 1) == 4


def test_a_rebuilt_state_grants_nothing_until_every_earlier_lane_is_claimed():
    _, survivor = state_with(request("a", (LANE, 1)))
    [state] = state_with(earlier_lanes=[survivor.held[0].id])

    assert opened(state, 1) == 0
    state.restate(survivor, 2)
    assert opened(state, 2) == 3


def test_a_rebuilt_state_does_not_wait_for_ever():
    [state] = state_with(earlier_lanes=["never claimed"])

    assert opened(state, GONE) == 4


def test_a_node_on_which_ray_never_placed_a_lane_is_not_offered_again_for_a_while():
    state, batch = state_with(request("a", (LANE, 1)))
    dropped = replace(batch, held=(), wanted=((LANE, 1),))

    state.restate(batch, LAG + 1)
    assert not state.restate(dropped, LAG + 1).open

    state.restate(dropped, SHUNNED)
    state.observe(report(), LAG + 1 + SHUNNED)
    assert state.restate(dropped, LAG + 1 + SHUNNED).open


def test_a_node_that_joins_for_a_lane_sets_off_no_request_for_another():
    state = DispatcherState(0)
    batch = request("a", (LANE, 4), types=TYPES)
    batch = batch.after(state.restate(batch, 0))

    state.observe(report(LANE.placeholder_for(TYPES[0])), 1)
    before_it_notices = state.restate(batch, 1)
    after_it_notices = state.restate(replace(batch, held=(replace(batch.held[0], node="x"),)), 2)

    assert (before_it_notices.open, before_it_notices.give_back) == ((), set())
    assert [permit.node for permit in after_it_notices.open] == ["x"] * 3

from dataclasses import replace

from sweepfleet.orchestrator.capacity import Bundle
from sweepfleet.orchestrator.capacity.ledger import GONE, LAG, QUIET, SHUNNED, Ledger
from sweepfleet.orchestrator.capacity.ray_internals import NodeReport
from tests.capacity.helpers import GB, claim, kind, shape

LANE = shape(cpu=1)
TYPES = [kind(4, maximum=9, autoscaled=True)]


def report(*groups, loose_cpu=0):
    used = Bundle(loose_cpu + sum(group.cpu for group in groups), 0, sum(group.memory for group in groups))
    return [NodeReport("x", Bundle(4, 0, 100 * GB), used, groups)]


def ledger_with(*batches, earlier_lanes=()):
    """Give a ledger of one 4-CPU node, and each claim as it stands after its first grant."""
    ledger = Ledger(0, earlier_lanes)
    ledger.observe(report(), 0)
    return ledger, *(batch.after(ledger.restate(batch, 0)) for batch in batches)


def opened(ledger, now, lane=LANE, **settings):
    return len(ledger.restate(claim("asker", (lane, 99), **settings), now).open)


def test_a_lane_counts_once_whether_or_not_ray_reports_it_yet():
    ledger, _ = ledger_with(claim("a", (LANE, 1)))

    ledger.observe(report(loose_cpu=1), 1)
    assert opened(ledger, 1) == 2

    ledger.observe(report(LANE.total, loose_cpu=1), 2)
    assert opened(ledger, 2) == 2


def test_train_s_own_group_is_not_counted_beside_its_booking():
    train = shape(cpu=1, workers_per_trial=2)
    ledger, _ = ledger_with(claim("train", (train, 1)))

    ledger.observe(report(train.held_in_ray, Bundle(cpu=2)), 1)

    assert opened(ledger, 1) == 2


def test_a_lane_just_given_back_is_not_taken_for_an_outside_job():
    ledger, _ = ledger_with(claim("a", (LANE, 4)))
    ledger.leave("a", 1)

    ledger.observe(report(*[LANE.total] * 4), 1.5)

    assert [opening.node for opening in ledger.restate(claim("b", (LANE, 4), types=TYPES), 2).open] == ["x"] * 4


def test_a_dead_batch_s_share_comes_back():
    ledger, _ = ledger_with(claim("dead", (LANE, 99), max_nodes=1))
    ledger.observe(report(*[LANE.total] * 4), 1)

    ledger.observe(report(), GONE)
    assert opened(ledger, GONE) == 0

    ledger.observe(report(), GONE + 1)
    assert opened(ledger, GONE + 1) == 4


def test_a_forgotten_batch_s_groups_are_still_respected():
    ledger, _ = ledger_with(claim("stopped", (LANE, 3)))

    for now in (1, GONE + 1, GONE + 1 + LAG):
        ledger.observe(report(*[LANE.total] * 3), now)
        assert opened(ledger, now, shape(cpu=1, memory=2 * GB)) == 1


def test_no_room_is_kept_for_a_batch_that_has_gone_quiet():
    ledger, *_ = ledger_with(claim("a", (LANE, 4)), claim("quiet", (LANE, 99)))
    ledger.leave("a", 0)

    assert opened(ledger, 1) == 2
    assert opened(ledger, QUIET + 1) == 4


def test_a_rebuilt_ledger_grants_nothing_until_every_earlier_lane_is_claimed():
    _, survivor = ledger_with(claim("a", (LANE, 1)))
    [ledger] = ledger_with(earlier_lanes=[survivor.held[0].id])

    assert opened(ledger, 1) == 0
    ledger.restate(survivor, 2)
    assert opened(ledger, 2) == 3


def test_a_rebuilt_ledger_does_not_wait_for_ever():
    [ledger] = ledger_with(earlier_lanes=["never claimed"])

    assert opened(ledger, GONE) == 4


def test_a_node_on_which_ray_never_placed_a_lane_is_not_offered_again_for_a_while():
    ledger, batch = ledger_with(claim("a", (LANE, 1)))
    dropped = replace(batch, held=(), wanted=((LANE, 1),))

    ledger.restate(batch, LAG + 1)
    assert not ledger.restate(dropped, LAG + 1).open

    ledger.restate(dropped, SHUNNED)
    ledger.observe(report(), LAG + 1 + SHUNNED)
    assert ledger.restate(dropped, LAG + 1 + SHUNNED).open


def test_a_node_that_joins_for_a_lane_sets_off_no_request_for_another():
    ledger = Ledger(0)
    batch = claim("a", (LANE, 4), types=TYPES)
    batch = batch.after(ledger.restate(batch, 0))

    ledger.observe(report(LANE.scout_for(TYPES[0])), 1)
    before_it_notices = ledger.restate(batch, 1)
    after_it_notices = ledger.restate(replace(batch, held=(replace(batch.held[0], node="x"),)), 2)

    assert (before_it_notices.open, before_it_notices.give_back) == ((), set())
    assert [opening.node for opening in after_it_notices.open] == ["x"] * 3

"""Deadlines in the batch's loop. benchmarks/deadline.py plays 1,000 such nights."""

from tests.loop.deadline_simulation import START, Luck, Night, Tally, members_of, play

CALM = Luck("calm")


def test_forecasts_are_on_time_sweeps_get_the_rest_and_none_waits_for_ever():
    tally = Tally()
    for seed in range(4):
        play(seed, 20, tally)

    assert tally.nights["fit"] > 55
    assert (tally.missed, tally.nights["late"]) == ([], 0)
    assert tally.share >= 0.9
    assert len(tally.waits) > 100
    assert max(tally.waits) <= 14


def fleet_with_models(count):
    members = members_of([1] * count)
    first = Night(members, 0, CALM, nodes=1, trials=2).run()
    return members, first.state.estimates.timings


def swept(night):
    return list(dict.fromkeys(position for position, _ in night.sweeps))


def test_sweeps_follow_the_forecasts_the_new_first_then_the_worse_then_the_longest_overdue():
    members, timings = fleet_with_models(9)
    members += members_of([1] * 10)[9:]

    night = Night(members, 8, Luck("calm", worse={4}), nodes=1, deadline=10**5, timings=timings, trials=2)
    night.run()

    assert swept(night)[:2] == [9, 4]
    ranks = [night.state.subsets[position].rank for position in swept(night)]
    assert (ranks, len(set(ranks)) > 3, len(ranks)) == (sorted(ranks), True, 10)


def test_a_stream_of_new_subsets_does_not_put_a_due_sweep_off_for_ever():
    members, timings = fleet_with_models(1)
    old, got_a_lane = members[0], []
    for number in range(7, 17):
        new = members_of([1] * (3 * number + 3))[-3:]
        night = Night([old, *new], number, CALM, nodes=1, deadline=1500, timings=timings).run()
        got_a_lane.append(0 in swept(night))

    assert got_a_lane.index(True) == 7


def test_sweeps_that_no_night_is_long_enough_for_take_turns():
    members, timings = fleet_with_models(6)

    nights = [Night(members, number, CALM, nodes=1, deadline=1500, timings=timings).run() for number in range(7, 13)]

    assert all(night.batch.deferred == 6 for night in nights)
    assert {position for night in nights for position in swept(night)} == {*range(6)}


def test_a_deadline_that_cannot_be_met_is_said_at_once_and_refits_give_way_to_forecasts():
    members, timings = fleet_with_models(12)

    night = Night(members, 1, CALM, nodes=1, deadline=500, timings=timings, trials=2, retune="never")

    assert "The deadline cannot be met in full: it is in 8m 20s" in night.state.warnings[0]
    batch = night.run().batch
    assert batch.ended <= START + 500
    assert {each.forecast.state for each in batch.subsets} == {"done"}
    assert batch.counts().keys() == {"done", "not_run"}
    assert f"no time to train {batch.counts()['not_run']} subsets" in batch.warnings[-1]


def test_refits_give_way_to_the_first_trial_of_a_new_subset_that_is_last_in_line():
    members, timings = fleet_with_models(12)
    members += members_of([0.9] * 13)[12:]

    batch = Night(members, 1, CALM, nodes=1, deadline=700, timings=timings, trials=2, retune="never").run().batch

    assert {each.forecast.state for each in batch.subsets} == {"done"}


def test_a_subset_whose_rows_do_not_come_in_time_fails_alone():
    members, timings = fleet_with_models(4)
    members[0].size = 1000

    batch = Night(members, 7, CALM, nodes=1, deadline=2000, timings=timings).run().batch

    assert batch.ended <= START + 2000
    assert [each.forecast.state for each in batch.subsets] == ["failed", "done", "done", "done"]
    assert batch.has_failures

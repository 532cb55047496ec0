"""The batch's loop, without Ray. The simulation checks its rules after every event."""

import random
from collections import Counter
from dataclasses import fields

import pytest

from sweepfleet.cache.sources import SourceError
from sweepfleet.orchestrator.batch.loop import messages as m
from sweepfleet.orchestrator.batch.loop.step import step
from sweepfleet.orchestrator.capacity import Grant
from tests.loop.simulation import Odds, World

BATCHES = 1200
PARTS = 4
# The checks are simulated with forecasts, in test_serving_steps.py.
ODDS = [each.name for each in fields(Odds) if each.name not in ("rows_doubled", "custom_objects")]


def any_world(seed):
    draw = random.Random(seed)
    odds = {name: draw.choice([0, 0, 0.1, 0.4]) for name in ODDS} | {"store_fails": draw.choice([0, 0.01])}
    if draw.random() < 0.3:
        odds |= {"has_a_model": 0.9, "is_small": 0.9, "at_hand": 0.9, "swept_before": 0}
    return World(
        seed,
        draw.choice([1, 2, 3, 4, 7]),
        Odds(**odds),
        nodes=draw.randint(1, 3),
        autoscaled=draw.random() < 0.3,
        force=draw.random() < 0.2,
        sweeps=draw.choice([None, 1, 3]),
        pulls=draw.randint(1, 3),
        node_wait=60,
        fleet=draw.choice([{}, {"retune": "3d", "retune_if_worse": 0.25}, {"retune": "never"}])
        | {"final_fit": draw.random() < 0.3},
        max_nodes=draw.choice([None, None, 1]),
    )


@pytest.mark.parametrize("part", range(PARTS))
def test_whatever_goes_wrong_each_subset_ends_once_no_lane_leaks_and_no_limit_is_passed(part):
    seen = Counter()
    for seed in range(part, BATCHES, PARTS):
        try:
            seen += any_world(seed).run().seen
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise

    assert seen["a block of many"] > 5
    assert seen.keys() >= {*ODDS, "done", "unchanged", "skipped", "failed", "not_run"}


def test_a_step_changes_nothing_and_gives_the_same_answer_again():
    world = World(0, 3)
    before, event = world.progress.subsets, m.NotAtHand(0)

    assert step(world.state, event, 2) == step(world.state, event, 2)
    assert world.progress.subsets == before


def test_faults_of_the_machine_fail_no_subset_while_they_are_occasional():
    odds = Odds(lane_lost=0.1, dies_starting=0.1, displaced=0.1, never_placed=0.1, dispatcher_silent=0.1)

    assert World(0, 60, odds, nodes=3).run().progress.counts().keys() == {"done", "unchanged"}


def test_a_subset_that_always_loses_its_lane_fails_with_that_cause():
    [subset] = World(0, 1, Odds(lane_lost=1)).run().progress.subsets

    assert subset.error.summary == "Lane lost: it died (6 times in a row)"


def test_a_batch_with_nothing_to_train_asks_for_no_lane():
    world = World(0, 9, Odds(empty=1, dispatcher_silent=1)).run()

    assert (world.progress.counts(), world.seen["dispatcher_silent"]) == ({"empty": 9}, 0)


def test_300_subsets_fill_the_limit_of_lanes():
    progress = World(0, 300, Odds(at_hand=1), nodes=3, sweeps=4).run().progress
    spans = [span for lane in progress.lanes for span in lane.spans]

    assert progress.counts() == {"done": 300}
    assert max(sum(other.started <= span.started < other.ended for other in spans) for span in spans) == 4


def test_the_largest_and_the_smallest_subsets_failing_alike_stop_the_batch():
    world = World(0, 10, Odds(at_hand=1, code_fails=1), sweeps=1).run()

    assert world.progress.at_end(None, cancelled=False).counts() == {"failed": 5, "not_run": 5}
    assert "failed alike" in world.state.stopped_early
    assert world.state.error is None


@pytest.mark.parametrize(("lanes", "at_hand"), [(1, 1), (6, 1), (1, 0), (6, 0)])
def test_the_largest_subsets_failing_alike_do_not_stop_the_rest(lanes, at_hand):
    class LargeOnesFail(World):
        def _fails(self, work):
            return work.rows.memory > 10**8

    world = LargeOnesFail(0, 30, Odds(at_hand=at_hand), nodes=3, sweeps=lanes).run()

    large = sum(each.snapshot.memory > 10**8 for each in world.store)
    assert large > 5
    assert world.progress.counts() == {"failed": large, "done": 30 - large}


def test_a_source_that_is_away_breaks_the_batch_but_pulls_that_time_out_do_not():
    class TimingOut(World):
        pull_error = SourceError

    away, slow = (kind(0, 10, Odds(pull_fails=1)).run() for kind in (World, TimingOut))

    assert "could not be pulled, so the rest were not started. the warehouse" in str(away.state.error)
    assert (slow.state.error, slow.progress.counts()) == (None, {"failed": 10})


def test_small_refits_share_blocks_and_the_lanes_share_the_blocks():
    world = World(0, 300, Odds(at_hand=1, has_a_model=1, is_small=1), fleet={"retune": "never"}).run()

    small = {position for position, each in enumerate(world.store) if each.is_small}
    blocks = [[span.subsets for span in lane.spans if span.subset in small] for lane in world.progress.lanes]
    assert sum(map(sum, blocks)) == len(small) > 150
    assert sum(map(len, blocks)) < len(small) / 4
    assert sum(map(bool, blocks)) > 1


def test_lanes_that_keep_dying_as_they_start_break_the_batch():
    assert "5 lanes in a row died" in str(World(0, 1, Odds(dies_starting=1)).run().state.error)


def test_a_batch_says_so_when_an_outside_job_takes_the_room_that_it_was_granted():
    error = World(0, 1, Odds(never_placed=1), node_wait=10).run().state.error

    assert "within limits.node_wait, 10s" in str(error)
    assert "another Ray job may have taken it" in str(error)


def test_a_batch_that_waits_its_turn_behind_another_outlasts_node_wait():
    class Shared(World):
        def _grant(self, request):
            return super()._grant(request) if self.now > 100 else Grant(reason="2 batches share the room", in_line=True)

    assert Shared(0, 1, node_wait=10).run().progress.counts() == {"done": 1}


def test_lanes_that_are_starting_on_an_idle_cluster_are_the_reason_for_waiting():
    reasons = set()

    class Watched(World):
        def _check(self):
            if {lane["stage"] for lane in self.lanes.values()} == {"starting"} and not self.progress.lanes[0].ready:
                reasons.add(self.progress.waiting_for)

    Watched(0, 9, Odds(at_hand=1)).run()

    assert reasons == {"a lane is starting"}


NIGHTLY = {"retune": "never", "retune_if_worse": 0.25}


def tasks(world):
    return [stored.tasks for stored in world.store]


def test_when_a_whole_fleet_gets_worse_only_its_worst_tenth_is_swept():
    world = World(0, 20, Odds(has_a_model=1, got_worse=1), fleet=NIGHTLY).run()

    assert tasks(world) == [["refit"]] * 18 + [["refit", "sweep"]] * 2
    assert [(each.work, each.work_reason) for each in world.progress.subsets[17:19]] == [
        ("refit", "only its rows changed"),
        ("sweep", "its refit got worse"),
    ]
    [warning] = world.progress.warnings
    assert warning.startswith(f"20 refits scored worse than usual: {world.progress.subsets[19].label} (")
    assert "% worse) and 12 more. The worst 2 get a sweep tonight" in warning


def test_a_failed_refit_is_followed_by_a_sweep_and_says_so():
    world = World(0, 1, Odds(has_a_model=1, code_fails=1), fleet=NIGHTLY).run()

    assert (tasks(world), world.progress.counts()) == ([["refit", "sweep"]], {"failed": 1})
    assert "A refit failed" in world.progress.warnings[0]


def test_a_final_fit_follows_the_last_of_a_subset_s_refit_and_sweep():
    world = World(0, 2, Odds(has_a_model=1, got_worse=1), fleet=NIGHTLY | {"final_fit": True}).run()

    assert tasks(world) == [["refit", "final fit"], ["refit", "sweep", "final fit"]]


def test_damaged_records_fail_their_subsets_and_never_stop_the_batch():
    world = World(0, 8, Odds(damaged=1)).run()

    assert (world.progress.counts(), world.state.error) == ({"failed": 8}, None)
    assert "--force" in world.progress.subsets[0].error.summary

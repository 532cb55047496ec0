import itertools
import math

import pytest
from ray import tune

from sweepfleet.orchestrator.search import Observation, Space
from tests.search.sweeps import all_starts, distinct, history, run, searcher, stored

SPACE = Space({name: tune.uniform(0, 1) for name in "uvwxyz"})
PLANE = Space({"x": tune.uniform(0, 1), "y": tune.uniform(0, 1)})


def scouts(siblings, space=SPACE, **settings):
    return [each.point for each in all_starts(space, siblings, **settings) if each.origin == "scout"]


def won_at(trial, trials=20, seed=0):
    """Make a sweep down a slope, whose winner is the given trial, counted from 1."""
    sweep = history(SPACE, lambda config: config["x"], seed, trials=trials)
    best, *others = sorted(sweep, key=lambda each: each.score)
    return [*others[: trial - 1], best, *others[trial - 1 :]]


def test_scouts_follow_the_winners():
    chosen = all_starts(SPACE, [won_at(13, seed=seed) for seed in range(5)])
    assert [each.origin for each in chosen] == ["siblings"] * 5 + ["scout"] * 4


@pytest.mark.parametrize(
    ("winning_trial", "trials_then", "trials_now", "expected"),
    [(20, 20, 20, 0), (17, 20, 20, 0), (15, 20, 20, 2), (1, 20, 20, 8), (1, 5, 50, 1), (30, 50, 20, 0), (1, 50, 5, 1)],
)
def test_scouts_take_only_trials_that_siblings_had_to_spare(winning_trial, trials_then, trials_now, expected):
    assert len(scouts([won_at(winning_trial, trials_then)], trials=trials_now)) == expected


def test_patience_saves_the_spare_trials():
    assert scouts([won_at(1)], patience=10) == []


def test_scouts_go_where_the_fleet_has_not_been_and_the_trend_points():
    points = [{"x": x / 10, "y": y / 10} for x, y in itertools.product(range(4, 8), range(3, 8))]
    sweep = [Observation(point, point["x"]) for point in points]
    found = [tuple(point.values()) for point in scouts([sweep], PLANE)]

    assert all(x < 0.4 for x, _ in found[:2])
    assert min(math.dist(scout, point.values()) for scout in found for point in points) > 0.2
    assert min(itertools.starmap(math.dist, itertools.combinations(found, 2))) > 0.2


def test_fleet_finds_an_optimum_that_no_searcher_would_leave_its_hollow_for():
    def objective(config):
        return -1 if config["x"] > 0.95 else round(abs(config["x"] - 0.3), 1)

    inside = Space({"x": tune.uniform(0.1, 0.5), "y": tune.uniform(0, 1)})
    siblings = [history(inside, objective)]
    for seed in range(3):
        starts = all_starts(PLANE, siblings, seed=seed)
        siblings.insert(0, list(run(searcher(PLANE, starts=starts, trials=len(starts)), objective)))

    assert objective(all_starts(PLANE, siblings)[0].point) == -1


def test_scouts_are_new_points_of_a_mixed_space():
    space = Space({"n": tune.lograndint(1, 64), "kind": tune.choice(["a", "b", "c"]), "q": tune.quniform(0, 1, 0.25)})
    sweep = history(space, lambda config: 0)
    found = scouts([sweep], space)

    assert found
    assert all(stored(point) in space for point in found)
    assert distinct([*sweep, *(Observation(point, 0) for point in found)]) == 20 + len(found)


@pytest.mark.parametrize("source", [{"x": tune.randint(0, 15)}, {"x": tune.randn(), "y": tune.uniform(0, 1)}])
def test_exhausted_space_and_one_that_can_only_be_sampled_get_no_scouts(source):
    space = Space(source)
    assert scouts([history(space, lambda config: 0)], space) == []

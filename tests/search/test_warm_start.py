import math

import numpy as np
import pytest
from ray import tune
from ray.tune.search import Searcher

from sweepfleet.orchestrator.search import Observation, Space
from tests.search.sweeps import all_starts, history

SPACE = Space({"x": tune.uniform(0, 1), "y": tune.uniform(0, 1)})


def bowl(x, y):
    return lambda config: math.dist((config["x"], config["y"]), (x, y))


def fleet(*optima):
    return [history(SPACE, bowl(*optimum), seed) for seed, optimum in enumerate(optima)]


def winner(sweep):
    return min(sweep, key=lambda each: each.score).point


def starts(siblings, space=SPACE, **settings):
    return [each for each in all_starts(space, siblings, **settings) if each.origin != "scout"]


@pytest.mark.parametrize("search", ["ax", "optuna", "random"])
def test_own_winner_comes_first_and_then_the_siblings_winners(search):
    own, *siblings = fleet((0.9, 0.9), *[(0.2, 0.2)] * 8)
    chosen = starts(siblings, own=own, search=search)
    assert [each.origin for each in chosen] == ["own winner"] + ["siblings"] * 4
    assert chosen[0].point == winner(own)
    assert all(each.point in map(winner, siblings) for each in chosen[1:])
    assert len({each.point["x"] for each in chosen}) == 5


def test_first_start_serves_the_majority_and_the_second_the_rest():
    many, few = (0.2, 0.2), (0.2, 0.9)
    first, second, *_ = starts(fleet(few, *[many] * 9, few, few))
    assert bowl(*many)(first.point) < 0.25
    assert bowl(*few)(second.point) < 0.25


def test_latest_winners_follow_the_models_picks():
    latest = fleet((0.9, 0.1), (0.9, 0.5), (0.9, 0.9))
    chosen = starts([*latest, *fleet(*[(0.2, 0.2)] * 12, *[(0.2, 0.9)] * 8)])
    picks, rest = [each.point for each in chosen[:3]], [each.point for each in chosen[3:]]
    assert rest == [point for point in map(winner, latest) if point not in picks][:2]
    assert len(rest) == 2


def test_only_ranks_carry_over():
    siblings = fleet(*[(0.3, 0.6)] * 6)
    rescaled = [
        [Observation(each.point, -(10.0**at) * math.exp(each.score)) for each in sweep]
        for at, sweep in enumerate(siblings)
    ]
    assert starts(rescaled, mode="max") == starts(siblings)


def test_unlike_siblings_give_no_start():
    space = Space({f"x{at}": tune.uniform(0, 1) for at in range(4)})

    def sweep(seed):
        corner = np.unravel_index(seed, (2, 2, 2, 2))
        return history(space, lambda config: math.dist(config.values(), corner), seed)

    own, *siblings = [sweep(seed) for seed in range(16)]
    assert all_starts(space, siblings) == []
    assert [each.origin for each in all_starts(space, siblings, own=own)] == ["own winner"]


def test_many_siblings_whose_winners_are_no_better_than_chance_give_no_start():
    def noise(seed):
        rng = np.random.default_rng(seed)
        return history(SPACE, lambda config: rng.random(), seed)

    for first in range(0, 640, 64):
        assert all_starts(SPACE, [noise(first + at) for at in range(64)]) == []


def test_many_sweeps_of_one_trial_do_not_make_siblings_look_unlike():
    cut_short = [[Observation({"x": 0.5, "y": 0.5}, 1.0)]] * 50
    first, *_ = starts([*cut_short, *fleet(*[(0.2, 0.2)] * 6)])
    assert bowl(0.2, 0.2)(first.point) < 0.2


def test_points_outside_todays_space_are_left_out():
    narrower = Space({"x": tune.uniform(0.5, 1), "y": tune.uniform(0, 1)})
    own, *siblings = fleet(*[(0.1, 0.1)] * 4)
    chosen = starts(siblings, narrower, own=own)
    assert len(chosen) == 4
    assert all(each.point["x"] >= 0.5 for each in chosen)
    assert starts(siblings, Space({"x": tune.uniform(0, 1)})) == []


def test_choice_is_found_again_in_a_reordered_list():
    before = Space({"shape": tune.choice([(1,), (2,), (3,)])})
    after = Space({"shape": tune.choice([(4,), (3,), (2,)])})
    (start,) = starts([history(before, lambda config: config["shape"][0])], after)
    assert after.config(start.point) == {"shape": (2,)}


def test_failed_trials_are_never_starts():
    failed = [Observation({"x": 0.1, "y": 0.1}, None), Observation({"x": 0.2, "y": 0.2}, math.nan)]
    mixed = [*failed, Observation({"x": 0.9, "y": 0.9}, 5.0)]
    (start,) = starts([failed, [], mixed], own=failed)
    assert (start.point, start.origin) == ({"x": 0.9, "y": 0.9}, "siblings")


def test_winner_that_siblings_share_is_tried_once():
    (sweep,) = fleet((0.5, 0.5))
    assert [each.origin for each in starts([sweep] * 5, own=sweep)] == ["own winner"]


def test_starts_never_outnumber_the_trials():
    assert len(all_starts(SPACE, fleet(*[(0.2, 0.2)] * 6), trials=2)) == 2


def test_long_sweeps_of_many_siblings_keep_their_winners():
    siblings = [history(SPACE, bowl(0.2, 0.2), seed, trials=30) for seed in range(64)]
    assert [each.point in map(winner, siblings) for each in starts(siblings)] == [True] * 5


def test_space_that_can_only_be_sampled_gets_starts_too():
    space = Space({"x": tune.randn()})
    siblings = [history(space, lambda config: config["x"], seed) for seed in range(6)]
    assert [each.point in map(winner, siblings) for each in starts(siblings, space, search="random")] == [True] * 5


@pytest.mark.parametrize(
    ("domain", "search"), [(tune.choice, "grid"), (tune.grid_search, "random"), (tune.choice, Searcher)]
)
def test_grids_and_users_searchers_get_no_starts(domain, search):
    space = Space({"x": domain([1, 2])})
    assert all_starts(space, [history(space, lambda config: config["x"])], search=search) == []

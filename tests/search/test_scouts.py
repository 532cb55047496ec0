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


def sweep_of(origins, records="", seed=0):
    """Make a sweep with a letter for each trial. Those whose letter is in `records` beat all trials before them."""
    names = {"w": "siblings", "s": "scout", "a": "ax"}
    trials = zip(history(SPACE, lambda config: 0, seed, trials=len(origins)), origins, strict=True)
    return [
        Observation(each.point, each.point["x"] - 1 - at if at == 0 or letter in records else 1, names[letter])
        for at, (each, letter) in enumerate(trials)
    ]


def plan(origins, records="", siblings=5, **settings):
    """Give the first letter of each start's origin, with w for a winner."""
    starts = all_starts(SPACE, [sweep_of(origins, records, seed) for seed in range(siblings)], **settings)
    return "".join("s" if each.origin == "scout" else "w" for each in starts)


@pytest.mark.parametrize(
    ("trials", "expected"), [(1, "w"), (3, "wws"), (5, "wwwss"), (8, "wwwwsss"), (20, "wwwwwssssssss")]
)
def test_scouts_begin_by_the_middle_of_a_sweep(trials, expected):
    assert plan("w" * 5 + "s" * 8 + "a" * 7, trials=trials) == expected


@pytest.mark.parametrize(
    ("origins", "records", "expected"),
    [
        ("wwwwsssa", "s", "wwwwsss"),
        ("wwwwsssa", "a", "wwwww"),
        ("wwwwwaaa", "a", "wwwww"),
        ("wwwwwaaa", "w", "wwwwsss"),
        ("wwwwwsss", "", "wwwwsss"),
    ],
)
def test_scouts_get_trials_unless_the_searcher_sets_records_more_often(origins, records, expected):
    assert plan(origins, records, trials=8) == expected


@pytest.mark.parametrize(("origins", "expected"), [("w", "wwwww"), ("wws", "wwsww"), ("wwwwsssa", "wwwwsss")])
def test_long_sweep_scouts_early_if_all_before_it_were_cut_short(origins, expected):
    assert plan(origins, trials=20) == expected


def test_patience_leaves_no_trials_to_scouts():
    assert plan("wwwwsssa", "s", patience=10) == "wwwww"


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

import itertools
import math
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from ray import tune
from ray.tune.search import Searcher

from sweepfleet.orchestrator.search import Observation, Proposal, Space
from tests.search.sweeps import distinct, origins, run, searcher

ROOT = Path(__file__).parents[2]
BUILT_IN = ["ax", "optuna", "random"]
SPACE = Space(
    {
        "lr": tune.loguniform(1e-4, 1),
        "net": {"depth": tune.randint(1, 5), "shape": tune.choice([(8,), (8, 8), None]), "bias": True},
        "dropout": tune.quniform(0, 0.5, 0.1),
    }
)
LINE = Space({"x": tune.uniform(0, 1)})


def objective(config):
    return (math.log10(config["lr"]) + 3) ** 2 + config["dropout"] + (config["net"]["shape"] is None)


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize(("search", "count"), [("ax", 14), ("optuna", 50)])
def test_model_closes_in_on_the_optimum(search, count, mode):
    sign = 1 if mode == "min" else -1
    trials = run(searcher(LINE, search, mode=mode, trials=count), lambda config: sign * 1e6 * (config["x"] - 0.2) ** 2)
    assert np.median([abs(each.point["x"] - 0.2) for each in trials[count // 2 :]]) < 0.1


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("search", ["ax", "optuna"])
def test_model_goes_on_after_scores_that_are_not_finite(search, mode):
    scores = itertools.cycle([math.nan, 1, 3, math.inf, None, -math.inf])
    sweep = searcher(SPACE, search, mode=mode, trials=8)
    assert distinct(run(sweep, lambda config: next(scores))) == 8
    assert origins(sweep, 8)[5:] == [search] * 3


@pytest.mark.parametrize("score", [math.nan, None, 1.0])
@pytest.mark.parametrize("search", BUILT_IN)
def test_search_keeps_exploring_while_all_scores_are_alike(search, score):
    assert distinct(run(searcher(SPACE, search, trials=12), lambda config: score)) == 12


def test_ax_steers_away_from_where_trials_fail():
    trials = run(
        searcher(LINE, "ax", trials=12), lambda config: None if config["x"] > 0.6 else (config["x"] - 0.3) ** 2
    )
    assert sum(each.score is None for each in trials[5:]) <= 1


@pytest.mark.parametrize("search", BUILT_IN)
def test_sweep_killed_at_trial_7_goes_on_as_if_it_had_not_been(search):
    whole = run(searcher(SPACE, search, trials=10), objective)
    assert whole[:7] + run(searcher(SPACE, search, trials=10, finished=whole[:7]), objective) == whole
    assert distinct(whole) == 10
    assert all(each.point in SPACE for each in whole)


@pytest.mark.parametrize("search", BUILT_IN)
def test_sweep_killed_at_trial_7_of_20_ends_with_20_that_differ(search):
    first = run(searcher(SPACE, search), objective, limit=8)
    kept = first[:3] + first[4:]
    rest = run(searcher(SPACE, search, finished=kept), objective)
    assert len(rest) == 13
    assert distinct(kept + rest) == 20


def test_unfinished_trials_come_first_and_then_the_untried_starts():
    starts = [Proposal({"x": x}, "siblings") for x in (0.1, 0.2, 0.3)]
    unfinished = [Proposal({"x": 0.9}, "ax"), starts[1]]
    sweep = searcher(LINE, trials=5, starts=starts, finished=[Observation({"x": 0.1}, 1.0)], unfinished=unfinished)
    trials = run(sweep, lambda config: 0.0)
    assert [each.point["x"] for each in trials[:3]] == [0.9, 0.2, 0.3]
    assert origins(sweep, len(trials)) == ["ax", "siblings", "siblings", "random"]
    assert sweep.ended is None


def test_starts_take_the_place_of_sobol_points_but_not_of_the_centre():
    sweep = searcher(LINE, "ax", trials=6, starts=[Proposal({"x": x}, "siblings") for x in (0.1, 0.2, 0.3)])
    trials = run(sweep, lambda config: config["x"])
    assert origins(sweep, 6) == ["siblings"] * 3 + ["sobol"] * 2 + ["ax"]
    assert trials[3].point == {"x": 0.5}


@pytest.mark.parametrize("search", ["ax", "optuna"])
def test_parallel_trials_are_kept_apart(search):
    sweep = searcher(SPACE, search, finished=run(searcher(SPACE, trials=6), objective))
    rates = sorted(math.log10(sweep.suggest(str(number))["lr"]) for number in range(3))
    assert origins(sweep, 3) == [search] * 3
    assert rates[-1] - rates[0] > 0.05


@pytest.mark.parametrize("search", [*BUILT_IN, "grid"])
def test_finite_space_is_tried_once_over(search):
    sweep = searcher(Space({"a": tune.choice("xyz"), "b": tune.randint(0, 3), "c": tune.uniform(1, 1)}), search)
    trials = run(sweep, lambda config: config["b"])
    assert len(trials) == distinct(trials) == 9
    assert sweep.ended == "exhausted"


@pytest.mark.parametrize("space", [{}, {"epochs": 3}])
@pytest.mark.parametrize("search", [*BUILT_IN, "grid"])
def test_space_of_constants_gets_one_trial(search, space):
    sweep = searcher(Space(space), search)
    assert [sweep.suggest("0"), sweep.suggest("1")] == [space, Searcher.FINISHED]


def test_random_search_visits_the_cells_of_a_grid_evenly_across_a_resume():
    space = Space({"cell": tune.grid_search(["a", "b", "c"]), "x": tune.uniform(0, 1)})
    kept = run(searcher(space, trials=3), lambda config: 0.0)[1:]
    trials = kept + run(searcher(space, trials=6, finished=kept), lambda config: 0.0)
    assert Counter(each.point["cell"] for each in trials) == {"a": 2, "b": 2, "c": 2}


def test_each_seed_gives_its_own_trials():
    assert len({searcher(LINE, seed=seed).suggest("0")["x"] for seed in (-1, 0, 1, 2**200 + 5)}) == 4


@pytest.mark.parametrize(
    ("scores", "mode", "expected"),
    [
        ([5, 4, 4, 6, 1], "min", 4),
        ([5, 6, 4, 6, 3, 7, 7, 1], "min", 7),
        ([5, 6, 4, 6, 9], "max", 4),
        ([None, math.nan, None, 5, None, math.inf, 9], "max", 6),
    ],
)
def test_patience_ends_a_sweep_after_trials_without_gain(scores, mode, expected):
    sweep = searcher(LINE, mode=mode, patience=2)
    remaining = iter(scores)
    assert len(run(sweep, lambda config: next(remaining))) == expected
    assert sweep.ended == "patience"


def test_patience_counts_the_trials_before_a_resume():
    finished = [Observation({"x": x}, x) for x in (0.1, 0.2, 0.3)]
    assert len(run(searcher(LINE, patience=3, finished=finished), lambda config: 1.0)) == 1


def test_patience_waits_for_a_running_trial_that_may_yet_gain():
    finished = [Observation({"x": x}, x) for x in (0.1, 0.2)]
    sweep = searcher(LINE, patience=1, finished=finished, unfinished=[Proposal({"x": 0.7}, "random")])
    assert sweep.suggest("slow") == {"x": 0.7}
    assert sweep.suggest("early") is None
    sweep.on_trial_complete("slow", {"loss": 0.0})
    assert "x" in sweep.suggest("next")


@pytest.mark.parametrize("search", BUILT_IN)
def test_search_is_silent_and_leaves_the_global_generators_alone(search, capfd, recwarn):
    import torch

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    run(searcher(SPACE, search, trials=7), objective)
    assert states() == before
    assert capfd.readouterr() == ("", "")
    assert not [each for each in recwarn if not issubclass(each.category, DeprecationWarning)]


def test_default_searcher_loads_scipy_when_it_needs_it_and_never_ax_or_torch():
    script = """
import sys
from ray import tune
from sweepfleet.orchestrator.search import *
from tests.search.sweeps import history

space = Space({"x": tune.uniform(0, 1)})
check(space, search="ax", metric="loss", mode="min", scheduler="asha", stop=None, trials=9, parallel_trials=1)
preload("random")
siblings = [history(space, lambda config: config["x"]), history(space, lambda config: 1, search="ax", trials=1)]
warm_starts(space, search="ax", mode="min", trials=9, patience=None, seed=0, own=None, siblings=siblings)
print(sorted({"ax", "optuna", "scipy.optimize", "torch"} & set(sys.modules)))
history(space, lambda config: config["x"], search="ax", trials=7)
print(sorted({"ax", "optuna", "scipy.optimize", "torch"} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert (done.stdout, done.stderr) == ("[]\n['scipy.optimize']\n", "")

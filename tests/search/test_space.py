import enum
import functools
import json
import math
import os
import random
import subprocess
import sys
from collections import Counter, namedtuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray import cloudpickle, tune

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.orchestrator.search import Space, plain
from tests.search.sweeps import stored


class Colour(enum.Enum):
    RED = 1


class Opaque:
    def __init__(self, size):
        self.size = size


def values(domain, count=400):
    space = Space({"x": domain})
    return [space.sample(seed)["x"] for seed in range(count)]


def test_config_keeps_its_nesting_and_constants():
    Pair = namedtuple("Pair", "low high")
    space = {
        "net": {"layers": [tune.randint(3, 4), 8], "shape": (tune.choice(["a"]), None), "options": {}},
        "weights": {0: 1.0, 1: 5.0},
        "pair": Pair(1, tune.choice([2])),
        "model": Opaque,
    }
    config = Space(space).sample(0)
    assert config == {
        "net": {"layers": [3, 8], "shape": ("a", None), "options": {}},
        "weights": {0: 1.0, 1: 5.0},
        "pair": (1, 2),
        "model": Opaque,
    }
    assert config["pair"].high == 2


@pytest.mark.parametrize(
    "domain",
    [
        tune.randint(-2, 3),
        tune.qrandint(1, 20, 5),
        tune.qrandint(1, 4, 1),
        tune.lograndint(1, 6),
        tune.qlograndint(4, 16, 4),
        tune.quniform(-0.2, 0.4, 0.1),
        tune.qloguniform(0.25, 1, 0.25),
    ],
)
def test_discrete_ranges_give_the_same_values_as_tune(domain):
    tunes = {round(domain.sample(random_state=seed), 9) for seed in range(400)}
    ours = set(values(domain))
    assert ours == tunes
    assert {type(each) for each in ours} == {type(domain.sample(random_state=0))}


def test_a_bound_is_drawn_although_floats_divide_it_badly():
    assert max(values(tune.quniform(-0.2, 0.3, 0.1))) == 0.3


def test_integers_at_the_bounds_are_as_likely_as_the_others():
    assert min(Counter(values(tune.randint(0, 3), 900)).values()) > 250


def test_log_range_gives_each_decade_its_share():
    decades = Counter(math.floor(math.log10(each)) for each in values(tune.loguniform(1e-4, 1)))
    assert sorted(decades) == [-4, -3, -2, -1]
    assert min(decades.values()) > 70


@given(st.integers(1, 1000), st.integers(1, 1000), st.sampled_from([1e-7, 0.1, 0.3, 2, 7]), st.integers())
def test_drawn_points_lie_in_the_space_after_a_trip_through_json(first, count, step, seed):
    low, high = first * step, (first + count) * step
    space = Space(
        {
            "linear": tune.uniform(-low, high),
            "log": tune.loguniform(low, high),
            "stepped": tune.quniform(low, high, step),
            "both": tune.qloguniform(low, high, step),
            "whole": tune.lograndint(first, first + count),
        }
    )
    assert stored(space.point(space.sample(seed))) in space


def test_every_kind_of_choice_comes_back_from_its_stored_label():
    choices = [1, 1.0, True, "1", None, (1, 2), [1, 2], "(1, 2)", {"a": 1}, math.inf, "inf", np.int64(7), Colour.RED]
    choices += [Opaque, Opaque(1), Opaque(1), lambda x: x, lambda x: -x, functools.partial(max, 1), math.sin]
    space = Space({"x": tune.choice(choices)})
    labels = stored(space.describe())["x"]["values"]
    for label, choice in zip(labels, choices, strict=True):
        assert space.config({"x": label})["x"] is choice


def test_description_gives_ranges_and_choices_by_flat_name():
    space = Space({"opt": {"lr": tune.loguniform(1e-4, 1)}, "n": tune.randint(1, 5), "s": tune.choice([(8, 8), None])})
    assert space.describe() == {
        "opt/lr": {"kind": "float", "low": 1e-4, "high": 1.0, "log": True, "step": None},
        "n": {"kind": "int", "low": 1, "high": 4, "log": False, "step": 1},
        "s": {"kind": "choice", "values": ["(8, 8)", None]},
    }


def test_spaces_that_differ_have_different_descriptions():
    def scaled(factor):
        return tune.sample_from(lambda: factor * random.random())

    entries = [
        *(tune.uniform(1, 2), tune.loguniform(1, 2), tune.quniform(1, 2, 0.5), tune.randint(1, 3)),
        *(tune.choice([1, 2]), tune.grid_search([1, 2]), tune.randn(0, 1), tune.randn(0, 2), tune.qrandn(0, 1, 0.5)),
        *(scaled(1), scaled(2), tune.choice([tune.uniform(0, 1)]), tune.choice([tune.uniform(0, 2)])),
        *(1, 2, Opaque(1), Opaque(2), np.arange(5000), np.arange(5000) % 4999),
    ]
    assert len({json.dumps(Space({"x": each}).describe()) for each in entries}) == len(entries)


def test_description_is_the_same_in_another_process_and_folder(tmp_path):
    source = (
        "import json\nfrom ray import tune\nfrom sweepfleet.orchestrator.search import Space\n"
        "class Net: pass\n"
        "choices = [Net, Net(), {'a', 'b', 'c', 'd'}, lambda x: x in {'e', 'f', 'g'}, json.dumps]\n"
        "described = Space({'x': tune.choice(choices), 'y': tune.sample_from(lambda: 1), 'z': Net()}).describe()\n"
    )
    here = {"__name__": "fleet"}
    exec(source, here)
    script = tmp_path / "moved.py"
    script.write_text(f"# A comment.\n\n{source}print(json.dumps(described))")
    there = subprocess.check_output([sys.executable, script], env=os.environ | {"PYTHONHASHSEED": "1"})
    assert json.loads(there) == here["described"]


def test_pickled_space_reads_the_points_of_the_original():
    space = Space({"f": tune.choice([lambda: 1, lambda: 2]), "x": tune.uniform(0, 1)})
    point = space.draw(np.random.default_rng(0))
    assert cloudpickle.loads(cloudpickle.dumps(space)).config(point)["f"]() == space.config(point)["f"]()


def test_drawn_values_follow_from_the_point_and_see_the_other_parameters():
    space = Space(
        {
            "a": tune.randint(1, 100),
            "double": tune.sample_from(lambda config: 2 * config["a"]),
            "shape": tune.sample_from(lambda: (np.random.rand(), random.random())),
            "noise": tune.randn(),
            "optimizer": tune.choice([{"lr": tune.uniform(0, 1)}, {"lr": tune.uniform(2, 3)}]),
        }
    )
    before = random.getstate(), np.random.get_state()[1].tolist()
    config = space.config(stored(space.draw(np.random.default_rng([5]))))
    assert config == space.sample(5) != space.sample(6)
    assert config["double"] == 2 * config["a"]
    assert isinstance(config["shape"], tuple)
    assert isinstance(config["optimizer"]["lr"], float)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


@pytest.mark.parametrize(
    ("domain", "message"),
    [
        (tune.uniform(2, 1), "lower bound first"),
        (tune.loguniform(1, 1e-3), "lower bound first"),
        (tune.randint(3, 3), "leaves out its upper bound"),
        (tune.qrandint(1, 4, 5), "no multiple of 5"),
        (tune.randint(0.5, 3), "whole numbers"),
        (tune.randint("1", "3"), "finite numbers"),
        (tune.quniform(0, 1, -0.5), "step above zero"),
        (tune.choice([]), "no values"),
        (tune.grid_search([]), "no values"),
        (tune.grid_search("abc"), "must be a list"),
        (tune.grid_search([tune.uniform(0, 1)]), "nests a grid_search"),
        (tune.choice([{"a": tune.grid_search([1, 2])}]), "nests a grid_search"),
    ],
)
def test_impossible_parameter_is_refused_by_name(domain, message):
    with pytest.raises(SweepfleetError, match=f'"net/x".*{message}'):
        Space({"net": {"x": domain}})


@pytest.mark.parametrize(
    ("space", "message"),
    [([1], "must be a dict"), ({"a/b": 1, "a": {"b": 2}}, '"a/b"'), (tune.grid_search([1]), "needs a name")],
)
def test_malformed_space_is_refused(space, message):
    with pytest.raises(SweepfleetError, match=message):
        Space(space)


def test_grid_from_a_function_is_refused_by_name():
    space = Space({"a": tune.randn(), "b": tune.sample_from(lambda: tune.grid_search([1, 2, 3]))})
    # Ray 2.55 refuses it first.
    with pytest.raises(SweepfleetError, match=r""""b" returns a grid_search|'b'.* resolved to a single value"""):
        space.sample(0)
    assert set(values(tune.sample_from(lambda: tune.choice([1, 2, 3])), 40)) == {1, 2, 3}


def test_plain_config_is_strict_json():
    config = {"a": {1: np.float32(0.5)}, "b": (math.nan, np.arange(2)), "c": Opaque(3), "d": Colour.RED, "e": math.sin}
    assert stored(plain(config)) == {
        "a": {"1": 0.5},
        "b": ["nan", [0, 1]],
        "c": "Opaque(size=3)",
        "d": "Colour.RED",
        "e": "math.sin",
    }

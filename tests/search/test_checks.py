import pytest
from ray import tune
from ray.tune import schedulers
from ray.tune.search import BasicVariantGenerator, Searcher
from ray.tune.stopper import MaximumIterationStopper

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.orchestrator.search import Space, check

GRID = {"a": tune.grid_search(range(5)), "b": tune.grid_search(range(5))}


def checked(space=None, **settings):
    defaults = {
        "metric": "loss",
        "mode": "min",
        "search": "ax",
        "scheduler": None,
        "stop": None,
        "trials": 20,
        "parallel_trials": 1,
    }
    return check(Space(space or {"x": tune.uniform(0, 1)}), **defaults | settings)


def pbt():
    return schedulers.PopulationBasedTraining(hyperparam_mutations={"x": [0, 1]})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"search": "optuma"}, 'Did you mean "optuna"'),
        ({"search": None}, "must be a name or a function"),
        ({"search": Searcher()}, r"search=lambda: Searcher\("),
        ({"search": BasicVariantGenerator}, "returned BasicVariantGenerator"),
        ({"search": lambda space: None}, "must take no arguments"),
        ({"space": GRID}, 'cannot do the grid_search of "a"'),
        ({"space": {"x": tune.randn()}, "search": "optuna"}, 'cannot model "x"'),
        ({"search": "grid"}, 'cannot list the values of "x"'),
        ({"space": GRID, "search": "grid"}, "Set trials=25"),
        ({"space": GRID | {"x": tune.uniform(0, 1)}, "search": "random"}, "Set trials=25"),
        ({"space": {"x": tune.sample_from(lambda: 1 / 0)}, "search": "random"}, '"x".*ZeroDivisionError'),
        ({"scheduler": "ASHA"}, 'Did you mean "asha"'),
        ({"scheduler": schedulers.ASHAScheduler()}, "every sweep needs its own"),
        ({"scheduler": lambda: "asha"}, "returned str"),
        ({"scheduler": pbt}, "PopulationBasedTraining pauses"),
        ({"scheduler": pbt()}, "PopulationBasedTraining pauses"),
        ({"scheduler": schedulers.HyperBandScheduler}, "HyperBandScheduler pauses"),
        ({"scheduler": schedulers.HyperBandForBOHB}, "HyperBandForBOHB pauses"),
        ({"scheduler": schedulers.ResourceChangingScheduler}, "ResourceChangingScheduler pauses"),
        ({"stop": 10}, "stop must be a dict"),
        ({"stop": MaximumIterationStopper}, "an instance of tune.Stopper"),
        ({"stop": {"eval": {"loss": 1}}}, "outer/inner"),
        ({"stop": lambda result: True}, "two arguments"),
    ],
)
def test_what_cannot_work_is_refused_by_name(settings, message):
    with pytest.raises(SweepfleetError, match=message):
        checked(**settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"scheduler": "asha", "stop": {"training_iteration": 5}, "parallel_trials": 4},
        {"scheduler": schedulers.MedianStoppingRule, "stop": MaximumIterationStopper(3)},
        {"search": "random", "parallel_trials": 20, "stop": lambda trial_id, result: False},
        {"space": GRID, "search": "grid", "trials": 30},
        {"trials": 1},
    ],
)
def test_sound_settings_pass_without_a_warning(settings):
    assert checked(**settings) == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"parallel_trials": 20}, "Bayesian search learns nothing"),
        ({"search": "optuna", "parallel_trials": 32}, "Bayesian search learns nothing"),
        ({"space": {"x": tune.randint(0, 4)}}, "only 4 distinct configurations"),
        ({"search": Searcher, "metric": "loss", "mode": "min"}, "does not take the fleet's space"),
    ],
)
def test_what_will_work_badly_gets_a_warning(settings, message):
    (warning,) = checked(**settings)
    assert message in warning

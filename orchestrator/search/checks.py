"""What can be known to be wrong with a search before any cluster starts."""

import inspect
import math
import numbers
from collections.abc import Mapping

from ray.tune import Stopper
from ray.tune.schedulers import TrialScheduler
from ray.tune.search import SearchAlgorithm, Searcher

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.orchestrator.search.engine import INITIAL_TRIALS
from sweepfleet.orchestrator.search.points import Search
from sweepfleet.orchestrator.search.schedulers import Scheduler, build_scheduler, refuse_pausing
from sweepfleet.orchestrator.search.searcher import check_name
from sweepfleet.orchestrator.search.space import Space
from sweepfleet.orchestrator.search.user_engine import UserEngine


def check(
    space: Space,
    *,
    search: Search,
    scheduler: Scheduler,
    stop: object,
    trials: int,
    parallel_trials: int,
    metric: str,
    mode: str,
) -> list[str]:
    """Refuse what cannot work, and give warnings of what will work badly."""
    if isinstance(scheduler, TrialScheduler):
        refuse_pausing(scheduler)
    _check_factory("search", search)
    if scheduler is not None:
        _check_factory("scheduler", scheduler)
        build_scheduler(scheduler)
    _check_stop(stop)
    if isinstance(search, str):
        check_name(search)
        _check_space(space, search, trials)
        return _warnings(space, search, trials, parallel_trials)
    if not (engine := UserEngine(search, space, metric, mode)).took_space and space.parameters:
        return [f"{engine.name} does not take the fleet's space, so its own decides what is tried."]
    return []


def _check_factory(setting: str, given: object) -> None:
    kind = type(given).__name__
    if isinstance(given, Searcher | SearchAlgorithm | TrialScheduler):
        raise SweepfleetError(
            f"{setting} is one {kind}, but every sweep needs its own. Write {setting}=lambda: {kind}(...)."
        )
    if not isinstance(given, str) and not callable(given):
        raise SweepfleetError(f"{setting} must be a name or a function without arguments, not {kind}.")


def _check_stop(stop: object) -> None:
    if stop is None or isinstance(stop, Stopper):
        return
    if isinstance(stop, Mapping):
        for name, limit in stop.items():
            if not isinstance(name, str) or not isinstance(limit, numbers.Real):
                raise SweepfleetError(
                    f'stop has {name!r}: {limit!r}. Give a number per metric, as in {{"training_iteration": 10}}, '
                    'and write a nested metric as "outer/inner".'
                )
    elif inspect.isclass(stop) or not callable(stop):
        raise SweepfleetError(
            f"stop must be a dict, a function of (trial_id, result) or an instance of tune.Stopper, not {stop!r:.80}."
        )
    else:
        try:
            inspect.signature(stop).bind("trial_id", {})
        except TypeError:
            raise SweepfleetError("The stop function must take two arguments: (trial_id, result).") from None


def _check_space(space: Space, search: str, trials: int) -> None:
    if search in ("ax", "optuna"):
        if space.grid:
            raise SweepfleetError(
                f'search="{search}" cannot do the grid_search of "{next(iter(space.grid))}". '
                'Use tune.choice there, or search="grid" or "random".'
            )
        if space.drawn:
            raise SweepfleetError(
                f'search="{search}" cannot model "{space.drawn[0]}", which can only be sampled. '
                'Give it a bounded range or a plain choice, or use search="random".'
            )
        return
    crossed = space.parameters if search == "grid" else space.grid
    for name, parameter in crossed.items():
        if math.isinf(parameter.size):
            raise SweepfleetError(
                f'search="grid" cannot list the values of "{name}". '
                'Use tune.grid_search there, or search="random", which samples it for each cell of the grid.'
            )
    if (cells := math.prod(int(each.size) for each in crossed.values())) > trials:
        raise SweepfleetError(
            f"The grid has {cells:,} combinations, but trials is {trials}. Set trials={cells}, or shrink the grid."
        )
    if space.drawn:
        space.sample(seed=0)


def _warnings(space: Space, search: str, trials: int, parallel_trials: int) -> list[str]:
    if search != "grid" and space.size < trials:
        return [f"The space has only {space.size:.0f} distinct configurations, so sweeps end before {trials} trials."]
    if search in ("ax", "optuna") and parallel_trials >= trials > 1:
        fewer = max(1, (trials - INITIAL_TRIALS) // 3)
        return [
            f"With parallel_trials={parallel_trials} and trials={trials}, every trial starts before any has ended, "
            f"so Bayesian search learns nothing. Set parallel_trials={fewer}: sweeps still run side by side."
        ]
    return []


def never_stops(train: object, *, stop: object, scheduler: Scheduler) -> list[str]:
    """Warn of a Trainable class whose steps nothing ends."""
    if not inspect.isclass(train) or stop or scheduler not in (None, "asha"):
        return []
    methods = (each for cls in train.__mro__ if not cls.__module__.startswith("ray.") for each in vars(cls).values())
    codes = [each.__code__ for each in methods if inspect.isfunction(each)]
    if any("'done'" in repr(code.co_consts) or "DONE" in code.co_names for code in codes):
        return []
    return [
        f"Nothing stops a trial of {train.__name__}, so it would run for ever. "
        'Add stop={"training_iteration": 10} to the fleet, or have step() return {"done": True}.'
    ]

"""Tune schedulers on a lane, where a trial runs until it ends and is never paused."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from ray.tune import schedulers
from ray.tune.schedulers import TrialScheduler

from sweepfleet.base.errors import SweepfleetError, did_you_mean
from sweepfleet.base.numbers import as_number
from sweepfleet.orchestrator.search.points import build

Scheduler: TypeAlias = str | Callable[[], TrialScheduler] | None

# PB2 and HyperBandForBOHB are subclasses of these.
_PAUSING = (
    schedulers.HyperBandScheduler,
    schedulers.PopulationBasedTraining,
    schedulers.PopulationBasedTrainingReplay,
    schedulers.ResourceChangingScheduler,
)
# ASHA stops every trial at max_t, which is 100 by default. A trial's length is for train and the stop rule to say.
_NO_LAST_ITERATION = 4**15
# Infinity would make the schedulers' percentiles NaN, which stops nothing.
_WORST = 1e300
_INSTEAD = 'Use scheduler="asha", or a scheduler that only stops trials.'


def make_scheduler(scheduler: Scheduler, *, metric: str, mode: str, stop: object) -> TrialScheduler | None:
    """Make a scheduler for one sweep. It has its metric and mode, whether or not TuneConfig names them too."""
    if scheduler is None:
        return None
    inner = build_scheduler(scheduler)
    # A scheduler declines whichever of the two it was made with, and then takes neither.
    for offer in ((metric, mode), (None, mode), (metric, None), (None, None)):
        if inner.set_search_properties(*offer, stop=stop):
            break
    return _adapted(inner, mode)


def build_scheduler(scheduler: str | Callable[[], TrialScheduler]) -> TrialScheduler:
    if isinstance(scheduler, str):
        if scheduler != "asha":
            raise SweepfleetError(
                f'There is no scheduler "{scheduler}".{did_you_mean(scheduler, ["asha"])} '
                'Use "asha", or a function that returns a Tune scheduler.'
            )
        return schedulers.ASHAScheduler(max_t=_NO_LAST_ITERATION)
    built = build("scheduler", scheduler, TrialScheduler, "Return a Tune scheduler.")
    refuse_pausing(built)
    return built


def refuse_pausing(scheduler: TrialScheduler) -> None:
    if isinstance(scheduler, _PAUSING):
        raise SweepfleetError(f"{type(scheduler).__name__} pauses trials, which a lane never does. {_INSTEAD}")


def _adapted(scheduler: TrialScheduler, mode: str) -> TrialScheduler:
    """Make a scheduler see only numbers, and pause nothing."""
    decide, complete = scheduler.on_trial_result, scheduler.on_trial_complete
    metric, worst = scheduler.metric, _WORST if (getattr(scheduler, "_mode", None) or mode) == "min" else -_WORST

    def gated(result: dict[str, Any]) -> dict[str, Any]:
        """A report without a number is left out of the comparison, and one that is not finite is the worst."""
        if (number := as_number(result.get(metric))) is None:
            return {name: value for name, value in result.items() if name != metric}
        return {**result, metric: number if math.isfinite(number) else worst}

    def on_trial_result(tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if (decision := decide(tune_controller, trial, gated(result))) != TrialScheduler.PAUSE:
            return decision
        # This rule pauses a trial only to let the waiting ones catch up.
        if isinstance(scheduler, schedulers.MedianStoppingRule):
            return TrialScheduler.CONTINUE
        raise SweepfleetError(f"{type(scheduler).__name__} paused a trial, which a lane never does. {_INSTEAD}")

    def on_trial_complete(tune_controller: Any, trial: Any, result: dict[str, Any]) -> None:
        if not metric or metric in (result := gated(result)):
            complete(tune_controller, trial, result)

    vars(scheduler).update(on_trial_result=on_trial_result, on_trial_complete=on_trial_complete)
    vars(scheduler).update(set_search_properties=lambda *_, **__: True)
    return scheduler

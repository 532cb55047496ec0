"""Tune schedulers on a lane, where a trial runs until it ends and is never paused."""

from collections.abc import Callable
from typing import Any, TypeAlias

from ray.tune import schedulers
from ray.tune.schedulers import TrialScheduler

from sweepfleet.base.errors import SweepfleetError, did_you_mean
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
    return _never_pausing(inner)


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


def _never_pausing(scheduler: TrialScheduler) -> TrialScheduler:
    decide = scheduler.on_trial_result

    def on_trial_result(tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if (decision := decide(tune_controller, trial, result)) != TrialScheduler.PAUSE:
            return decision
        # This rule pauses a trial only to let the waiting ones catch up.
        if isinstance(scheduler, schedulers.MedianStoppingRule):
            return TrialScheduler.CONTINUE
        raise SweepfleetError(f"{type(scheduler).__name__} paused a trial, which a lane never does. {_INSTEAD}")

    vars(scheduler).update(on_trial_result=on_trial_result, set_search_properties=lambda *_, **__: True)
    return scheduler

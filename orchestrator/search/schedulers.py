"""Tune schedulers on a lane, where a trial runs until it ends and is never paused."""

from collections.abc import Callable
from typing import Any, TypeAlias

from ray.tune import schedulers
from ray.tune.schedulers import TrialScheduler

from sweepfleet.base.errors import SweepfleetError, did_you_mean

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
    return _NeverPausing(inner)


def build_scheduler(scheduler: str | Callable[[], TrialScheduler]) -> TrialScheduler:
    if isinstance(scheduler, str):
        if scheduler != "asha":
            raise SweepfleetError(
                f'There is no scheduler "{scheduler}".{did_you_mean(scheduler, ["asha"])} '
                'Use "asha", or a function that returns a Tune scheduler.'
            )
        return schedulers.ASHAScheduler(max_t=_NO_LAST_ITERATION)
    try:
        built: object = scheduler()
    except Exception as error:
        raise SweepfleetError(
            f"Calling scheduler raised {error!r}. It must take no arguments and return a Tune scheduler."
        ) from error
    if not isinstance(built, TrialScheduler):
        raise SweepfleetError(f"scheduler returned {type(built).__name__}. Return a Tune scheduler.")
    refuse_pausing(built)
    return built


def refuse_pausing(scheduler: TrialScheduler) -> None:
    if isinstance(scheduler, _PAUSING):
        raise SweepfleetError(f"{type(scheduler).__name__} pauses trials, which a lane never does. {_INSTEAD}")


class _NeverPausing(TrialScheduler):
    def __init__(self, inner: TrialScheduler) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._inner = inner
        self._supports_buffered_results = inner.supports_buffered_results

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        return True

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        decision = self._inner.on_trial_result(tune_controller, trial, result)
        if decision != self.PAUSE:
            return decision
        # This rule pauses a trial only to let the waiting ones catch up.
        if isinstance(self._inner, schedulers.MedianStoppingRule):
            return self.CONTINUE
        raise SweepfleetError(f"{type(self._inner).__name__} paused a trial, which a lane never does. {_INSTEAD}")

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        self._inner.on_trial_add(tune_controller, trial)

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        self._inner.on_trial_error(tune_controller, trial)

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> None:
        self._inner.on_trial_complete(tune_controller, trial, result)

    def on_trial_remove(self, tune_controller: Any, trial: Any) -> None:
        self._inner.on_trial_remove(tune_controller, trial)

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        return self._inner.choose_trial_to_run(tune_controller)

    def debug_string(self) -> str:
        return self._inner.debug_string()

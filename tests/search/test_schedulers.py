from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler, MedianStoppingRule

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.orchestrator.search import make_scheduler


@dataclass(frozen=True)
class Trial:
    trial_id: str
    status: str = "PENDING"


CONTROLLER = SimpleNamespace(get_live_trials=lambda: [Trial("waiting")])


def iterations(scheduler, loss, limit=300):
    """Run a trial with a constant loss until the scheduler stops it."""
    trial = Trial(str(loss))
    scheduler.on_trial_add(CONTROLLER, trial)
    for iteration in range(1, limit + 1):
        decision = scheduler.on_trial_result(CONTROLLER, trial, {"training_iteration": iteration, "loss": loss})
        if decision != "CONTINUE":
            assert decision == "STOP"
            break
    return iteration


def made(scheduler, mode="min"):
    return make_scheduler(scheduler, metric="loss", mode=mode, stop=None)


@pytest.mark.parametrize(("mode", "losses"), [("min", [2, 3, 1]), ("max", [2, 1, 3])])
def test_asha_stops_poor_trials_and_lets_good_ones_pass_100_iterations(mode, losses):
    scheduler = made("asha", mode)
    assert [iterations(scheduler, loss) for loss in losses] == [300, 1, 300]


def test_each_sweep_gets_a_scheduler_without_a_past():
    iterations(made("asha"), 1)
    assert iterations(made("asha"), 2) == 300


@pytest.mark.parametrize("given", [{}, {"metric": "loss"}, {"mode": "min"}, {"metric": "loss", "mode": "min"}])
def test_scheduler_gets_whichever_of_metric_and_mode_it_lacks(given):
    scheduler = made(lambda: ASHAScheduler(max_t=8, **given))
    assert scheduler.set_search_properties("loss", "min")
    assert [iterations(scheduler, loss) for loss in (1, 2)] == [8, 1]


def test_median_rule_stops_trials_but_never_pauses_them():
    scheduler = made(lambda: MedianStoppingRule("training_iteration", grace_period=2, min_samples_required=2))
    assert [iterations(scheduler, loss, limit=5) for loss in (1, 2, 3)] == [5, 5, 2]


def test_any_other_pause_is_refused_by_name():
    class Napping(FIFOScheduler):
        def on_trial_result(self, tune_controller, trial, result):
            return self.PAUSE

    with pytest.raises(SweepfleetError, match="Napping paused a trial"):
        iterations(made(Napping), 1)

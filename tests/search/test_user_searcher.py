import optuna
import pytest
from ray import tune
from ray.tune.search import ConcurrencyLimiter, Searcher
from ray.tune.search.optuna import OptunaSearch

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.orchestrator.search import Observation, Proposal, Space
from tests.search.sweeps import distinct, origins, run, searcher

pytestmark = pytest.mark.filterwarnings("ignore:Choices for a categorical")

SPACE = Space({"net": {"x": tune.uniform(0, 1), "kind": tune.choice([int, float]), "bias": True}})
LINE = Space({"x": tune.uniform(0, 9)})


class Listed(Searcher):
    """Goes through a list, and cannot be told of earlier trials."""

    def __init__(self, *configs):
        super().__init__()
        self.configs = list(configs)
        self.asked = {}
        self.heard = []

    def suggest(self, trial_id):
        self.asked[trial_id] = self.configs.pop(0) if self.configs else Searcher.FINISHED
        return self.asked[trial_id]

    def on_trial_result(self, trial_id, result):
        self.heard.append((self.asked[trial_id], result))

    def on_trial_complete(self, trial_id, result=None, error=False):
        self.heard.append((self.asked[trial_id], "error" if error else result["loss"]))


def test_stock_searcher_gets_the_space_and_gives_real_objects():
    sweep = searcher(SPACE, lambda: OptunaSearch(seed=0), trials=1)
    config = sweep.suggest("0")
    assert config["net"]["kind"] in (int, float)
    assert config["net"]["bias"] is True
    assert sweep.proposal("0").point in SPACE
    assert origins(sweep, 1) == ["OptunaSearch"]


def test_seeded_searcher_is_told_earlier_trials_and_repeats_none():
    storage = optuna.storages.InMemoryStorage()
    first = run(searcher(SPACE, lambda: OptunaSearch(seed=0), trials=3), lambda config: config["net"]["x"])
    first[1] = Observation(first[1].point, None)
    sweep = searcher(SPACE, lambda: OptunaSearch(seed=0, storage=storage), trials=6, finished=first)
    told = optuna.load_study(study_name="optuna", storage=storage).trials
    assert [each.value for each in told] == [each.score for each in first]
    assert distinct(first + run(sweep, lambda config: 0.0)) == 6
    assert sweep.warnings == []


def test_searcher_that_cannot_be_told_warns_and_is_answered_from_the_store():
    own = Listed({"x": 1.0}, {"x": 2.0}, {"x": 3.0})
    finished, unfinished = [Observation({"x": 1.0}, 10.0)], [Proposal({"x": 2.0}, "Listed")]
    sweep = searcher(LINE, lambda: own, finished=finished, unfinished=unfinished)
    assert [sweep.suggest(name) for name in "abc"] == [{"x": 2.0}, {"x": 3.0}, Searcher.FINISHED]
    sweep.on_trial_complete("a", {"loss": 20.0})
    sweep.on_trial_complete("b", error=True)
    assert own.heard == [({"x": 1.0}, 10.0), ({"x": 2.0}, 20.0), ({"x": 3.0}, "error")]
    assert sweep.ended == "exhausted"
    assert "Listed cannot be told" in sweep.warnings[0]


def test_reports_with_the_metric_reach_the_searcher():
    own = Listed({"x": 1.0})
    sweep = searcher(LINE, lambda: own)
    sweep.suggest("a")
    sweep.on_trial_result("a", {"epoch": 1})
    sweep.on_trial_result("a", {"loss": 2})
    assert own.heard == [({"x": 1.0}, {"loss": 2})]


def test_searcher_may_wait_for_a_running_trial():
    sweep = searcher(LINE, lambda: ConcurrencyLimiter(Listed({"x": 1.0}, {"x": 2.0}), 1))
    assert [sweep.suggest("a"), sweep.suggest("b")] == [{"x": 1.0}, None]
    sweep.on_trial_complete("a", {"loss": 1.0})
    assert sweep.suggest("c") == {"x": 2.0}


def test_searcher_may_bring_a_space_of_its_own():
    sweep = searcher(Space({"net": {"bias": True}}), lambda: Listed({"net": {"sizes": [4, 2]}, "lr": 0.1}))
    assert sweep.suggest("a") == {"net": {"bias": True, "sizes": [4, 2]}, "lr": 0.1}
    assert sweep.proposal("a").point == {"net/sizes": [4, 2], "lr": 0.1}


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda: Listed({}), 'no value for "x"'),
        (lambda: Listed({"x": 1.0, "f": print}), '"f", which cannot be stored'),
        (lambda: OptunaSearch({"x": tune.uniform(0, 1)}, "loss", "max"), "looks for the max of 'loss'"),
        (Searcher, "Searcher raised NotImplementedError"),
    ],
)
def test_searcher_at_fault_is_named(factory, message):
    with pytest.raises(SweepfleetError, match=message):
        searcher(LINE, factory).suggest("a")

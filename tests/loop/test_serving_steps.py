"""Promotions and forecasts in the batch's loop, without Ray, beside people."""

import random
from collections import Counter
from dataclasses import fields

import pytest

from sweepfleet.orchestrator.batch.loop import messages as m
from sweepfleet.orchestrator.batch.loop import state, waiting
from tests.loop.serving_simulation import ServingOdds, ServingWorld
from tests.loop.simulation import Odds

BATCHES = 400
PARTS = 2
PREDICTS = {"predict": lambda model, data: None}
GUARDED = {"promote": "guarded", "evaluate": lambda model, data: 0}


class CheckedWorld(ServingWorld):
    has_checks = True


def any_world(seed):
    draw = random.Random(seed)
    odds = {each.name: draw.choice([0, 0, 0, 0.1, 0.3]) for each in fields(Odds)}
    odds |= {"store_fails": draw.choice([0, 0, 0.01]), "has_a_model": 0.8, "is_small": 0.7, "at_hand": 0.7}
    fleet = PREDICTS | draw.choice([{}, GUARDED, GUARDED, {"promote": "manual"}]) | {"final_fit": draw.random() < 0.3}
    fleet |= draw.choice([{}, {"retune": "3d", "retune_if_worse": 0.25}])
    fleet |= draw.choice([{}, {"fallback": lambda data: None}])
    trains, predicts = draw.choice([(True, True), (True, True), (True, False), (False, True)])
    odds |= draw.choice([{}, {}, {}, {"rows_doubled": 0.8}])
    return draw.choice([ServingWorld, CheckedWorld, CheckedWorld])(
        seed,
        draw.choice([1, 1, 2, 6]),
        Odds(**odds),
        ServingOdds(*(draw.choice([0, 0.3]) for _ in range(3)), draw.choice([0, 0, 0.1]), draw.choice([0, 0.3])),
        trains=trains,
        predicts=predicts,
        people=draw.choice([0, 2, 4]),
        nodes=draw.randint(1, 2),
        node_wait=60,
        fleet=fleet,
    )


@pytest.mark.parametrize("part", range(PARTS))
def test_whoever_races_one_whole_model_serves_and_a_forecast_is_written_once(part):
    seen = Counter()
    for seed in range(part, BATCHES, PARTS):
        try:
            seen += any_world(seed).run().seen
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise

    assert seen.keys() >= {each.name for each in fields(ServingOdds)}
    assert seen.keys() >= {
        f"forecast {each}" for each in ("done", "fallback", "empty", "no_model", "failed", "not_run")
    }
    assert seen.keys() >= {"promoted by the batch", "promoted by hand", "rolled back", "overtaken"}
    assert seen.keys() >= {"refused for a pin", "waited at the gate", "stopped by a check", "forecast suspect"}


def forecasts(world):
    return Counter(each.forecast.state for each in world.progress.subsets)


def test_subsets_whose_training_was_given_up_are_predicted_by_their_earlier_models():
    world = ServingWorld(0, 10, Odds(at_hand=1, has_a_model=1, code_fails=1), sweeps=1, fleet=PREDICTS).run()

    assert (world.progress.counts(), forecasts(world)) == ({"failed": 5, "not_run": 5}, {"done": 10})


def test_predict_failing_alike_for_the_first_subsets_does_not_stop_the_others():
    world = ServingWorld(0, 9, Odds(has_a_model=1), ServingOdds(predict_fails=1), trains=False, fleet=PREDICTS).run()

    assert (forecasts(world), world.state.error) == ({"failed": 9}, None)


def test_lanes_wait_for_a_slow_target_so_that_forecasts_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(state, "MAX_UNWRITTEN", 3)
    monkeypatch.setattr(waiting, "MAX_BLOCK_SUBSETS", 1)
    piles = []

    class Slow(ServingWorld):
        def _answer(self, command, seconds, carry_out):
            piles.append(sum(isinstance(each, m.WriteForecast) for each in self.unanswered.values()))
            super()._answer(command, 200 if isinstance(command, m.WriteForecast) else seconds, carry_out)

        def _check_its_reason_holds(self, position, reason, doing):
            assert reason is None

    world = Slow(0, 30, Odds(at_hand=1, has_a_model=1), trains=False, fleet=PREDICTS).run()

    assert (forecasts(world), max(piles)) == ({"done": 30}, 4)


@pytest.mark.parametrize("seed", range(3))
def test_doubled_rows_stop_a_large_batch_before_all_are_pulled_and_nothing_is_published(seed):
    odds = Odds(has_a_model=1, rows_doubled=1)
    world = CheckedWorld(seed, 60, odds, pulls=1, fleet=PREDICTS)

    world.run()

    assert [each.check for each in world.progress.objections] == ["rows"]
    assert 20 <= sum(each.at_hand for each in world.store) < 30
    assert any(each.tasks for each in world.store), "Training has waited for the gate."
    assert not world.target
    assert not any(each.published for each in world.store)


def test_a_good_night_is_written_while_some_rows_are_still_to_come():
    class WithAStuckPull(CheckedWorld):
        def _answer(self, command, seconds, carry_out):
            is_stuck = isinstance(command, m.PullRows) and command.work.position == 3
            super()._answer(command, seconds, lambda: self._note(is_stuck) or carry_out())
            if is_stuck:
                _, order, answer = max(self._due, key=lambda due: due[1])
                self._due = sorted([*(due for due in self._due if due[1] != order), (3000, order, answer)])

        def _note(self, is_stuck):
            self.written_meanwhile = len(self.target) if is_stuck else getattr(self, "written_meanwhile", None)

    assert WithAStuckPull(0, 24, Odds(has_a_model=1), fleet=PREDICTS).run().written_meanwhile == 23

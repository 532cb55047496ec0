"""Promotions and forecasts in the batch's loop, without Ray, beside people."""

import random
from collections import Counter
from dataclasses import fields, replace

import pytest

from sweepfleet.orchestrator.batch.loop import messages as m
from sweepfleet.orchestrator.batch.loop import state, waiting
from sweepfleet.orchestrator.lanes.messages import VisitResult
from tests.loop.serving_simulation import BEFORE_THE_BATCH, ServingOdds, ServingWorld
from tests.loop.simulation import TICK_SECONDS, UNDER_WAY, Odds

BATCHES = 400
PARTS = 2
PREDICTS = {"predict": lambda model, data: None}
GUARDED = {"promote": "guarded", "evaluate": lambda model, data: 0}


class CheckedWorld(ServingWorld):
    has_checks = True


class HurriedWorld(CheckedWorld):
    """With a deadline a subset may be published and written twice, so other things must hold."""

    def __init__(self, seed, *more, fleet, **named):
        self.deadline = random.Random(seed).choice([0, 40, 70, 100, 200, 1000])
        super().__init__(seed, *more, fleet=fleet | ({"retune": "1d"} if seed % 3 else {}), **named)

    def _read(self, work):
        found = super()._read(work)
        is_tonights = found.winner and found.winner.attempt.split("/")[1] in ("sweep", "refit")
        return replace(found, known=found.winner, basis=found.winner.basis, refit=None) if is_tonights else found

    def _visit(self, work, stored):
        if work.until and work.until < self.now and work.run and work.run.yields_to_a_deadline:
            self.seen["out of time"] += 1
            return VisitResult(is_out_of_time=True)
        self.seen["second sweep"] += work.is_second_sweep
        return super()._visit(work, stored)

    def _check(self):
        for position, subset in enumerate(self.progress.subsets if self.trains else ()):
            assert position not in self._final or subset.state not in UNDER_WAY, "A subset that had ended goes on."
            self._final |= {} if subset.state in UNDER_WAY else {position: subset}
        assert self.state.stopping or not self.deadline or self.now < self.deadline + BEFORE_THE_BATCH + TICK_SECONDS

    def _check_end(self):
        batch = self.progress.at_end(None, cancelled=False)
        is_stopped = self.state.cancelled or self.state.error or self.state.gate.has_stopped_the_batch
        assert not self.lanes
        for position, subset in enumerate(batch.subsets):
            result, written = subset.forecast or subset, self.target.get(position, [])
            assert result.state != "not_run" or is_stopped or batch.stopped_early
            if subset.forecast and result.state in ("done", "fallback"):
                assert written[-1] == result.model
            self.seen["failed for time"] += bool(result.error and result.error.kind == "Out of time")
            self.seen["deferred"] += subset.deferred


def any_world(seed, kinds=(ServingWorld, CheckedWorld, CheckedWorld)):
    draw = random.Random(seed)
    odds = {each.name: draw.choice([0, 0, 0, 0.1, 0.3]) for each in fields(Odds)}
    odds |= {"store_fails": draw.choice([0, 0, 0.01]), "has_a_model": 0.8, "is_small": 0.7, "at_hand": 0.7}
    fleet = PREDICTS | draw.choice([{}, GUARDED, GUARDED, {"promote": "manual"}]) | {"final_fit": draw.random() < 0.3}
    fleet |= draw.choice([{}, {"retune": "3d", "retune_if_worse": 0.25}])
    fleet |= draw.choice([{}, {"fallback": lambda data: None}])
    trains, predicts = draw.choice([(True, True), (True, True), (True, False), (False, True)])
    odds |= draw.choice([{}, {}, {}, {"rows_doubled": 0.8}])
    return draw.choice(kinds)(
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


def test_whatever_goes_wrong_before_a_deadline_each_subset_has_a_result_or_has_failed():
    seen = Counter()
    for seed in range(BATCHES // 3):
        try:
            seen += any_world(seed, [HurriedWorld]).run().seen
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise

    assert seen.keys() >= {"out of time", "second sweep", "failed for time", "deferred"}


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

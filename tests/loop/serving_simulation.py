"""The simulated batch with promotions and forecasts, while people promote, pin and roll back.

Those are the product's own functions on its own records. Each pauses before every use of the store, so that anything
else may happen in between.
"""

import time
from dataclasses import dataclass, replace
from itertools import pairwise

from greenlet import getcurrent, greenlet

from sweepfleet.cache.store import StoreError
from sweepfleet.orchestrator.batch.loop import messages as m
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal import serving
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords, UnchangeableError
from sweepfleet.orchestrator.journal.models import Failure
from sweepfleet.orchestrator.journal.outcomes import ServingChangedError, SubsetUpdate, verdict_on
from sweepfleet.orchestrator.lanes.messages import Forecasted, ForecastRows
from sweepfleet.orchestrator.policy.forecast_checks import Measures
from sweepfleet.orchestrator.policy.forecasting import ToForecast, model_for
from sweepfleet.orchestrator.policy.stored import ChosenRows
from tests.loop.simulation import HEADING, World, earlier_night
from tests.support.memory_store import intercepted, memory_store

BEFORE_THE_BATCH = 12


@dataclass(frozen=True)
class ServingOdds:
    held_back: float = 0
    predict_fails: float = 0
    rows_refused: float = 0
    target_fails: float = 0
    forecast_is_empty: float = 0


def _pause(*_):
    if waiting := getcurrent().parent:
        waiting.switch()


class ServingWorld(World):
    def __init__(self, seed, subsets, odds=None, serving_odds=None, *, trains=True, predicts=True, people=0, **more):
        self.trains, self.predicts = trains, predicts
        self.records, self.serving_odds = FleetRecords(memory_store(), "demand"), serving_odds or ServingOdds()
        self.ids = [Subset({"n": position}).id for position in range(subsets)]
        self.target, self._people, self._acting = {}, people, 0
        self._judged = set()
        super().__init__(seed, subsets, odds, **more)

    def run(self):
        """People start before the batch does, and again after it."""
        self._let_people_act(BEFORE_THE_BATCH, 3 * BEFORE_THE_BATCH)
        self._later(BEFORE_THE_BATCH, lambda: "the batch starts")
        self._pass_time_until(lambda event: event == "the batch starts")
        self.records.save_batch(HEADING.model_copy(update={"updated": time.time()}))
        self.records.catch_up()
        for position, stored in enumerate(self.store):
            stored.outcome = self.records.latest(self.ids[position])
        super().run()
        self.records.save_batch(self.progress.at_end(None, cancelled=False))
        self._let_people_act(BEFORE_THE_BATCH)
        self._pass_time_until(lambda _: not self._acting)
        self._check_histories()
        return self

    def _pass_time_until(self, is_over):
        while not is_over(self._next_event()):
            pass

    # What must hold

    def _check_histories(self):
        for subset in self.ids:
            history = self.records.history(subset)
            assert self.records.latest(subset) == (history[-1] if history else None)
            for before, after in pairwise(history):
                if not before.serving or before.serving.model.id == (now := after.serving).model.id:
                    continue
                assert now.verdict.rival == before.serving.model.id, "It was judged against a model that had gone."
                if now.batch == "batch" and now.verdict.why != "it was rolled back to":
                    assert not before.serving.pinned
                    assert (rule := self.state.rules.policy.promote) != "manual"
                    assert rule == "always" or (now.model.id, before.serving.model.id) in self._judged
                    self.seen["promoted by the batch"] += 1

    def _check_end(self):
        super()._check_end()
        ran_to_its_end = not (self.state.cancelled or self.state.error)
        for position, subset in enumerate(self.progress.at_end(None, cancelled=False).subsets):
            forecast, written = subset.forecast, self.target.get(position, [])
            state = forecast.state if forecast else "not_run"
            assert state != "not_run" or not (ran_to_its_end and self.predicts)
            assert written == ([forecast.model] if state in ("done", "fallback") else [])
            self.seen[f"forecast {state}"] += 1

    # The executors

    def _execute(self, command):
        if isinstance(command, m.WriteForecast):
            self._answer(command, 2, lambda: self._write(command))
        else:
            super()._execute(command)

    def _found(self, work, *, at_hand, pull_seconds=None):
        found = super()._found(work, at_hand=at_hand, pull_seconds=pull_seconds)
        if not (self.predicts and isinstance(found, m.Found)) or work.forecast:
            return found
        rows = ChosenRows(self.store[work.position].snapshot, 1)
        return found._replace(to_forecast=ToForecast(rows, self.records.serving_model(work.subset.id)))

    def _add_to_history(self, work):
        stored, finish = self.store[work.position], work.finish
        if finish is None:
            self.records.catch_up()
            return m.Published(work.position, self.records.latest(work.subset.id))
        update = SubsetUpdate(
            work.subset, finish.status, "batch", finish.winner, finish.failure, verdict=finish.verdict
        )
        try:
            return m.Published(work.position, self.records.publish(replace(update, deferred=finish.deferred)))
        except ServingChangedError:
            stored.outcome = self.records.latest(work.subset.id)
            self.seen["overtaken"] += 1
            return m.Overtaken(work.position)

    def _task(self, work, training, run, result):
        if run.task != "evaluate":
            return super()._task(work, training, run, result)
        if self._meets_a_fault(result):
            return None
        rival = training.stored.serving
        if serves := not self._befalls("held_back"):
            self._judged.add((run.model.id, rival.model.id))
        return verdict_on(run.model, rival, serves, "it was evaluated")

    def _with_forecast(self, work, finish, result):
        if (found := work.to_forecast) is None or work.forecast or self._meets_a_fault(result):
            return result
        found = replace(found, serving=finish.winner) if finish.verdict and finish.verdict.serves else found
        if not isinstance(model := model_for(self.state.rules.policy, found, finish.winner), Failure):
            name = model and model.id
            made = ForecastRows(name, 1, b"", Measures(rows=0 if self._befalls("forecast_is_empty") else 1))
            rows = Failure.of("ValueError", "no good") if self._befalls("predict_fails") else made
            result.forecast = Forecasted(name, None, rows)
        return result

    def _write(self, command):
        position = command.work.position
        served = {each.serving.model.id for each in self.records.history(self.ids[position]) if each.serving}
        assert command.rows.model in (None, *served), "A forecast came from a model that was never published."
        assert self.state.gate.is_open or self.state.gate.has_stopped_the_batch
        assert command.rows.measures.rows or not self.has_checks, "A suspect forecast is written."
        if self._befalls("target_fails"):
            raise StoreError("the target is away")
        if self._befalls("rows_refused"):
            return m.ForecastWritten(position, "its columns differ")
        self.target.setdefault(position, []).append(command.rows.model)
        return m.ForecastWritten(position)

    # People

    def _let_people_act(self, *within):
        for seconds in within * self._people:
            self._acting += 1
            act = self.draw.choice([self._promote, self._promote, self._roll_back])
            self._later(
                self.draw.uniform(0, seconds), self._by_steps(greenlet(lambda act=act: act(self._own_records())))
            )

    def _own_records(self):
        return FleetRecords(intercepted(self.records.store, _pause), "demand")

    def _by_steps(self, acting):
        def one_step():
            try:
                acting.switch()
            except UnchangeableError as refusal:
                self.seen["refused for a pin"] += "is pinned" in str(refusal)
            if acting.dead:
                self._acting -= 1
            else:
                self._later(self.draw.choice([0, 0, 0, 0, 0, 0.1, 0.1, 2]), one_step)

        return one_step

    def _promote(self, records):
        subset = self.draw.choice(self.ids)
        models = [each.newest.id for each in records.history(subset) if each.newest]
        pin = self.draw.choice([None, None, True, False])
        serving.promote(records, subset, self.draw.choice([None, *models]), pin=pin)
        self.seen["promoted by hand"] += 1

    def _roll_back(self, records):
        serving.rollback_subset(records, self.draw.choice(self.ids))
        self.seen["rolled back"] += 1

    def _stored_subset(self, position):
        stored = super()._stored_subset(position)
        for days_ago in range(self.draw.randint(1, 4), 0, -1) if stored.outcome else ():
            self.records.publish(earlier_night(position, days_ago, self.records.latest(self.ids[position])))
        return stored

    def _befalls(self, name):
        happens = self.draw.random() < getattr(self.serving_odds, name)
        self.seen[name] += happens
        return happens

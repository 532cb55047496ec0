"""Plays a fleet's nights through the product's policy, searcher and warm starts, with neither a store nor Ray."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta

import numpy as np

from benchmarks.nights_fleets import HELD_OUT, SPACE, WINDOW, DailyRows
from sweepfleet.base.values import key_of
from sweepfleet.cache.rows.index import Snapshot
from sweepfleet.cache.store import Blob
from sweepfleet.orchestrator import search
from sweepfleet.orchestrator.fleet.definition import Fleet
from sweepfleet.orchestrator.journal.models import AttemptResult, SubsetOutcome, Trial, WinnerRecord
from sweepfleet.orchestrator.journal.nights import BatchDate, nights_after, sweeps_when_worse
from sweepfleet.orchestrator.policy.rules import Policy
from sweepfleet.orchestrator.policy.stored import Attempts, ChosenRows, StoredSubset
from sweepfleet.orchestrator.policy.training import Compare, Run, Training, decide
from sweepfleet.orchestrator.search.points import Array

# A batch takes 64, but their cost grows with the cube.
SIBLINGS = 4

_SPACE = search.Space(SPACE)
_ROWS = ChosenRows(Snapshot(digest="", rows=1, memory=0, file=Blob(path="", size=0, checksum="")), 0)
_FIRST_NIGHT = date(2026, 1, 1)
_TRIAL = {"origin": "", "reports": 1, "batch": "", "node": "", "started": 0, "ended": 0, "peak_memory": 0}


@dataclass(frozen=True)
class Replayed:
    """Each has a row for each night and a column for each subset."""

    errors: Array
    trials: Array
    swept: Array


def replay(fleet: Fleet, subsets: Sequence[DailyRows], nights: int) -> Replayed:
    """Each night's config gets a final fit on all of that night's rows, and is judged on the next day's."""
    batches, result = _Batches(fleet, subsets), Replayed(*np.zeros((3, nights, len(subsets))))
    for night in range(nights):
        for at, (winner, trials) in batches.run(night).items():
            result.errors[night, at] = subsets[at].error(winner.config, night, night + WINDOW, night + WINDOW + 1)
            result.trials[night, at], result.swept[night, at] = trials, winner.work == "sweep"
    return result


class _Batches:
    def __init__(self, fleet: Fleet, subsets: Sequence[DailyRows]) -> None:
        self._fleet, self._subsets = fleet, subsets
        self._outcomes: dict[int, SubsetOutcome] = {}
        self._sweeps: dict[int, search.PastSweep] = {}

    def run(self, night: int) -> dict[int, tuple[WinnerRecord, int]]:
        """Give each subset's winner, and the trials that it took."""
        day = _FIRST_NIGHT + timedelta(night)
        policy = Policy.of(self._fleet, "code", BatchDate(day, day))
        stored = {at: self._work(policy, at, self._read(at, night)) for at in range(len(self._subsets))}
        decisions = {at: decide(policy, each, 1) for at, each in stored.items()}
        worse = {at: each.worse_by for at, each in decisions.items() if isinstance(each, Compare)}
        worst = sorted(worse, key=lambda at: -worse[at])[: sweeps_when_worse(len(stored))]
        for at in worse:
            stored[at] = self._work(policy, at, stored[at], at in worst)
            decisions[at] = decide(policy, stored[at], 1, at in worst)
        results = {}
        for at, decision in decisions.items():
            assert not isinstance(decision, Run | Compare)
            assert decision.winner is not None
            self._publish(at, stored[at], decision.winner)
            ran = [each.result for each in (stored[at].sweep, stored[at].refit) if each and each.result]
            results[at] = decision.winner, sum(len(each.trials) for each in ran)
        return results

    def _read(self, at: int, night: int) -> StoredSubset:
        name, outcome = key_of(self._fleet.seed, at), self._outcomes.get(at)
        stored = StoredSubset(name, _ROWS, {"rows": str(night)}, Attempts(f"sweep {night}"), outcome)
        if stored.winner and self._fleet.retune:
            return replace(stored, basis=stored.winner.basis, refit=Attempts(f"refit {night}"))
        return stored

    def _publish(self, at: int, stored: StoredSubset, winner: WinnerRecord) -> None:
        nights = nights_after(stored.outcome.nights if stored.outcome else (), stored.winner, winner)
        facts = {
            "sequence": 0,
            "subset": {},
            "kinds": {},
            "error": None,
            "previous_score": None,
            "batch": "",
            "time": 0,
        }
        self._outcomes[at] = SubsetOutcome.model_validate(
            {**facts, "status": "done", "winner": winner, "nights": nights}
        )

    def _work(self, policy: Policy, at: int, stored: StoredSubset, among_worst: bool | None = None) -> StoredSubset:
        """Run what `decide` asks for, and give what the store would then hold."""
        night = (policy.date.day - _FIRST_NIGHT).days
        while isinstance(run := decide(policy, stored, 1, among_worst), Run):
            if run.task == "sweep":
                trials = self._sweep(at, night)
            else:
                assert stored.basis is not None
                trials = [self._trial(at, night, 0, stored.basis.point)]
            ending = AttemptResult(
                trials=trials, ending="trials", patience=None, batch="", time=0, run_date=policy.date.day
            )
            stored = Training(stored).after(run, ending).stored
        return stored

    def _sweep(self, at: int, night: int) -> list[Trial]:
        fleet, seed = self._fleet, int(key_of(self._fleet.seed, at, night)[:7], 16)
        own, siblings = self._sweeps.pop(at, None), list(self._sweeps.values())[::-1][:SIBLINGS]
        starts = search.warm_starts(
            _SPACE,
            search=fleet.search,
            mode="min",
            trials=fleet.trials,
            patience=None,
            seed=seed,
            own=own,
            siblings=siblings,
        )
        searcher = search.SweepSearcher(
            _SPACE,
            search=fleet.search,
            metric=fleet.metric,
            mode="min",
            seed=seed,
            trials=fleet.trials,
            patience=None,
            starts=starts,
            finished=[],
            unfinished=[],
        )
        trials = []
        for number in range(fleet.trials):
            searcher.suggest(str(number))
            trials.append(self._trial(at, night, number, searcher.proposal(str(number)).point))
            searcher.on_trial_complete(str(number), {fleet.metric: trials[-1].score})
        self._sweeps[at] = [
            search.Observation(each.point, each.score, searcher.proposal(str(each.number)).origin) for each in trials
        ]
        return trials

    def _trial(self, at: int, night: int, number: int, point: search.Point) -> Trial:
        config = _SPACE.config(point)
        score = self._subsets[at].error(config, night, night + WINDOW - HELD_OUT, night + WINDOW)
        return Trial.model_validate({**_TRIAL, "number": number, "point": point, "config": config, "score": score})

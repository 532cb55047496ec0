"""The policy for nights, with neither a store nor a cluster."""

from collections import Counter
from dataclasses import replace
from datetime import timedelta

import pytest

import sweepfleet as sf
from sweepfleet.base.values import key_of
from sweepfleet.cache.rows.index import Snapshot
from sweepfleet.cache.store import Blob
from sweepfleet.orchestrator.journal.models import Skipped, SubsetOutcome
from sweepfleet.orchestrator.journal.nights import NIGHTS_KEPT, next_sweep, nights_after, sweeps_when_worse
from sweepfleet.orchestrator.policy.stored import Attempts, ChosenRows, StoredSubset
from sweepfleet.orchestrator.policy.training import Compare, Run, decide, first_attempt
from tests.loop.simulation import FLEET, TODAY, attempt_result, policy_of

ROWS = ChosenRows(Snapshot(digest="", rows=1, memory=1, file=Blob(path="", size=1, checksum="")), 0)
REFIT = [("refit", "only its rows changed")]
REFIT_THEN_SWEEP = [*REFIT, ("sweep", "its refit got worse")]


class OneSubset:
    """A subset that was swept on its first night. Each later batch runs a day later."""

    def __init__(self, name="a", score=1, **settings):
        self.id, self.settings, self.day = key_of(name), {"retune": "never", **settings}, TODAY
        self.outcome, self.attempts, self.parts = None, {}, {"rows": "", "code": ""}
        self.final = ""
        self.first_night = self.night(score)

    def night(self, score=1, *, days=1, **more):
        self.day += timedelta(days)
        self.parts = {**self.parts, "rows": str(self.day)}
        return self.batch(score, **more)

    def batch(self, score=1, *, swept=None, among_worst=True, force=False):
        """Give each task that is run, with its reason. A sweep scores `swept`, or else as a refit does."""
        policy = policy_of(self.settings, self.parts["code"], self.day, force=force)
        first, answer, tasks = first_attempt(policy, self.stored), None, []
        while isinstance(decision := decide(policy, self.stored, first, answer), Run | Compare):
            if isinstance(decision, Compare):
                answer = among_worst
                continue
            tasks.append((decision.task, decision.reason))
            is_sweep, (folder, _, number) = decision.task == "sweep", decision.attempt.rpartition("/")
            self.final = folder if decision.task == "final fit" else self.final
            ending = attempt_result(swept or score if is_sweep else score, day=self.day)
            trials = ending.trials * (policy.trials if is_sweep else 1)
            self.attempts[folder] = int(number), ending.model_copy(update={"trials": trials})
            if is_sweep and ending.trials[0].score is None:
                return tasks
        if decision.winner != (earlier := self.stored.winner):
            nights = nights_after(self.outcome.nights if self.outcome else (), earlier, decision.winner)
            self.outcome = SubsetOutcome.model_construct(status="done", winner=decision.winner, nights=nights)
        return tasks

    def nights_swept(self, scores):
        return [at for at, score in enumerate(scores, 1) if "sweep" in dict(self.night(score))]

    @property
    def stored(self):
        def attempts(folder):
            return Attempts(folder, *self.attempts.get(folder, ()))

        stored = StoredSubset(self.id, ROWS, self.parts, attempts(f"sweep {self.parts}"), self.outcome)
        stored, winner = replace(stored, final=attempts(self.final)), stored.winner
        if winner and winner.parts == self.parts:
            return replace(stored, known=winner, basis=winner.basis)
        if winner and winner.code == self.parts["code"] and self.settings["retune"]:
            return replace(stored, basis=winner.basis, refit=attempts(f"refit {self.parts}"))
        return stored


def test_a_new_subset_is_swept_and_then_left_alone_until_something_changes():
    subset = OneSubset(retune="1d")
    subset.day += timedelta(100)

    assert subset.first_night == [("sweep", "new")]
    assert subset.batch() == []


def test_new_rows_get_one_refit_of_one_trial():
    subset = OneSubset(trials=5)

    assert subset.night() == REFIT
    assert (subset.outcome.winner.work, subset.outcome.winner.trials) == ("refit", 1)
    assert subset.batch() == []


def test_without_retune_new_rows_get_a_sweep():
    assert OneSubset(retune=None).night() == [("sweep", "rows changed")]


def test_new_code_gets_a_sweep():
    subset = OneSubset()
    subset.parts = {**subset.parts, "code": "edited"}

    assert subset.batch() == [("sweep", "code changed")]


def test_a_failed_refit_is_followed_by_a_sweep():
    assert OneSubset().night(None, swept=1) == [*REFIT, ("sweep", "its refit failed")]


def test_a_failed_sweep_is_run_again_and_not_replaced_by_a_refit():
    subset = OneSubset()
    subset.night(None, force=True)

    assert subset.batch() == [("sweep", "its last sweep failed")]


def test_a_sweep_that_has_begun_goes_on():
    subset = OneSubset()
    subset.parts = {**subset.parts, "rows": "newer"}
    subset.attempts[subset.stored.sweep.folder] = 1, None

    assert subset.batch() == [("sweep", "its sweep has begun")]


@pytest.mark.parametrize("new_rows", [False, True])
def test_a_refit_does_not_make_force_or_more_trials_do_less(new_rows):
    forced, raised = OneSubset(trials=3), OneSubset(trials=3)
    assert forced.night() == raised.night() == REFIT
    raised.settings["trials"] = 4
    run = OneSubset.night if new_rows else OneSubset.batch

    assert run(forced, force=True) == [("sweep", "--force")]
    assert run(raised) == [("sweep", "trials or patience was raised")]
    assert (forced.outcome.winner.trials, raised.outcome.winner.trials) == (3, 4)


def test_a_final_fit_follows_the_last_task_of_a_night_and_adds_no_score():
    subset, final = OneSubset(final_fit=True, retune_if_worse=0.25), ("final fit", "it has no final fit")

    assert subset.first_night == [("sweep", "new"), final]
    assert subset.night() == [*REFIT, final]
    assert subset.night(2) == [*REFIT_THEN_SWEEP, final]
    assert subset.batch() == []
    assert [night.work for night in subset.outcome.nights] == ["sweep", "refit", "sweep"]


def test_a_skipped_subset_is_tried_again_only_on_a_change_or_by_force():
    skipped = SubsetOutcome.model_construct(winner=None, skipped=Skipped(reason="too few", parts={"rows": "old"}))
    stored, policy = StoredSubset("0", ROWS, {"rows": "old"}, Attempts("sweep"), skipped), policy_of()

    assert decide(policy, stored, 1).reason == "too few"
    assert decide(policy, replace(stored, parts={"rows": "new"}), 1).task == "sweep"
    assert decide(replace(policy, force=True), stored, 1).task == "sweep"


# Due dates


@pytest.mark.parametrize("name", "abcde")
def test_refits_do_not_put_off_a_sweep(name):
    first, *later = OneSubset(name, retune="7d").nights_swept([1] * 28)

    assert first <= 7
    assert later == [first + 7, first + 14, first + 21]


def test_a_subset_whose_day_was_missed_is_swept_on_its_next_rows():
    assert OneSubset(retune="7d").night(days=7) == [("sweep", "it is due")]


def test_never_is_never_due():
    assert OneSubset(retune="never").night(days=10_000) == REFIT


@pytest.mark.parametrize("days", [1, 7, 28])
def test_due_dates_are_spread_evenly_over_the_period(days):
    waits = Counter((next_sweep(key_of(number), TODAY, days) - TODAY).days for number in range(200 * days))

    assert sorted(waits) == list(range(1, days + 1))
    assert 150 < min(waits.values()) <= max(waits.values()) < 250


def test_sweeps_are_never_more_than_the_period_apart_whenever_the_last_one_was():
    days = [TODAY + timedelta(offset) for offset in range(28)]

    assert {(next_sweep(key_of("a"), day, 28) - day).days for day in days} == set(range(1, 29))


# Getting worse


@pytest.mark.parametrize(
    ("mode", "usual", "within", "beyond"),
    [("min", 1, 1.25, 1.26), ("max", 1, 0.75, 0.74), ("max", -2, -2.5, -2.6), ("min", 0, 0, 0.1)],
)
def test_a_refit_that_is_worse_by_more_than_the_fraction_is_followed_by_a_sweep(mode, usual, within, beyond):
    subset = OneSubset(score=usual, retune_if_worse=0.25, mode=mode)
    subset.nights_swept([usual] * 9)

    assert subset.night(within) == REFIT
    assert subset.night(beyond) == REFIT_THEN_SWEEP


def test_one_lucky_night_does_not_make_the_next_look_worse():
    assert OneSubset(retune_if_worse=0.25).nights_swept([1, 1, 0.1, 1]) == []


def test_without_retune_if_worse_no_score_causes_a_sweep():
    assert OneSubset().night(100) == REFIT


def test_a_spared_subset_keeps_its_refit_and_has_its_turn_the_next_night():
    subset = OneSubset(retune_if_worse=0.25)
    subset.nights_swept([1, 1])

    assert subset.night(2, among_worst=False) == REFIT
    assert subset.batch() == []
    assert subset.night(2) == REFIT_THEN_SWEEP


def test_a_level_that_shifts_for_good_costs_one_sweep_and_another_a_week_later():
    assert OneSubset(retune_if_worse=0.25).nights_swept([1] * 9 + [1.5] * 60) == [10, 17]


def test_in_an_upheaval_every_other_night_is_swept_until_the_score_recovers_or_has_become_usual():
    assert OneSubset(retune_if_worse=0.25).nights_swept([1] * 27 + [3] * 5 + [1] * 10) == [28, 30, 32]
    assert OneSubset(retune_if_worse=0.25).nights_swept([1] * 27 + [3] * 60) == list(range(28, 42, 2))


def test_a_bad_spell_that_passes_costs_one_sweep():
    assert OneSubset(retune_if_worse=0.25).nights_swept([1] * 9 + [1.5] * 5 + [1] * 30) == [10]


@pytest.mark.parametrize(("calm", "score", "swept"), [(14, 1.65, [10]), (14, 1.7, [10, 25]), (28, 1.5, [10, 39])])
def test_a_bad_night_like_one_of_the_last_four_weeks_causes_no_sweep(calm, score, swept):
    assert OneSubset(retune_if_worse=0.25).nights_swept([1] * 9 + [1.5] + [1] * calm + [score]) == swept


def test_a_sweep_that_mends_the_score_needs_no_second_one():
    subset = OneSubset(retune_if_worse=0.25)

    assert subset.night(2, swept=1) == REFIT_THEN_SWEEP
    assert subset.nights_swept([1] * 20) == []


def test_a_subset_that_gets_worse_just_after_a_good_sweep_does_not_wait():
    subset = OneSubset(retune_if_worse=0.25)
    subset.night(force=True)

    assert subset.night(2) == REFIT_THEN_SWEEP


def test_a_tenth_of_a_batch_may_be_swept_for_getting_worse_and_at_least_one_subset():
    assert [sweeps_when_worse(size) for size in (3, 19, 20, 100)] == [1, 1, 2, 10]


def test_a_subset_s_record_of_scores_stops_growing():
    subset = OneSubset()
    subset.nights_swept(range(50))

    assert [night.score for night in subset.outcome.nights] == list(range(50))[-NIGHTS_KEPT:]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("retune", value) for value in ("soon", "1h", "", "-7d", 0, 28, True, float("nan"), float("inf"), [])),
        *(("retune_if_worse", value) for value in (0, -0.1, "25%", True, float("nan"))),
        *(("keep", value) for value in (0, -1, 2.5, "5", True)),
        ("final_fit", "yes"),
    ],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(sf.SweepfleetError, match=name):
        replace(FLEET, **{"retune": "28d", name: value})


def test_retune_if_worse_needs_retune():
    with pytest.raises(sf.SweepfleetError, match="retune_if_worse judges refits"):
        replace(FLEET, retune_if_worse=0.25)

"""Which training a subset needs next, and whether its new model serves."""

from dataclasses import dataclass
from datetime import date
from typing import Literal

from sweepfleet.base.frozen import replace
from sweepfleet.base.values import key_of
from sweepfleet.orchestrator.journal.models import (
    AttemptResult,
    Deferral,
    Failure,
    RefitBasis,
    Serving,
    Verdict,
    WinnerRecord,
    WorkKind,
    best_trial,
    commonest_error,
    improves,
)
from sweepfleet.orchestrator.journal.nights import next_sweep, worsening
from sweepfleet.orchestrator.journal.outcomes import unasked, verdict_on
from sweepfleet.orchestrator.policy.rules import Policy
from sweepfleet.orchestrator.policy.stored import NIGHTLY_PARTS, Attempts, StoredSubset, changes

TaskKind = WorkKind | Literal["final fit", "evaluate"]

_WHY_DEFERRED = {
    "new": "its first sweep was put off",
    "worse": "its refit got worse",
    "forced": "--force",
    "due": "it is due",
}


@dataclass(frozen=True)
class Run:
    """Work for a lane. A final fit takes the config of `model`, and "evaluate" judges it."""

    task: TaskKind
    attempt: str
    reason: str
    model: WinnerRecord | None = None
    is_one_trial: bool = False
    """Whether a sweep is to stop, for now, as soon as a trial has a score."""

    @property
    def yields_to_a_deadline(self) -> bool:
        """A final fit and an evaluation complete a model that is there, so their time is set aside."""
        return self.model is None

    @property
    def folder(self) -> str:
        return self.attempt.rpartition("/")[0]


@dataclass(frozen=True)
class Compare:
    """The refit is worse by this fraction. Whether a sweep follows depends on how the rest of the batch fares."""

    worse_by: float


@dataclass(frozen=True)
class Finish:
    """A new winner has a `verdict`, unless it comes from a side run or a backfill."""

    status: Literal["done", "empty", "skipped", "failed"]
    winner: WinnerRecord | None = None
    failure: Failure | None = None
    reason: str | None = None
    verdict: Verdict | None = None
    deferred: Deferral | None = None
    """The sweep that is still to follow."""
    worse_by: float | None = None
    """With a deadline no forecast waits for a Compare, so that is answered afterwards."""


@dataclass(frozen=True)
class Training:
    """Where one subset's training stands in a batch. The loop and the lane each play it forward, and so agree."""

    stored: StoredSubset
    first_attempt: int = 1
    among_worst: bool | None = None
    judged: Verdict | None = None
    defers: bool = False
    """Whether a deadline allows only the least that gives a model: a refit, or else one trial."""
    deferred: Deferral | None = None
    """The sweep that this batch has put off so far."""

    def next(self, policy: Policy) -> Run | Compare | Finish:
        stored, outcome = self.stored, self.stored.outcome
        if not stored.rows.snapshot.rows:
            return Finish("empty")
        if outcome and outcome.skipped and outcome.skipped.parts == stored.parts and not policy.force:
            return Finish("skipped", reason=outcome.skipped.reason)
        reason = self.why_sweep(policy)
        is_owed = reason is not None and not self._has_swept(policy)
        if isinstance(winner := self._winner(policy, reason), Run):
            return winner
        is_new_refit = winner.work == "refit" and not stored.known
        may_compare = is_new_refit and self.among_worst is None and not policy.is_aside(outcome)
        worse_by = _worse_by(policy, stored, winner) if may_compare else None
        if worse_by and not self.defers:
            return Compare(worse_by)
        if isinstance(model := _with_its_final_fit(policy, stored, winner), Run):
            return model
        ending = _without_a_model(policy, stored, model) or _with_its_verdict(policy, stored, model, self.judged)
        if self.defers and isinstance(ending, Finish) and ending.winner:
            return replace(ending, deferred=self._deferral(policy) if is_owed else None, worse_by=worse_by)
        return ending

    def why_sweep(self, policy: Policy) -> str | None:
        """None means that a refit will do, or the known model."""
        if reason := _why_sweep(policy, self.stored, bool(self.among_worst), self.defers):
            return reason
        if self.among_worst and self.defers:
            return _WHY_DEFERRED["worse"]
        return _WHY_DEFERRED[deferred.kind] if (deferred := self._deferred(policy)) else None

    def after(self, run: Run, value: AttemptResult | Verdict) -> "Training":
        if isinstance(value, Verdict):
            return replace(self, judged=value)
        attempts = Attempts(run.folder, int(run.attempt.rpartition("/")[2]), value)
        defers = self.defers or value.ending == "deadline"
        return replace(self, stored=with_attempts(self.stored, run, attempts), defers=defers)

    def is_packed(self, run: Run) -> bool:
        """Say whether a task is part of a small subset's refit, which leaves its files in its block's packs."""
        return self.stored.is_small and (run.model.work if run.model else run.task) == "refit"

    @property
    def _result(self) -> AttemptResult | None:
        """That of the sweep on tonight's rows, if it has a score and the batch accepts it."""
        sweep = self.stored.sweep
        return sweep.result if sweep.count >= self.first_attempt and not sweep.has_failed else None

    def _has_swept(self, policy: Policy) -> bool:
        return self._result is not None and _is_enough(len(self._result.trials), self._result, policy)

    def _swept(self, policy: Policy) -> WinnerRecord | None:
        if self._result is None:
            return None
        known, sweep = self.stored.known, self.stored.sweep
        is_known = known and (known.attempt, known.trials) == (sweep.last, len(self._result.trials))
        return known if is_known else _winner(policy, self.stored, sweep, None)

    def _winner(self, policy: Policy, reason: str | None) -> WinnerRecord | Run:
        """Give tonight's winner, or the task that comes next on the way to it. `reason` is why it needs a sweep."""
        stored, known = self.stored, self.stored.known
        if reason is None:
            return _refitted(policy, stored)
        if (swept := self._swept(policy)) and self._has_swept(policy):
            return swept
        if not self.defers:
            return Run("sweep", stored.sweep.to_run(self.first_attempt), reason)
        if swept:
            # A few trials must not displace a tuned config that does better on the same rows.
            return known if known and improves(known.score, swept.score, policy.mode) else swept
        if known or (stored.refit and not stored.refit.has_failed):
            return _refitted(policy, stored)
        return Run("sweep", stored.sweep.to_run(self.first_attempt), reason, is_one_trial=True)

    def _deferred(self, policy: Policy) -> Deferral | None:
        outcome = self.stored.outcome
        return self.deferred or (outcome.deferred if outcome and not policy.is_aside(outcome) else None)

    def _deferral(self, policy: Policy) -> Deferral:
        """A sweep that is put off again keeps its dates, and so its place in line."""
        stored, winner, day = self.stored, self.stored.winner, policy.date.day
        due_on = _due_on(policy, stored)
        deferral = self._deferred(policy) or Deferral(kind="due", due=min(due_on or day, day), put_off=day)
        if winner is None or not set(changes(winner, stored.parts)) <= set(NIGHTLY_PARTS):
            return deferral.model_copy(update={"kind": "new"})
        if deferral.kind == "due" and policy.force and not self.deferred:
            return deferral.model_copy(update={"kind": "forced"})
        if deferral.kind == "due" and self.among_worst:
            return deferral.model_copy(update={"kind": "worse"})
        return deferral


def first_attempt(policy: Policy, stored: StoredSubset) -> int:
    """The lowest attempt at a sweep that a batch accepts. Ask once, so that --force opens only one new attempt."""
    sweep, deferred = stored.sweep, stored.outcome.deferred if stored.outcome else None
    was_forced = deferred and deferred.kind == "forced" and sweep.result and sweep.result.ending != "deadline"
    return sweep.count + 1 if policy.force or was_forced else 1


def decide(
    policy: Policy, stored: StoredSubset, first: int, among_worst: bool | None = None, judged: Verdict | None = None
) -> Run | Compare | Finish:
    """`among_worst` is the batch's answer to a Compare, and `judged` what the last "evaluate" found."""
    return Training(stored, first, among_worst, judged).next(policy)


def with_attempts(stored: StoredSubset, run: Run, attempts: Attempts) -> StoredSubset:
    """Put in what has been read of a task's folder, or what the task has just left there."""
    return replace(stored, **{"final" if run.task == "final fit" else run.task: attempts})


def _why_sweep(policy: Policy, stored: StoredSubset, among_worst: bool, defers: bool) -> str | None:
    basis, refit, winner = stored.basis, stored.refit, stored.winner
    if policy.force:
        return "--force"
    if stored.sweep.has_failed:
        return "its last sweep failed"
    if (last := stored.sweep.result or basis) and last.ending == "deadline":
        return "its last sweep was cut short"
    if stored.sweep.result or (basis and not _is_enough(basis.trials, basis, policy)):
        return "trials or patience was raised"
    if stored.sweep.count:
        return "its sweep has begun"
    if stored.known:
        return None
    if winner and policy.date.is_void(winner.day):
        return f"its model is dated {winner.day}, in the future"
    if basis is None or refit is None:
        return f"{', '.join(changed)} changed" if winner and (changed := changes(winner, stored.parts)) else "new"
    if refit.has_failed:
        return "its refit failed"
    if among_worst:
        return "its refit got worse"
    is_due = (due_on := _due_on(policy, stored)) is not None and policy.date.day >= due_on
    return "it is due" if is_due and (defers or not refit.count) else None


def _due_on(policy: Policy, stored: StoredSubset) -> date | None:
    basis, days = stored.basis, policy.retune_days
    return next_sweep(stored.id, basis.swept_on, days) if basis and days is not None else None


def _refitted(policy: Policy, stored: StoredSubset) -> WinnerRecord | Run:
    if stored.known:
        return stored.known
    assert stored.refit is not None
    if stored.refit.result is None:
        return Run("refit", stored.refit.to_run(), "only its rows changed")
    return _winner(policy, stored, stored.refit, stored.basis)


def _is_enough(trials: int, sweep: AttemptResult | RefitBasis, policy: Policy) -> bool:
    if trials >= policy.trials:
        return True
    if sweep.ending == "patience":
        return policy.patience is not None and policy.patience <= (sweep.patience or 0)
    return sweep.ending not in ("trials", "deadline")


def _worse_by(policy: Policy, stored: StoredSubset, refit: WinnerRecord) -> float | None:
    if policy.retune_if_worse is None or not (outcome := stored.outcome):
        return None
    return worsening(outcome.nights, refit.score, policy.mode, policy.retune_if_worse)


def _with_its_final_fit(policy: Policy, stored: StoredSubset, winner: WinnerRecord) -> WinnerRecord | Run:
    if policy.final_fit == bool(winner.final_attempt):
        return winner
    if not policy.final_fit:
        unfitted = {"final_attempt": None, "held_out": None, "held_out_saved": None}
        return winner.before_final_fit.model_copy(update=unfitted)
    parent, _, sweep = stored.sweep.folder.rpartition("/")
    folder = f"{parent}/{sweep}-final-{key_of(winner.attempt, winner.trial)[:8]}"
    final = stored.final if stored.final and stored.final.folder == folder else Attempts(folder)
    if final.result is None or final.has_failed:
        return Run("final fit", final.to_run(), "it has no final fit", winner)
    fit = final.result.trials[0]
    model = {"checkpoint": fit.checkpoint, "saved": fit.saved, "final_attempt": final.last}
    return winner.model_copy(update={**model, "held_out": winner.checkpoint, "held_out_saved": winner.saved})


def _without_a_model(policy: Policy, stored: StoredSubset, winner: WinnerRecord) -> Finish | None:
    """A winner that has only a score must not take the place of one that can predict."""
    earlier = stored.winner
    if winner.checkpoint or policy.accept or not earlier or not earlier.checkpoint:
        return None
    if earlier.code != winner.code and "predict" not in policy.functions:
        return None
    why = (
        "the best trial saved no checkpoint, although this subset has had one before. Its earlier model stays. "
        "See that a checkpoint is saved however early the training stops, or pass --accept if none is needed."
    )
    return Finish("failed", failure=Failure.of("No model", why))


def _with_its_verdict(
    policy: Policy, stored: StoredSubset, model: WinnerRecord, judged: Verdict | None
) -> Run | Finish:
    """A model is judged once. So a batch that finds the same one again undoes no rollback."""
    serving, earlier = stored.serving, (stored.winner, stored.serving and stored.serving.model)
    if policy.is_aside(stored.outcome) or any(each and each.id == model.id for each in earlier):
        return Finish("done", model)
    if serving is None or serving.pinned or policy.promote == "always":
        verdict = unasked(serving, model)
    elif _is_its_own_first_trial(serving, model):
        verdict = verdict_on(model, serving, True, "it completes the first model's sweep")
    elif policy.promote == "manual":
        verdict = verdict_on(model, serving, False, 'promote is "manual"')
    elif policy.date.is_void(serving.model.day):
        verdict = verdict_on(model, serving, True, f"the serving model is dated {serving.model.day}, in the future")
    elif unpaired := policy.unpaired(serving.model):
        why = f"the serving model cannot be compared: both its training code and {unpaired[0]} have changed"
        verdict = verdict_on(model, serving, True, why)
    elif judged and (judged.model, judged.rival) == (model.id, serving.model.id):
        verdict = judged
    else:
        return Run("evaluate", model.attempt, "its model has not been compared with the serving one", model)
    return Finish("done", model, verdict=verdict)


def _is_its_own_first_trial(serving: Serving, model: WinnerRecord) -> bool:
    """Without a deadline the whole sweep's winner would have served unasked, as the subset's first model."""
    first = serving.model
    was_cut = first.basis is not None and first.basis.ending == "deadline"
    return was_cut and first.attempt == model.attempt and serving.before is None and serving.batch is not None


def _winner(policy: Policy, stored: StoredSubset, attempts: Attempts, basis: RefitBasis | None) -> WinnerRecord:
    """`basis` is given for a refit."""
    result = attempts.result
    assert result is not None
    trials, best = result.trials, best_trial(result.trials, policy.mode)
    assert best is not None
    assert best.score is not None
    return WinnerRecord(
        config=best.config,
        exact_config=best.exact_config,
        score=best.score,
        metrics=best.metrics,
        metric=policy.metric,
        mode=policy.mode,
        trial=best.number,
        checkpoint=best.checkpoint,
        saved=best.saved,
        attempt=attempts.last,
        trials=len(trials),
        failed_trials=sum(trial.error is not None for trial in trials),
        trial_error=error.summary if (error := commonest_error(trials)) else None,
        parts=dict(stored.parts),
        code=policy.code,
        params=result.params,
        run_date=result.run_date,
        work="refit" if basis else "sweep",
        basis=basis or RefitBasis.of(attempts.last, result, best),
        batch=result.batch,
        side=policy.no_promote,
        time=result.time,
        rows=stored.rows.snapshot.rows,
        data_bytes=stored.rows.memory,
        peak_memory=max(trial.peak_memory for trial in trials),
        trial_seconds=sum(trial.ended - trial.started for trial in trials),
    )

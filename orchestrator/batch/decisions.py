"""What to do next with a subset: a pure function of what the store holds. `plan`, `run` and the replay all call it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date
from typing import Literal

from sweepfleet.base.values import key_of
from sweepfleet.cache.snapshots import Snapshot
from sweepfleet.orchestrator.fleet.definition import Fleet, retune_days
from sweepfleet.orchestrator.records.models import (
    Conclusion,
    Failure,
    RefitBasis,
    Serving,
    SubsetOutcome,
    Verdict,
    WinnerRecord,
    WorkKind,
    best_trial,
    commonest_error,
)
from sweepfleet.orchestrator.records.nights import next_sweep, worsening
from sweepfleet.orchestrator.records.outcomes import unasked, verdict_on

TaskKind = WorkKind | Literal["final fit", "evaluate"]

# The parts of a sweep's key whose change calls only for a refit.
NIGHTLY_PARTS = ("rows", "the query's params")


@dataclass(frozen=True)
class Policy:
    """All that a decision needs to know of the batch."""

    fleet: Fleet
    code: str
    run_date: date
    force: bool = False
    no_promote: bool = False

    def is_backtest(self, serving: Serving | None) -> bool:
        """A look at the past changes neither what serves, nor due dates, nor the scores that refits are held to."""
        return self.no_promote or bool(serving and serving.model.run_date and self.run_date < serving.model.run_date)


@dataclass(frozen=True)
class ChosenRows:
    """A subset's snapshot and those of the fleet's `tables`, and the time at which they were known to be the newest."""

    snapshot: Snapshot
    as_of: float
    tables: Mapping[str, Snapshot] = field(default_factory=dict)

    @property
    def digest(self) -> str:
        tables = {name: table.digest for name, table in self.tables.items()}
        return key_of(self.snapshot.digest, tables) if tables else self.snapshot.digest

    @property
    def memory(self) -> int:
        return self.snapshot.memory + sum(table.memory for table in self.tables.values())


@dataclass(frozen=True)
class Attempts:
    """The attempts at one sweep, refit or final fit. `conclusion` is the last one's, and `final` its winner's."""

    folder: str
    count: int = 0
    conclusion: Conclusion | None = None
    final: "Attempts | None" = None

    @property
    def last(self) -> str:
        return f"{self.folder}/{self.count}"

    @property
    def has_failed(self) -> bool:
        return self.conclusion is not None and all(trial.score is None for trial in self.conclusion.trials)

    def to_run(self, first: int = 1) -> str:
        """Give the attempt that goes on, or a new one if the last has failed."""
        return f"{self.folder}/{max(self.count + self.has_failed, first)}"


@dataclass(frozen=True)
class StoredSubset:
    """What the store holds of a subset on these rows. It has a `basis` and a `refit` only if it may be refitted."""

    id: str
    rows: ChosenRows
    parts: Mapping[str, str]
    sweep: Attempts
    outcome: SubsetOutcome | None = None
    basis: RefitBasis | None = None
    refit: Attempts | None = None
    held_elsewhere: bool = False

    @property
    def winner(self) -> WinnerRecord | None:
        return self.outcome.winner if self.outcome else None

    @property
    def serving(self) -> Serving | None:
        return self.outcome.serving if self.outcome else None


@dataclass(frozen=True)
class ToForecast:
    """The rows that a subset's forecast is made from, and the model that serves it."""

    rows: ChosenRows
    model: WinnerRecord | None


@dataclass(frozen=True)
class Run:
    """A task for a lane. A final fit takes the config of `model`, and "evaluate" judges it."""

    task: TaskKind
    attempt: str
    reason: str
    model: WinnerRecord | None = None


@dataclass(frozen=True)
class Compare:
    """The refit is worse by this fraction. Whether a sweep follows depends on how the rest of the batch fares."""

    worse_by: float


@dataclass(frozen=True)
class Finish:
    """A new winner has a `verdict`, unless it is a backtest's."""

    status: Literal["done", "empty", "skipped", "failed"]
    winner: WinnerRecord | None = None
    failure: Failure | None = None
    reason: str | None = None
    verdict: Verdict | None = None


def first_attempt(policy: Policy, stored: StoredSubset) -> int:
    """The lowest attempt at a sweep that a batch accepts. Ask once, so that --force opens only one new attempt."""
    return stored.sweep.count + 1 if policy.force else 1


def decide(
    policy: Policy, stored: StoredSubset, first: int, among_worst: bool | None = None, judged: Verdict | None = None
) -> Run | Compare | Finish:
    """`among_worst` is the batch's answer to a Compare, and `judged` what its last "evaluate" task found."""
    fleet, outcome = policy.fleet, stored.outcome
    if not stored.rows.snapshot.rows:
        return Finish("empty")
    if outcome and outcome.skipped and outcome.skipped.parts == stored.parts and not policy.force:
        return Finish("skipped", reason=outcome.skipped.reason)

    if reason := _why_sweep(policy, stored, bool(among_worst)):
        attempts, found = stored.sweep, stored.sweep.conclusion
        if (
            attempts.count < first
            or not found
            or attempts.has_failed
            or not _is_enough(len(found.trials), found, fleet)
        ):
            return Run("sweep", attempts.to_run(first), reason)
        winner = _winner(policy, stored, attempts, None)
    else:
        assert stored.refit is not None
        if (attempts := stored.refit).conclusion is None:
            return Run("refit", attempts.to_run(), "only its rows changed")
        winner = _winner(policy, stored, attempts, stored.basis)
        may_compare = among_worst is None and not policy.is_backtest(stored.serving)
        if may_compare and (worse_by := _worse_by(fleet, stored, winner)):
            return Compare(worse_by)
    match decision := _with_its_model(fleet, stored, winner, attempts.final):
        case Finish(winner=WinnerRecord() as model):
            return _with_its_verdict(policy, stored, model, judged)
    return decision


def changes(winner: WinnerRecord, parts: Mapping[str, str]) -> list[str]:
    """Name the parts that differ from the winner's. The code of the first release could not read params."""
    ignored = ("params", NIGHTLY_PARTS[1]) if winner.params is None else ()
    return [
        name for name in {**parts, **winner.parts} if parts.get(name) != winner.parts.get(name) and name not in ignored
    ]


def _why_sweep(policy: Policy, stored: StoredSubset, among_worst: bool) -> str | None:
    """None means a refit."""
    fleet, basis, refit = policy.fleet, stored.basis, stored.refit
    changed = stored.winner and ", ".join(changes(stored.winner, stored.parts))
    if policy.force:
        return "--force"
    if stored.sweep.has_failed:
        return "its last sweep failed"
    if stored.sweep.conclusion or (basis and not _is_enough(basis.trials, basis, fleet)):
        return "trials or patience was raised"
    if stored.sweep.count:
        return "its sweep has begun"
    if basis is None or refit is None:
        return f"{changed} changed" if changed else "new"
    if refit.has_failed:
        return "its refit failed"
    if among_worst:
        return "its refit got worse"
    days = retune_days(fleet)
    is_due = days is not None and policy.run_date >= next_sweep(stored.id, basis.swept_on, days)
    return "it is due" if is_due and not refit.count else None


def _is_enough(trials: int, sweep: Conclusion | RefitBasis, fleet: Fleet) -> bool:
    if trials >= fleet.trials:
        return True
    if sweep.ending == "patience":
        return fleet.patience is not None and fleet.patience <= (sweep.patience or 0)
    return sweep.ending != "trials"


def _worse_by(fleet: Fleet, stored: StoredSubset, refit: WinnerRecord) -> float | None:
    """A refit that has been published was judged then."""
    outcome, earlier = stored.outcome, stored.winner
    if fleet.retune_if_worse is None or not outcome or not earlier or earlier.attempt == refit.attempt:
        return None
    return worsening(outcome.nights or [earlier.night], refit.score, fleet.mode, fleet.retune_if_worse)


def _with_its_model(fleet: Fleet, stored: StoredSubset, winner: WinnerRecord, final: Attempts | None) -> Run | Finish:
    if fleet.final_fit:
        assert final is not None
        if final.conclusion is None or final.has_failed:
            return Run("final fit", final.to_run(), "it has no final fit", winner)
        fit = final.conclusion.trials[0]
        model = {"checkpoint": fit.checkpoint, "saved": fit.saved, "final_attempt": final.last}
        winner = winner.model_copy(update={**model, "held_out": winner.checkpoint, "held_out_saved": winner.saved})
    earlier = stored.winner
    if winner.checkpoint is None and earlier and earlier.checkpoint and earlier.code == winner.code:
        why = (
            "the best trial saved no checkpoint, although this code has given a model before. That model stays. "
            "See that a checkpoint is saved however early the training stops."
        )
        return Finish("failed", failure=Failure.of("No model", why))
    return Finish("done", winner)


def _with_its_verdict(
    policy: Policy, stored: StoredSubset, model: WinnerRecord, judged: Verdict | None
) -> Run | Finish:
    """A model is judged once. So a batch that finds the same one again undoes no rollback."""
    serving, known = stored.serving, (stored.winner, stored.serving and stored.serving.model)
    if policy.is_backtest(serving) or any(each and each.id == model.id for each in known):
        return Finish("done", model)
    if serving is None or serving.pinned or policy.fleet.promote == "always":
        return Finish("done", model, verdict=unasked(serving, model))
    if policy.fleet.promote == "manual":
        return Finish("done", model, verdict=verdict_on(model, serving, False, 'promote is "manual"'))
    if judged and (judged.model, judged.rival) == (model.id, serving.model.id):
        return Finish("done", model, verdict=judged)
    return Run("evaluate", model.attempt, "its model has not been compared with the serving one", model)


def _winner(policy: Policy, stored: StoredSubset, attempts: Attempts, basis: RefitBasis | None) -> WinnerRecord:
    """`basis` is given for a refit."""
    fleet, conclusion, snapshot = policy.fleet, attempts.conclusion, stored.rows.snapshot
    assert conclusion is not None
    trials, best = conclusion.trials, best_trial(conclusion.trials, fleet.mode)
    assert best is not None
    assert best.score is not None
    return WinnerRecord(
        config=best.config,
        exact_config=best.exact_config,
        score=best.score,
        metrics=best.metrics,
        metric=fleet.metric,
        mode=fleet.mode,
        trial=best.number,
        checkpoint=best.checkpoint,
        saved=best.saved,
        attempt=attempts.last,
        trials=len(trials),
        failed_trials=sum(trial.error is not None for trial in trials),
        trial_error=error.summary if (error := commonest_error(trials)) else None,
        parts=dict(stored.parts),
        code=policy.code,
        params=conclusion.params,
        run_date=conclusion.run_date,
        work="refit" if basis else "sweep",
        basis=basis or RefitBasis.of(attempts.last, conclusion, best),
        batch=conclusion.batch,
        time=conclusion.time,
        rows=snapshot.rows,
        data_bytes=stored.rows.memory,
        peak_memory=max(trial.peak_memory for trial in trials),
        trial_seconds=sum(trial.ended - trial.started for trial in trials),
    )

"""What to do with a subset: a pure function of what the store holds. `plan` and `run` both call it."""

from dataclasses import dataclass

from sweepfleet.cache.snapshots import Snapshot
from sweepfleet.orchestrator.fleet.definition import Fleet
from sweepfleet.orchestrator.fleet.identity import Identity
from sweepfleet.orchestrator.records.models import Conclusion, WinnerRecord, best_trial, commonest_error


@dataclass(frozen=True)
class ChosenRows:
    """A subset's snapshot, and the time at which it was known to be the newest."""

    snapshot: Snapshot
    as_of: float


@dataclass(frozen=True)
class StoredSweep:
    """What the store holds of the sweep on these rows. `conclusion` is that of the last attempt."""

    rows: ChosenRows
    folder: str
    attempts: int = 0
    conclusion: Conclusion | None = None
    held_elsewhere: bool = False


@dataclass(frozen=True)
class Decision:
    """`settled` is the attempt's conclusion if nothing is left to run."""

    attempt: int
    settled: Conclusion | None = None


def first_attempt(stored: StoredSweep, *, force: bool) -> int:
    """The lowest attempt that a batch accepts. Ask once, so that --force opens only one new attempt."""
    return stored.attempts + 1 if force else 1


def decide(fleet: Fleet, stored: StoredSweep, first: int) -> Decision:
    conclusion = stored.conclusion
    if conclusion is None or stored.attempts < first:
        return Decision(max(stored.attempts, first))
    if best_trial(conclusion.trials, fleet.mode) is None:
        return Decision(stored.attempts + 1)
    return Decision(stored.attempts, conclusion if _is_enough(conclusion, fleet) else None)


def winner_of(
    fleet: Fleet, identity: Identity, snapshot: Snapshot, attempt: str, conclusion: Conclusion
) -> WinnerRecord | None:
    trials = conclusion.trials
    if (best := best_trial(trials, fleet.mode)) is None or best.score is None:
        return None
    return WinnerRecord(
        config=best.config,
        score=best.score,
        metric=fleet.metric,
        mode=fleet.mode,
        trial=best.number,
        checkpoint=best.checkpoint,
        attempt=attempt,
        trials=len(trials),
        parts=identity.parts_for(snapshot.digest),
        code=identity.code,
        batch=conclusion.batch,
        time=conclusion.time,
        rows=snapshot.rows,
        data_bytes=snapshot.memory,
        peak_memory=max(trial.peak_memory for trial in trials),
        trial_seconds=sum(trial.ended - trial.started for trial in trials),
        exact_config=best.exact_config,
        failed_trials=sum(trial.error is not None for trial in trials),
        trial_error=error.summary if (error := commonest_error(trials)) else None,
    )


def _is_enough(conclusion: Conclusion, fleet: Fleet) -> bool:
    if len(conclusion.trials) >= fleet.trials:
        return True
    if conclusion.ending == "patience":
        return fleet.patience is not None and fleet.patience <= (conclusion.patience or 0)
    return conclusion.ending != "trials"

"""How a subset's outcome follows from the one before: pure functions. fleet_records.py commits what they give.

The winner, the serving model and the pin are in one record, so that whoever changes any of them has seen the others.
"""

from dataclasses import dataclass
from typing import Literal

from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.models import (
    Deferral,
    Failure,
    RollbackModel,
    Serving,
    Skipped,
    SubsetOutcome,
    Verdict,
    WinnerRecord,
    WithdrawnModel,
)
from sweepfleet.orchestrator.journal.nights import NIGHTS_KEPT, BatchDate, nights_after

ROLLED_BACK = "it was rolled back to"


class SupersededError(Exception):
    """Another batch has published a result on newer rows."""


class ServingChangedError(Exception):
    """The winner or the serving model has changed since the batch read them, so it must decide again."""


@dataclass(frozen=True)
class SubsetUpdate:
    """What a batch found of a subset. A winner that the store does not know yet needs a verdict."""

    subset: Subset
    status: Literal["done", "empty", "skipped", "failed"]
    batch: str
    winner: WinnerRecord | None = None
    error: Failure | None = None
    skipped: Skipped | None = None
    as_of: float | None = None
    verdict: Verdict | None = None
    replaces: str | None = None
    """The id of the winner that the batch found there."""
    date: BatchDate | None = None
    began: float = 0
    """When the batch began."""
    no_promote: bool = False
    accepted: bool = False
    has_rival: bool = False
    """Whether another batch is training, perhaps on older rows. Then even an unchanged subset's `as_of` is recorded."""
    deferred: Deferral | None = None
    """The sweep that the subset is still owed. Only an update with a winner can say that there is none."""


def after_update(last: SubsetOutcome | None, update: SubsetUpdate, now: float) -> SubsetOutcome:
    """Gives `last` itself if it says so already. Without a new winner, the earlier one stays."""
    earlier, winner = last.winner if last else None, update.winner
    is_new = winner is not None and (earlier is None or winner.id != earlier.id)
    if update.no_promote or (update.date and update.date.is_backfill(last)):
        last = last or _untrained(update, now)
        is_known = winner is None or not is_new or (last.backtest and last.backtest.id == winner.id)
        return last if is_known else following(last, backtest=winner)
    is_same = (
        last and not is_new and (last.status, last.error, last.skipped) == (update.status, update.error, update.skipped)
    )
    if last and _is_older(update, last, now):
        if is_same:
            return last
        raise SupersededError
    deferred = update.deferred or (last.deferred if last and not winner else None)
    if last and is_same and not update.has_rival and deferred == last.deferred:
        return last
    fields: dict[str, object] = {name: getattr(update, name) for name in ("status", "error", "skipped")}
    fields |= {} if is_same else {"batch": update.batch, "accepted": update.accepted}
    fields |= {"subset": update.subset.json, "kinds": update.subset.kinds, "time": now, "deferred": deferred}
    fields |= {"as_of": update.as_of} if update.as_of else {}
    fields |= {"run_date": update.date.day} if update.date and winner else {}
    if winner and is_new:
        if earlier and update.replaces not in (None, earlier.id):
            # Another batch may have trained these very rows, and its model may have been rolled back since.
            raise ServingChangedError
        previous = earlier.score if earlier and earlier.metric == winner.metric else None
        nights = last.nights if last else ()
        if last and earlier and last.deferred and earlier.batch == update.batch:
            # The earlier winner only stood in for this sweep, and the night counts once.
            previous, nights = last.previous_score, nights[:-1]
        nights = nights_after(nights, earlier, winner)
        fields |= {"winner": winner, "previous_score": previous, "nights": nights, "backtest": None}
        fields |= _judged(last, winner, update, now)
    return following(last or _untrained(update, now), **fields)


def _is_older(update: SubsetUpdate, last: SubsetOutcome, now: float) -> bool:
    """Say whether another batch has meanwhile published a result on newer rows, for as late a date."""
    if not update.as_of or not last.as_of or last.time < update.began:
        return False
    is_later_night = update.date and last.run_date and update.date.day > last.run_date
    # A time in the future comes from a wrong clock, and must not hold back every result until then.
    return update.as_of < last.as_of <= now and not is_later_night


def _untrained(update: SubsetUpdate, now: float) -> SubsetOutcome:
    names = {"subset": update.subset.json, "kinds": update.subset.kinds, "batch": update.batch, "time": now}
    return SubsetOutcome.model_validate(
        {"sequence": 0, "status": "not_run", "error": None, "winner": None, "previous_score": None, **names}
    )


def unasked(serving: Serving | None, model: WinnerRecord) -> Verdict:
    """The verdict on a model where the fleet has no rule of its own."""
    if serving and serving.pinned:
        return verdict_on(model, serving, False, "the subset is pinned")
    return verdict_on(model, serving, True, "it is the latest winner" if serving else "it is the first model")


def verdict_on(model: WinnerRecord, serving: Serving | None, serves: bool, why: str) -> Verdict:
    rival = {"rival": serving.model.id, "rival_score": serving.model.score} if serving else {}
    return Verdict.model_validate({"serves": serves, "why": why, "model": model.id, "score": model.score, **rival})


def after_promotion(last: SubsetOutcome, model: WinnerRecord, now: float, *, pinned: bool) -> SubsetOutcome:
    """A promotion by hand. For the model that serves already, it only sets the pin."""
    serving = last.serving
    if serving is None or serving.model.id != model.id:
        serving = _taking_over(last, model, verdict_on(model, serving, True, "it was promoted by hand"), None, now)
    elif serving.pinned == pinned:
        return last
    return _served_by(last, serving.model_copy(update={"pinned": pinned}))


def after_rollback(last: SubsetOutcome, earlier: Serving, now: float) -> SubsetOutcome:
    """The model that comes back keeps its own `before`, so a second rollback goes further back."""
    verdict = verdict_on(earlier.model, last.serving, True, ROLLED_BACK)
    if model := last.serving and last.serving.model:
        withdrawn = (*last.withdrawn, WithdrawnModel(id=model.id, night=model.night, time=now))
        last = last.model_copy(update={"withdrawn": withdrawn[-NIGHTS_KEPT:]})
    return _served_by(last, earlier.model_copy(update={"since": now, "verdict": verdict, "pinned": False}))


def following(last: SubsetOutcome, **changes: object) -> SubsetOutcome:
    return last.model_copy(update={"sequence": last.sequence + 1, **changes})


def _served_by(last: SubsetOutcome, serving: Serving) -> SubsetOutcome:
    winner, held_back = last.winner, last.held_back
    if winner is None or winner.id == serving.model.id:
        held_back = None
    elif held_back is None or held_back.rival != serving.model.id:
        held_back = verdict_on(winner, serving, False, "another model was chosen by hand")
    withdrawn = tuple(each for each in last.withdrawn if each.id != serving.model.id)
    return following(last, serving=serving, held_back=held_back, withdrawn=withdrawn)


def _judged(last: SubsetOutcome | None, winner: WinnerRecord, update: SubsetUpdate, now: float) -> dict[str, object]:
    serving = last.serving if last else None
    if serving and serving.model.id == winner.id:
        return {"serving": serving, "held_back": None}
    verdict, rival = update.verdict, serving.model.id if serving else None
    if verdict is None or verdict.rival != rival or (verdict.serves and serving and serving.pinned):
        raise ServingChangedError
    if not verdict.serves:
        return {"serving": serving, "held_back": verdict}
    return {"serving": _taking_over(last, winner, verdict, update.batch, now), "held_back": None}


def _taking_over(
    last: SubsetOutcome | None, model: WinnerRecord, verdict: Verdict, batch: str | None, now: float
) -> Serving:
    before = RollbackModel(id=last.serving.model.id, sequence=last.sequence) if last and last.serving else None
    if last and last.serving and last.deferred and batch and last.serving.batch == batch:
        # A rollback undoes the whole night, and not only the sweep that followed its refit.
        before = last.serving.before
    return Serving(model=model, since=now, verdict=verdict, batch=batch, before=before)

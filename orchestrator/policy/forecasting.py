"""Which model makes a subset's forecast: none that has seen the future, and none that `predict` was not written for."""

from dataclasses import dataclass

from sweepfleet.orchestrator.journal.models import Failure, SubsetOutcome, WinnerRecord
from sweepfleet.orchestrator.journal.nights import BatchDate
from sweepfleet.orchestrator.journal.outcomes import ROLLED_BACK
from sweepfleet.orchestrator.policy.rules import Policy
from sweepfleet.orchestrator.policy.stored import ChosenRows

NO_MODEL = "No model"
SKIPPED = "Skipped"


class Past:
    """What a subset's history says about an earlier run date. It is given the entries newest first."""

    def __init__(self, date: BatchDate) -> None:
        self._date = date
        self.served: WinnerRecord | None = None
        self.is_rejected: dict[str | None, bool] = {}
        """By model: whether the last word on it was to hold it back, or to roll it back."""

    def take(self, entry: SubsetOutcome) -> bool:
        """Say whether the model that served on that date has been found, so that no older entry is needed."""
        if self.served or (serving := entry.serving) is None:
            return self.served is not None
        model, withdrawn = serving.model, serving.verdict.rival if serving.verdict.why == ROLLED_BACK else None
        self.is_rejected.setdefault(model.id, False)
        for rejected in (withdrawn, entry.held_back.model if entry.held_back else None):
            self.is_rejected.setdefault(rejected, True)
        if model.day <= self._date.day and not (self._date.is_backfill(entry) or self.is_rejected[model.id]):
            self.served = model
        return self.served is not None


@dataclass(frozen=True)
class ToForecast:
    """The rows that a subset's forecast is made from, and the models that there are to choose from."""

    rows: ChosenRows
    serving: WinnerRecord | None
    past: Past | None = None
    skipped: str | None = None
    """Why `prepare` raised Skip on these rows. Then no model is given them."""


def needs_the_past(policy: Policy, serving: WinnerRecord | None) -> bool:
    return serving is not None and serving.day > policy.date.day


def model_for(policy: Policy, found: ToForecast, own: WinnerRecord | None) -> WinnerRecord | Failure | None:
    """`own` is what this batch's training gave. None means that `fallback` makes the forecast."""
    model = _of_its_time(policy, found.serving, own, found.past)
    if found.skipped and not isinstance(model, Failure):
        model = Failure.of(SKIPPED, found.skipped)
    if isinstance(model, Failure):
        return None if model.kind in (NO_MODEL, SKIPPED) and "fallback" in policy.functions else model
    if "predict" in policy.unpaired(model) and not policy.accept:
        return Failure.of(
            "Other code",
            f"both the training code and `predict` have changed since the subset's model last ran, so `predict` may "
            f"misread it.\nPromote or train a newer model than {model.id}, or bring back the earlier `predict`. "
            "If this one suits it, pass --accept once.",
        )
    return model


def _of_its_time(
    policy: Policy, serving: WinnerRecord | None, own: WinnerRecord | None, past: Past | None
) -> WinnerRecord | Failure:
    day = policy.date.day
    if policy.no_promote:
        if own is None:
            return Failure.of(NO_MODEL, "a batch with --no-promote predicts with its own model, and trained none.")
    elif serving is None:
        return Failure.of(NO_MODEL, "no model serves this subset. Train it, or give the fleet a `fallback`.")
    elif serving.day <= day:
        return serving
    elif policy.date.is_void(serving.day):
        return Failure.of(
            "Future model",
            f"the serving model is dated {serving.day}, and may have seen what it would forecast. Train a new one "
            "with `sweepfleet run`, or go back with `sweepfleet rollback`. If the subset is pinned or promoted by "
            "hand, use `sweepfleet promote`.",
        )
    if own and past and past.is_rejected.get(own.id) and not policy.no_promote:
        own = None
    if own and own.day <= day:
        return own
    if past and past.served:
        return past.served
    # A query that binds the date gave the same rows for both dates, so the later model has seen nothing more.
    if own and policy.query_binds_date:
        return own
    return Failure.of(
        NO_MODEL,
        f"every model of this subset was trained for a later date than {day}. Select its rows by :run_date, and "
        "use `run --predict-to` to train one for that date.",
    )

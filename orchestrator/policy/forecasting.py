"""Which model makes a subset's forecast: none that has seen the future, and none that `predict` was not written for."""

from collections.abc import Sequence
from dataclasses import dataclass

from sweepfleet.orchestrator.policy.rules import Policy
from sweepfleet.orchestrator.records.models import Failure, SubsetOutcome, WinnerRecord
from sweepfleet.orchestrator.records.nights import BatchDate
from sweepfleet.orchestrator.records.outcomes import ROLLED_BACK

NO_MODEL = "No model"


@dataclass(frozen=True)
class Past:
    """What a subset's history says about an earlier run date."""

    served: WinnerRecord | None
    rejected: frozenset[str]
    """The models that were held back or rolled back, and have not served since."""

    @classmethod
    def of(cls, history: Sequence[SubsetOutcome], date: BatchDate) -> "Past":
        rejected: set[str | None] = set()
        served = []
        for entry in history:
            if serving := entry.serving:
                if serving.verdict.why == ROLLED_BACK:
                    rejected.add(serving.verdict.rival)
                rejected.add(entry.held_back.model if entry.held_back else None)
                rejected.discard(serving.model.id)
                if serving.model.day <= date.day and not date.is_backfill(entry):
                    served.append(serving.model)
        then = next((model for model in reversed(served) if model.id not in rejected), None)
        return cls(then, frozenset(filter(None, rejected)))


def needs_the_past(policy: Policy, outcome: SubsetOutcome | None) -> bool:
    return bool(outcome and outcome.serving and outcome.serving.model.day > policy.date.day)


def model_for(
    policy: Policy, serving: WinnerRecord | None, own: WinnerRecord | None, past: Past | None
) -> WinnerRecord | Failure | None:
    """`own` is what this batch's training gave. None means that `fallback` makes the forecast."""
    model = _of_its_time(policy, serving, own, past)
    if isinstance(model, Failure):
        return None if model.kind == NO_MODEL and "fallback" in policy.functions else model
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
    if own and past and own.id in past.rejected and not policy.no_promote:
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

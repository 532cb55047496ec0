"""What the terminal, Prefect, `status` and the report all derive from a batch's state, so that they agree."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress, count
from operator import is_not
from typing import Literal, get_args

from sweepfleet.orchestrator.journal.batches import (
    BatchState,
    ForecastState,
    ForecastStatus,
    State,
    SubsetState,
)
from sweepfleet.orchestrator.journal.models import Verdict
from sweepfleet.orchestrator.results.failures import Cause, by_cause

ForecastStage = Literal["queued", "pulling", "waiting", "running"] | ForecastStatus

_FORECAST_STAGES: tuple[ForecastStage, ...] = ("queued", "pulling", "waiting", "running", *get_args(ForecastStatus))
_SUBSETS_POLLED_PER_SECOND = 5_000
_LABELS_SHOWN = 8
_NOT_RUN, _AFTER_TRAINING = ForecastState(state="not_run"), ForecastState(reason="it is being trained")


def is_predicting(batch: BatchState) -> bool:
    """Say whether a batch has come to the first of its forecasts."""
    return not batch.trains or any(each.forecast for each in batch.subsets)


def forecast_of(subset: SubsetState, *, is_over: bool) -> ForecastState:
    """For a batch with a target. One that ended or died in its training has no word on its forecasts."""
    forecast = subset.forecast or _AFTER_TRAINING
    return _NOT_RUN if is_over and not forecast.has_ended else forecast


def forecasts_of(batch: BatchState) -> list[ForecastState]:
    return [forecast_of(each, is_over=batch.ended is not None) for each in batch.subsets] if batch.to else []


def forecast_counts(forecasts: Iterable[ForecastState]) -> dict[ForecastStage, int]:
    found = Counter(each.state for each in forecasts)
    return {stage: found[stage] for stage in _FORECAST_STAGES if found[stage]}


def rows_written(forecasts: Iterable[ForecastState]) -> int:
    return sum(each.rows for each in forecasts)


def counts_in_words(counts: Mapping[State, int] | Mapping[ForecastStage, int]) -> str:
    return ", ".join(f"{number:,} {state.replace('_', ' ')}" for state, number in counts.items())


def training_causes(batch: BatchState) -> list[Cause]:
    return by_cause((each.subset, each.error) for each in batch.subsets if each.error and batch.trains)


def forecast_causes(batch: BatchState) -> list[Cause]:
    return by_cause(
        (each.subset, each.forecast.error) for each in batch.subsets if each.forecast and each.forecast.error
    )


def some_of(labels: Sequence[str], total: int | None = None) -> str:
    """`total` is given if `labels` are only the first of so many."""
    shown = labels[:_LABELS_SHOWN]
    more = (total or len(labels)) - len(shown)
    return "; ".join(shown) + (f" and {more:,} more" if more else "")


def in_words(verdict: Verdict) -> str:
    """Say why a model was held back, with both scores."""
    new, old = ("no score" if each is None else f"{each:.5g}" for each in (verdict.score, verdict.rival_score))
    return f"{verdict.model} ({new}) is held back for {verdict.rival} ({old}), since {reason_for(verdict)}"


def reason_for(verdict: Verdict) -> str:
    if verdict.error is None:
        return verdict.why
    headline = verdict.error.summary.partition("\n")[0]
    return f"{verdict.why}: {headline}"


def scored_on(verdict: Verdict) -> str:
    return "the same rows" if verdict.evaluated else "their own rows"


def poll_seconds(batch: BatchState, least: float) -> float:
    """A long list is looked at less often, so that showing it takes the same small share of a core."""
    return max(least, len(batch.subsets) / _SUBSETS_POLLED_PER_SECOND)


def changed(before: Sequence[SubsetState], now: Sequence[SubsetState]) -> Iterable[int]:
    """Give the positions that may have changed. A batch keeps the very object of a subset that has not."""
    return compress(count(), map(is_not, before, now)) if len(before) == len(now) else range(len(now))

"""How a trial's reports become its score, in `run` and in `try` alike."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

from sweepfleet.base.errors import did_you_mean
from sweepfleet.orchestrator.lanes.tune_adapter import lookup, own_metrics
from sweepfleet.orchestrator.records.models import Failure, Mode, improves

# Ray Train's callback reports a checkpoint as a path under this name.
TRAIN_CHECKPOINT = "checkpoint_path"


@dataclass(frozen=True)
class BestScores:
    """The best score of all reports so far, and of those that came with a checkpoint."""

    overall: float | None = None
    with_checkpoint: float | None = None

    @property
    def score(self) -> float | None:
        """The trial's score. Where it has a model, the score is that model's."""
        return self.overall if self.with_checkpoint is None else self.with_checkpoint

    def after(self, score: float | None, mode: Mode, *, has_checkpoint: bool) -> "BestScores":
        return BestScores(
            score if improves(score, self.overall, mode) else self.overall,
            score if has_checkpoint and improves(score, self.with_checkpoint, mode) else self.with_checkpoint,
        )


def score_of(result: dict[str, Any], metric: str) -> float | None:
    """The one gate that turns away NaN, infinity and whatever is no number."""
    value = lookup(result, metric)
    if getattr(value, "size", None) == 1:
        value = value.item()
    return float(value) if isinstance(value, numbers.Real) and math.isfinite(value) else None


def lack_of_score(metric: str, last_result: dict[str, Any] | None) -> Failure:
    """Say why a trial that raised nothing has no score."""
    if last_result is None:
        why = f'the trial reported nothing. Call tune.report({{"{metric}": value}}).'
    elif metric not in (reported := own_metrics(last_result)):
        names = sorted(map(str, reported))
        why = f'the metric "{metric}" was never reported, only: {", ".join(names)}.{did_you_mean(metric, names)}'
    else:
        why = f'"{metric}" was never a finite number; its last value was {reported[metric]!r:.40}.'
    return Failure.of("No score", why)

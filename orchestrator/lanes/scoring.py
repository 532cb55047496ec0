"""How a trial's reports become its score, and when a stop rule ends it, in `run` and in `try` alike."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from sweepfleet.base.errors import did_you_mean
from sweepfleet.base.numbers import as_number, as_score
from sweepfleet.orchestrator.journal.models import Failure, Mode, improves
from sweepfleet.orchestrator.lanes.tune_adapter import is_echo, lookup, own_metrics

# Ray Train's callback reports a checkpoint as a path under this name.
TRAIN_CHECKPOINT = "checkpoint_path"
UNKNOWN_METRIC = "No such metric"
NO_MODEL = (
    "The best trial saved no checkpoint, so there is a score but no model. "
    "Send one: tune.report(metrics, checkpoint=...). If a callback saves it, early stopping may have come first."
)


@dataclass(frozen=True)
class BestScores:
    """The best score of all reports so far, and of those that came with a checkpoint."""

    overall: float | None = None
    with_checkpoint: float | None = None

    @property
    def score(self) -> float | None:
        """The trial's score. Where a scored report has a model, the score is that model's."""
        return self.overall if self.with_checkpoint is None else self.with_checkpoint

    def after(self, score: float | None, mode: Mode, *, has_checkpoint: bool) -> "BestScores":
        return BestScores(
            score if improves(score, self.overall, mode) else self.overall,
            score if has_checkpoint and improves(score, self.with_checkpoint, mode) else self.with_checkpoint,
        )


@dataclass
class ReportedValues:
    """The latest value of each name that a trial has reported."""

    own: dict[str, Any] = field(default_factory=dict)
    by_tune: set[str] = field(default_factory=set)

    def add(self, result: dict[str, Any]) -> None:
        self.own |= own_metrics(result)
        self.by_tune |= result.keys()

    def lack_of_score(self, metric: str) -> Failure:
        """Say why a trial that raised nothing has no score."""
        if not self.by_tune:
            return Failure.of("No score", f'the trial reported nothing. Call tune.report({{"{metric}": value}}).')
        if metric in self.own:
            last = self.own[metric]
            return Failure.of("No score", f'"{metric}" was never a finite number; its last value was {last!r:.40}.')
        names = sorted(map(str, self.own))
        only = f"only: {', '.join(names) or 'nothing'}.{did_you_mean(metric, names)}"
        return Failure.of(UNKNOWN_METRIC, f'the metric "{metric}" was never reported, {only}')

    def unused_stop_keys(self, stop: object) -> list[str]:
        """Warn of each limit in a stop rule that this trial could never have reached."""
        known = [*map(str, self.own), *self.by_tune]
        return [
            f'stop has "{name}", which a trial never reported, so it stops nothing.'
            + (did_you_mean(name, known) or " Report it, or take it out.")
            for name in (stop if isinstance(stop, Mapping) and known else ())
            if name not in known and not name.startswith("config/")
        ]


def score_of(result: dict[str, Any], metric: str) -> float | None:
    return as_score(lookup(result, metric))


def numbers_in(result: dict[str, Any]) -> dict[str, float]:
    """Give the finite numbers that the user reported, and which report this was."""
    reported = {**own_metrics(result), "training_iteration": result.get("training_iteration")}
    return {str(name): value for name, value in reported.items() if as_score(value) is not None}


def with_plain_numbers(result: dict[str, Any]) -> dict[str, Any]:
    """Give a result in which each number is Python's own, so that Tune, callbacks and stop rules read it as we do."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: plain(each) for name, each in value.items()}
        if type(value) in (int, bool) or (number := as_number(value)) is None:
            return value
        return int(value) if isinstance(value, Integral) else number

    return {name: value if name == "config" else plain(value) for name, value in result.items()}


def limit_is_reached(limits: Mapping[str, float], result: dict[str, Any]) -> bool:
    """Apply a stop rule that is a dict. Tune's own way raises on a value that is no number."""
    return any(
        (value := as_number(lookup(result, name))) is not None and value >= limit for name, limit in limits.items()
    )


def is_last(result: dict[str, Any], limits: Mapping[str, float]) -> bool:
    """Say whether a trial that no scheduler watches ends with this result."""
    return is_echo(result) or bool(result.get("done")) or limit_is_reached(limits, result)

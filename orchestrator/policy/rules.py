"""All that a decision needs to know of the fleet and the batch. It holds no user's code, so any process can load it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from sweepfleet.base.values import key_of
from sweepfleet.orchestrator.fleet.definition import Fleet, retune_days
from sweepfleet.orchestrator.fleet.resources import Resources
from sweepfleet.orchestrator.journal.models import Mode, SubsetOutcome, WinnerRecord
from sweepfleet.orchestrator.journal.nights import BatchDate


@dataclass(frozen=True)
class Policy:
    code: str
    """The digest of the training code."""
    date: BatchDate
    metric: str
    mode: Mode
    trials: int
    patience: int | None
    refits: bool
    retune_days: int | None
    retune_if_worse: float | None
    final_fit: bool
    promote: Literal["always", "guarded", "manual", "function"]
    tolerance: float
    functions: frozenset[str]
    """Which of `prepare`, `evaluate`, `predict` and `fallback` the fleet has."""
    resources: Resources
    force: bool = False
    no_promote: bool = False
    accept: bool = False
    query_binds_date: bool = False
    model_users: Mapping[str, str] = field(default_factory=dict)
    """The digests of `predict` and `evaluate`, which are given models."""
    pairs: frozenset[str] = frozenset()
    """Each stands for training code and a function that is known to suit its models."""

    @classmethod
    def of(cls, fleet: Fleet, code: str, date: BatchDate, **batch: Any) -> "Policy":
        copied = ("metric", "mode", "trials", "patience", "retune_if_worse", "final_fit", "tolerance", "resources")
        optional = ("prepare", "evaluate", "predict", "fallback")
        return cls(
            code,
            date,
            refits=fleet.retune is not None,
            retune_days=retune_days(fleet),
            promote="function" if callable(fleet.promote) else fleet.promote,
            functions=frozenset(name for name in optional if getattr(fleet, name)),
            **{name: getattr(fleet, name) for name in copied},
            **batch,
        )

    def is_aside(self, outcome: SubsetOutcome | None) -> bool:
        """A side run or a backfill changes neither what serves, nor due dates, nor the scores that refits must meet."""
        return self.no_promote or self.date.is_backfill(outcome)

    def pairs_with(self, code: str) -> dict[str, str]:
        """Give, by function, what `pairs` must have for today's functions to get the models of this training code."""
        return {name: key_of(code, name, digest)[:16] for name, digest in self.model_users.items()}

    def unpaired(self, model: WinnerRecord) -> list[str]:
        """Name the functions that may have been written for another kind of model: they changed, and training too."""
        if model.code == self.code:
            return []
        return [name for name, pair in self.pairs_with(model.code).items() if pair not in self.pairs]

"""What a batch gives back to the program that ran it."""

from dataclasses import asdict, dataclass, field
from typing import Any, TypeAlias, cast

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.units import counted
from sweepfleet.base.values import Scalar
from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.fleet.configs import decode
from sweepfleet.orchestrator.fleet.subsets import label_of
from sweepfleet.orchestrator.journal.batches import FINAL_STATES, BatchState, ForecastStatus, Status, SubsetState
from sweepfleet.orchestrator.journal.cost import CostUnit, cost_json
from sweepfleet.orchestrator.journal.models import WorkKind
from sweepfleet.orchestrator.journal.objections import Objection
from sweepfleet.orchestrator.results.night import NightSummary

_FAILURES_NAMED = 3


@dataclass(frozen=True)
class SubsetForecast:
    subset: dict[str, Scalar]
    status: ForecastStatus
    rows: int
    model: str | None
    error: str | None
    cost: float | None = None


@dataclass(frozen=True)
class PredictResult:
    fleet: str
    batch: str
    to: str
    subsets: list[SubsetForecast]
    warnings: list[str] = field(default_factory=list)
    objections: list[Objection] = field(default_factory=list)
    accuracy: dict[str, Any] | None = None
    night: dict[str, Any] | None = None
    cost: float | None = None
    overhead_cost: float | None = None
    cost_unit: CostUnit | None = None

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"objections": [each.model_dump() for each in self.objections]}


@dataclass(frozen=True)
class SubsetResult:
    subset: dict[str, Scalar]
    status: Status
    pulled: bool
    trials: int
    score: float | None
    config: dict[str, Any] | None
    error: str | None
    log: str | None
    work: WorkKind | None = None
    reason: str | None = None
    failed_trials: int = 0
    trial_error: str | None = None
    model: str | None = None
    serving: str | None = None
    promoted: bool = False
    forecast: SubsetForecast | None = None
    cost: float | None = None
    deferred: bool = False
    _config_as_json: dict[str, Any] | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class BatchResult:
    fleet: str
    batch: str
    subsets: list[SubsetResult]
    warnings: list[str] = field(default_factory=list)
    to: str | None = None
    objections: list[Objection] = field(default_factory=list)
    accuracy: dict[str, Any] | None = None
    night: dict[str, Any] | None = None
    cost: float | None = None
    overhead_cost: float | None = None
    cost_unit: CostUnit | None = None
    deferred: int = 0

    def to_json(self) -> dict[str, Any]:
        document = asdict(self) | {"objections": [each.model_dump() for each in self.objections]}
        for subset in document["subsets"]:
            subset["config"] = subset.pop("_config_as_json")
        return document


Result: TypeAlias = BatchResult | PredictResult


class SubsetsFailedError(SweepfleetError):
    """Raised at the end of a batch with a failure or an objection. `result` has every subset, the good ones too."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        failed = _failures(self.result)
        lines = [each.headline(self.result.fleet) for each in self.result.objections]
        if failed:
            lines += [
                f'{len(failed)} of {counted(len(self.result.subsets), "subset")} of "{self.result.fleet}" failed.'
            ]
        lines += [f"{label_of(each.subset)}: {each.error}" for each in failed[:_FAILURES_NAMED]]
        if len(failed) > _FAILURES_NAMED:
            lines.append("`sweepfleet status` lists them all.")
        return "\n".join(lines)


def summarise(state: BatchState, store: Store) -> Result:
    whole: dict[str, Any] = {
        "fleet": state.fleet,
        "batch": state.id,
        "to": state.to,
        "warnings": list(state.warnings),
        "objections": list(state.objections),
        "accuracy": state.accuracy.to_json() if state.accuracy else None,
        "night": NightSummary.of(state).to_json(),
        **cost_json(state.cost),
    }
    if state.to and not state.trains:
        return PredictResult(subsets=[_forecast(each, each.cost) for each in state.subsets], **whole)
    subsets = [
        SubsetResult(
            subset=each.subset,
            status=cast(Status, each.state) if each.state in FINAL_STATES else "not_run",
            pulled=each.pulled,
            trials=each.trials,
            score=each.score,
            config=each.config if each.exact_config is None else decode(each.exact_config),
            error=each.error.summary if each.error else None,
            log=store.locate(each.error.log) if each.error and each.error.log else None,
            work=each.work,
            reason=each.reason if each.reason and each.state in FINAL_STATES else each.work_reason,
            failed_trials=each.failed_trials,
            trial_error=each.trial_error,
            model=each.model,
            serving=each.serving,
            promoted=each.promoted,
            forecast=_forecast(each) if state.to else None,
            cost=each.cost,
            deferred=each.deferred,
            _config_as_json=each.config,
        )
        for each in state.subsets
    ]
    return BatchResult(subsets=subsets, deferred=state.deferred, **whole)


def raise_if_failed(result: Result) -> Result:
    if result.objections or _failures(result):
        raise SubsetsFailedError(result)
    return result


def _forecast(subset: SubsetState, cost: float | None = None) -> SubsetForecast:
    """A forecast has a cost of its own only in a batch that does not train."""
    if (made := subset.forecast) is None or not made.has_ended:
        return SubsetForecast(subset.subset, "not_run", 0, None, None, cost)
    error = made.error.summary if made.error else None
    return SubsetForecast(subset.subset, cast(ForecastStatus, made.state), made.rows, made.model, error, cost)


def _failures(result: Result) -> list[SubsetResult | SubsetForecast]:
    """Of a subset whose training and forecast have both failed, give the first."""
    steps = ([each, getattr(each, "forecast", None)] for each in result.subsets)
    failed = ([step for step in each if step and step.error] for each in steps)
    return [each[0] for each in failed if each]

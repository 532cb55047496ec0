"""One call of `train` on this thread, scored as a lane would score it."""

import inspect
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray
from ray import tune
from ray.util.queue import Queue

from sweepfleet.cache.data import Data, TrainPlacement
from sweepfleet.orchestrator.capacity import Amount, LaneShape, train_placement
from sweepfleet.orchestrator.cluster import ray_session
from sweepfleet.orchestrator.fleet.definition import Fleet, with_data
from sweepfleet.orchestrator.fleet.settings import ClusterSettings
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.models import Failure
from sweepfleet.orchestrator.lanes.scoring import (
    TRAIN_CHECKPOINT,
    BestScores,
    ReportedValues,
    limit_is_reached,
    score_of,
    with_plain_numbers,
)
from sweepfleet.orchestrator.lanes.tune_adapter import own_metrics
from sweepfleet.orchestrator.lanes.tune_adapter.session import reporting_to


@dataclass
class TriedTrial:
    subset: Subset
    rows: int
    config: dict[str, Any]
    reports: int = 0
    reported: ReportedValues = field(default_factory=ReportedValues)
    has_model: bool = False
    warnings: list[str] = field(default_factory=list)
    scores: BestScores = field(default_factory=BestScores)
    failure: Failure | None = None
    exception: BaseException | None = None
    model: str | None = None
    """The id of the stored model that it was given."""
    forecast: pa.Table | None = None


class _Stopped(BaseException):
    """A stop rule has ended the trial. User code that catches Exception must not swallow this."""


@contextmanager
def _until_it_ends() -> Iterator[None]:
    try:
        yield
    except (_Stopped, SystemExit) as end:
        if getattr(end, "code", None):
            raise


def train_placement_here(fleet: Fleet, folder: Path, stack: ExitStack) -> TrainPlacement:
    """Ray Train needs a Ray. Its workers run on this machine, with no CPU or GPU booked, so that any number fits."""
    stack.enter_context(ray_session.connected(ClusterSettings()))
    shape = LaneShape(Amount(cpu=0.01), workers_per_trial=fleet.resources.workers_per_trial)
    return TrainPlacement(train_placement(shape, ray.get_runtime_context().get_node_id()), False, folder / "train")


class TrialInProcess:
    def __init__(self, fleet: Fleet, tried: TriedTrial, on_report: Callable[[dict[str, Any]], None]) -> None:
        self._fleet, self._tried, self._on_report = fleet, tried, on_report
        self._began = time.monotonic()

    def run(self, config: dict[str, Any], data: Data, folder: Path) -> None:
        trainable = with_data(self._fleet.train, data)
        from_train = Queue(actor_options={"num_cpus": 0}) if self._fleet.resources.workers_per_trial else None
        with reporting_to(self._report, folder, from_train), _until_it_ends():
            if inspect.isclass(trainable):
                instance: Any = trainable(config)  # type: ignore[call-arg]
                self._tried.has_model = type(instance).save_checkpoint is not tune.Trainable.save_checkpoint
                try:
                    while True:
                        self._report(instance.train())
                finally:
                    instance.stop()
            output = trainable(config)
            while from_train is not None and not from_train.empty():
                self._report(from_train.get())
            for metrics in output if inspect.isgenerator(output) else [output]:
                if isinstance(metrics, dict):
                    self._report(metrics)

    def _report(self, metrics: dict[str, Any], checkpoint: object = None) -> None:
        fleet, tried = self._fleet, self._tried
        result = {"training_iteration": tried.reports + 1, "time_total_s": time.monotonic() - self._began}
        result |= with_plain_numbers(metrics)
        tried.reports += 1
        tried.reported.add(result)
        self._on_report(own_metrics(result))
        saved = checkpoint is not None or bool(fleet.resources.workers_per_trial and TRAIN_CHECKPOINT in result)
        tried.has_model |= saved
        tried.scores = tried.scores.after(score_of(result, fleet.metric), fleet.mode, has_checkpoint=saved)
        if result.get("done") or _should_stop(fleet.stop, result):
            raise _Stopped


def _should_stop(rule: Any, result: dict[str, Any]) -> bool:
    if isinstance(rule, Mapping):
        return limit_is_reached(rule, result)
    return rule is not None and bool(rule("try", result) or getattr(rule, "stop_all", bool)())

"""The sweep as a task: one real Tuner on a lane's hosts, going on from whatever the store has of it."""

import copy
import re
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray import tune
from ray.tune.search import Searcher

from sweepfleet.cache.data import Data, Staged, TrainPlacement
from sweepfleet.orchestrator.capacity import train_placement
from sweepfleet.orchestrator.lanes.callbacks import guarded_callbacks
from sweepfleet.orchestrator.lanes.faults import InfrastructureFault
from sweepfleet.orchestrator.lanes.host_slot import HostSlot
from sweepfleet.orchestrator.lanes.hosted_trial import RESUMED, Assignment
from sweepfleet.orchestrator.lanes.live_trial import LiveTrial
from sweepfleet.orchestrator.lanes.messages import SweepSettings
from sweepfleet.orchestrator.lanes.recorder import Recorder
from sweepfleet.orchestrator.lanes.scoring import UNKNOWN_METRIC, limit_is_reached
from sweepfleet.orchestrator.lanes.tasks import Task, TaskContext
from sweepfleet.orchestrator.lanes.trial_checkpoints import TrialCheckpoints
from sweepfleet.orchestrator.lanes.tune_adapter import controller
from sweepfleet.orchestrator.records.models import Conclusion, StoredProposal, TrialProgress
from sweepfleet.orchestrator.records.stored_models import keep_saved
from sweepfleet.orchestrator.search import Observation, Proposal, SweepSearcher, make_scheduler, preload

# A trial whose host has died this often is taken to be the cause, and fails.
MAX_HOST_DEATHS = 3

_TICK_SECONDS = 0.1


@dataclass(frozen=True)
class SweepTask(Task):
    label: str
    settings: SweepSettings
    starts: Sequence[StoredProposal]
    seed: int

    def run(self, context: TaskContext, staged: Staged) -> Conclusion | None:
        if self.settings.searches:
            # A sweep's first trials need no model, so they run while the searcher's library is imported.
            threading.Thread(target=preload, args=(context.tuning.search,), daemon=True).start()
        if held_out := self.settings.held_out:
            staged = replace(staged, final=context.fetch(held_out, "held-out"))
        settings = replace(self.settings, saved=keep_saved(self.attempt, *staged.saved) if staged.saved else None)
        return SweepRunner(replace(self, settings=settings), context, staged).run()


@dataclass(frozen=True)
class _ProposedTrial:
    slot: HostSlot
    begun: TrialProgress
    config: dict[str, Any]


class SweepRunner(Searcher):
    """Tune's searcher and its `controller.HostProvider`. It decides what becomes of each trial that ends."""

    def __init__(self, task: SweepTask, context: TaskContext, staged: Staged) -> None:
        super().__init__()
        self._task, self._settings, self._context, self._staged = task, task.settings, context, staged
        self._tuning = context.tuning
        self._recorder = recorder = Recorder(task.attempt, task.settings, batch=context.config.batch, node=context.node)
        context.trials = len(recorder.finished)
        self._proposed: dict[str, _ProposedTrial] = {}
        self._live: dict[str, LiveTrial] = {}
        self._numbers: dict[str, int] = {}
        self._interrupted = self._aborted = False
        self._next_tick = 0.0
        self._searcher = SweepSearcher(
            self._tuning.space,
            search=self._tuning.search if task.settings.searches else "random",
            metric=task.settings.metric,
            mode=task.settings.mode,
            seed=task.seed,
            trials=task.settings.trials,
            patience=task.settings.patience,
            starts=[Proposal(start.point, start.origin) for start in task.starts],
            finished=[Observation(trial.point, trial.score) for trial in recorder.finished],
            unfinished=[Proposal(trial.point, trial.origin) for trial in recorder.unfinished],
        )

    def run(self) -> Conclusion | None:
        if self._recorder.remaining:
            with controller.leasing(self):
                self._tuner().fit()
        self._context.result.warnings += self._searcher.warnings
        if len(self._recorder.finished) >= self._settings.trials:
            return self._recorder.conclude("trials")
        if self._interrupted or self._is_abandoned():
            return None
        return self._recorder.conclude(self._searcher.ended or "stop rule")

    def suggest(self, trial_id: str) -> Any:
        """Ask the searcher only when a host is free, so that it knows of every trial that has ended."""
        self._interrupted |= self._context.is_draining() or self._is_abandoned()
        if self._interrupted or self._metric_is_unknown():
            return Searcher.FINISHED
        taken = [each.slot for each in self._proposed.values()]
        slot = next((slot for slot in self._context.slots if slot not in taken and slot.is_ready()), None)
        if slot is None:
            return None
        config = self._searcher.suggest(trial_id)
        if isinstance(config, dict):
            begun = self._recorder.begin(self._searcher.proposal(trial_id))
            self._proposed[trial_id] = _ProposedTrial(slot, begun, config)
            self._numbers[trial_id] = begun.number
        return config

    def start(self, trial_id: str, arguments: dict[str, Any]) -> LiveTrial:
        proposed, folder, shape = self._proposed[trial_id], self._context.scratch / trial_id, self._context.shape
        checkpoints = TrialCheckpoints(self._recorder.writer, self._settings.mode, proposed.begun)
        resume, train = checkpoints.resume(folder / RESUMED), None
        if shape.workers_per_trial:
            train = TrainPlacement(
                train_placement(shape, self._context.node), 0 < shape.trial.gpu < 1, folder / "train"
            )
        assignment = Assignment(self._settings, arguments, Data(self._staged, train), folder, resume, bool(train))
        self._live[trial_id] = LiveTrial(proposed.slot, checkpoints, assignment)
        return self._live[trial_id]

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        self._searcher.on_trial_result(trial_id, result)

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        """Tune would score a trial by its last report, so its word on that is dropped."""

    def stepping(self) -> None:
        # Any sooner, the thinking would hold up the start of the trial.
        self._searcher.think_ahead()

    def stopped(self, trial_id: str, answer: "ray.ObjectRef[Any]") -> None:
        live, proposed, result = self._live.pop(trial_id), self._proposed.pop(trial_id), self._context.result
        result.trial_seconds += (live.ended or live.started) - live.started
        try:
            if live.has_begun and not self._is_abandoned():
                self._settle(trial_id, live, proposed)
        finally:
            result.warnings += live.release(answer)

    def tick(self) -> None:
        if time.monotonic() >= self._next_tick:
            for live in self._live.values():
                live.tick(draining=self._context.is_draining() and not self._is_abandoned())
            self._next_tick = time.monotonic() + _TICK_SECONDS

    def abort(self) -> None:
        self._aborted = True

    def _is_abandoned(self) -> bool:
        """The trials that end from now on were cut off, and must not pass for finished ones."""
        return self._aborted or self._context.closed.is_set()

    def _metric_is_unknown(self) -> bool:
        finished = self._recorder.finished
        return len(finished) > 1 and all(each.error and each.error.kind == UNKNOWN_METRIC for each in finished)

    def _settle(self, trial_id: str, live: LiveTrial, proposed: _ProposedTrial) -> None:
        if isinstance(fault := live.failure, InfrastructureFault):
            log = self._task.attempt.save_log(f"trial-{proposed.begun.number}", live.output())
            self._context.result.faults.append(fault.with_log(log))
            self._interrupted = True
            # A full disk is no fault of this configuration, which therefore never counts as tried.
            may_die_again = not fault.shortage and live.checkpoints.progress.losses + 1 < MAX_HOST_DEATHS
            if may_die_again or fault.shortage in ("disk", *self._task.can_grow):
                live.checkpoints.save_progress(lost=not fault.shortage)
                return
        if (trial := self._recorder.record(live, proposed.config)) is None:
            self.abort()
            return
        self._context.trials = len(self._recorder.finished)
        if trial.score is not None:
            self._context.result.warnings += live.reported.unused_stop_keys(self._tuning.stop)
        result = None if trial.score is None else {self._settings.metric: trial.score}
        self._searcher.on_trial_complete(trial_id, result, error=result is None)

    def _tuner(self) -> tune.Tuner:
        # Tune pickles the name creator, so that must not hold this object.
        settings, tuning, numbers, shape = self._settings, self._tuning, self._numbers, self._context.shape
        name = re.sub(r"[^\w.=,-]+", "_", f"{settings.fleet}-{self._task.label}", flags=re.ASCII)[:80]
        bundles = [needs for each in (shape.trial, *shape.actors) if (needs := each.as_ray())]
        return tune.Tuner(
            # The lane holds these already. They are what a trial reads from `get_trial_resources`.
            tune.with_resources(controller.LaneTrial, tune.PlacementGroupFactory(bundles)),
            tune_config=tune.TuneConfig(
                search_alg=self,
                scheduler=make_scheduler(
                    tuning.scheduler, metric=settings.metric, mode=settings.mode, stop=tuning.stop
                ),
                num_samples=self._recorder.remaining,
                trial_name_creator=lambda trial: f"{name}-{numbers[trial.trial_id]}",
                trial_dirname_creator=lambda trial: str(trial.trial_id),
            ),
            run_config=tune.RunConfig(
                name=name,
                storage_path=str(self._context.scratch / "tune"),
                stop=_stop_rule(tuning.stop),
                callbacks=guarded_callbacks(tuning.callbacks or list, self._context.result.warnings),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        )


def _stop_rule(stop: Any) -> Any:
    if isinstance(stop, Mapping):
        return lambda _, result: limit_is_reached(stop, result)
    # A Stopper keeps state, which must not carry over from sweep to sweep.
    return copy.deepcopy(stop)

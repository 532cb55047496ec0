"""The sweep as a task: trials on a lane's hosts, going on from whatever the store has of it.

A refit or a final fit is one given trial. Trials get a Tuner only if it has something to decide or someone to tell.
"""

import copy
import re
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from ray import tune
from ray.tune.search import Searcher

from sweepfleet.base.values import to_json
from sweepfleet.cache.data import Data, Staged, TrainPlacement
from sweepfleet.orchestrator.capacity import LaneShape, train_placement
from sweepfleet.orchestrator.journal.models import AttemptResult, AttemptStart, StoredProposal, TrialProgress
from sweepfleet.orchestrator.lanes.callbacks import Sweep, guarded_callbacks
from sweepfleet.orchestrator.lanes.faults import InfrastructureFault
from sweepfleet.orchestrator.lanes.host_slot import HostSlot
from sweepfleet.orchestrator.lanes.hosted_trial import RESUMED, Assignment
from sweepfleet.orchestrator.lanes.live_trial import LiveTrial
from sweepfleet.orchestrator.lanes.messages import SweepSettings
from sweepfleet.orchestrator.lanes.packed import PackedAttempt
from sweepfleet.orchestrator.lanes.recorder import Recorder
from sweepfleet.orchestrator.lanes.scoring import UNKNOWN_METRIC, is_last, limit_is_reached
from sweepfleet.orchestrator.lanes.tasks import TaskContext
from sweepfleet.orchestrator.lanes.trial_checkpoints import TrialCheckpoints
from sweepfleet.orchestrator.lanes.tune_adapter import controller
from sweepfleet.orchestrator.lanes.tune_adapter.lone_trial import LoneTrial, new_trial_id
from sweepfleet.orchestrator.policy.stored import StoredSubset
from sweepfleet.orchestrator.policy.training import Run
from sweepfleet.orchestrator.search import Observation, Proposal, SweepSearcher, make_scheduler, preload

# A trial whose host has died this often is taken to be the cause, and fails.
MAX_HOST_DEATHS = 3

_TICK_SECONDS = 0.1


def train(context: TaskContext, staged: Staged, stored: StoredSubset, run: Run) -> AttemptResult | None:
    """Open the attempt, or go on with it. None means that it was cut short."""
    config, visit, attempt, starts = context.config, context.visit, context.attempt, context.visit.starts
    params = {name: to_json(value) for name, value in visit.params.items()}
    settings = replace(config.sweep, params=params, saved=attempt.keep_saved(staged.saved) if staged.saved else None)
    if run.task == "sweep":
        settings = replace(settings, is_one_trial=run.is_one_trial)
        # A sweep's first trials need no model, so they run while the searcher's library is imported.
        threading.Thread(target=preload, args=(context.tuning.search,), daemon=True).start()
    else:
        basis = run.model.basis if run.model else stored.basis
        assert basis is not None
        starts = [StoredProposal(point=basis.point, origin=run.task)]
        settings = replace(settings, trials=1, patience=None, searches=False, held_out=run.model)
    if run.model:
        staged = replace(staged, final=context.fetch(run.model, "held-out"))
    goal = {"subset": visit.subset.json, "metric": settings.metric, "mode": settings.mode, "space": config.space}
    begun = {"parts": stored.parts, "starts": starts, "batch": config.batch, "time": time.time()}
    start = attempt.open(AttemptStart.model_validate(goal | begun))
    return SweepRunner(context, staged, settings, starts if run.task == "sweep" else start.starts).run()


@dataclass(frozen=True)
class _ProposedTrial:
    slot: HostSlot
    begun: TrialProgress
    config: dict[str, Any]


class SweepRunner(Searcher):
    """Tune's searcher and its `controller.HostProvider`. It decides what becomes of each trial that ends."""

    def __init__(
        self, context: TaskContext, staged: Staged, settings: SweepSettings, starts: Sequence[StoredProposal]
    ) -> None:
        super().__init__()
        self._settings, self._context, self._staged = settings, context, staged
        self._tuning = context.tuning
        self._recorder = recorder = Recorder(context.attempt, settings, batch=context.config.batch, node=context.node)
        context.trials = len(recorder.finished)
        self._proposed: dict[str, _ProposedTrial] = {}
        self._live: dict[str, LiveTrial] = {}
        self._numbers: dict[str, int] = {}
        self._interrupted = self._aborted = self._is_cut = False
        self._killed: set[str] = set()
        self._next_tick = time.monotonic() + _TICK_SECONDS
        self._limits = None if self._needs_a_tuner() else dict(self._tuning.stop or {})
        self._searcher = SweepSearcher(
            self._tuning.space,
            search=self._tuning.search if settings.searches else "random",
            metric=settings.metric,
            mode=settings.mode,
            seed=context.visit.seed,
            trials=settings.trials,
            patience=settings.patience,
            starts=[Proposal(start.point, start.origin) for start in starts],
            finished=[Observation(trial.point, trial.score) for trial in recorder.finished],
            unfinished=[Proposal(trial.point, trial.origin) for trial in recorder.unfinished],
        )

    def run(self) -> AttemptResult | None:
        if self._recorder.remaining and self._limits is None:
            with controller.leasing(self):
                self._tuner().fit()
        elif self._recorder.remaining:
            self._run_lone_trials()
        self._context.result.warnings += self._searcher.warnings
        if len(self._recorder.finished) >= self._settings.trials:
            return self._recorder.finish("trials")
        if self._is_cut and not self._is_abandoned():
            return self._recorder.finish("deadline") if self._has_a_score() else None
        if self._interrupted or self._is_abandoned():
            return None
        return self._recorder.finish(self._searcher.ended or "stop rule")

    def suggest(self, trial_id: str) -> Any:
        """Ask the searcher only when a host is free, so that it knows of every trial that has ended."""
        self._interrupted |= self._context.drain.is_draining() or self._is_abandoned()
        if self._interrupted or self._metric_is_unknown():
            return Searcher.FINISHED
        self._is_cut |= self._is_out_of_time() or (self._settings.is_one_trial and self._has_a_score())
        if self._is_cut:
            return Searcher.FINISHED
        if self._settings.is_one_trial and self._proposed:
            return None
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
        data = Data(self._staged, train)
        is_packed = isinstance(self._context.attempt, PackedAttempt)
        assignment = Assignment(self._settings, arguments, data, folder, resume, bool(train), self._limits, is_packed)
        self._live[trial_id] = LiveTrial(proposed.slot, checkpoints, assignment)
        return self._live[trial_id]

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        self._searcher.on_trial_result(trial_id, result)

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        """Tune would score a trial by its last report, so its word on that is dropped."""

    def stepping(self) -> None:
        # Any sooner, the thinking would hold up the start of the trial.
        self._searcher.think_ahead()

    def stopped(self, trial_id: str, answer: Future[Any]) -> None:
        live, proposed, result = self._live.pop(trial_id), self._proposed.pop(trial_id), self._context.result
        result.trial_seconds += (live.ended or live.started) - live.started
        try:
            if live.has_begun and not self._is_abandoned():
                self._settle(trial_id, live, proposed)
        finally:
            result.warnings += live.release(answer)

    def tick(self) -> None:
        if time.monotonic() >= self._next_tick:
            if self._is_out_of_time():
                self._kill_trials()
            for live in self._live.values():
                live.tick(draining=self._context.drain.is_draining() and not self._is_abandoned())
            self._next_tick = time.monotonic() + _TICK_SECONDS

    def abort(self) -> None:
        self._aborted = True

    def _is_abandoned(self) -> bool:
        """The trials that end from now on were cut off, and must not pass for finished ones."""
        return self._aborted or self._context.closed.is_set()

    def _is_out_of_time(self) -> bool:
        return not self._settings.held_out and self._context.visit.is_out_of_time()

    def _has_a_score(self) -> bool:
        return any(trial.score is not None for trial in self._recorder.finished)

    def _kill_trials(self) -> None:
        """A trial may not report for hours, so it cannot be asked to stop."""
        for trial_id, live in self._live.items():
            if live.has_begun and live.ended is None and trial_id not in self._killed:
                self._is_cut = True
                self._killed.add(trial_id)
                live.slot.interrupt()

    def _metric_is_unknown(self) -> bool:
        finished = self._recorder.finished
        return len(finished) > 1 and all(each.error and each.error.kind == UNKNOWN_METRIC for each in finished)

    def _settle(self, trial_id: str, live: LiveTrial, proposed: _ProposedTrial) -> None:
        if trial_id in self._killed and live.failure:
            # It has not failed. A batch on the same rows goes on with it, from its last checkpoint.
            live.checkpoints.save_progress()
            return
        if isinstance(fault := live.failure, InfrastructureFault):
            log = self._context.attempt.save_log(f"trial-{proposed.begun.number}", live.output())
            self._context.result.faults.append(fault.with_log(log))
            self._interrupted = True
            # A full disk is no fault of this configuration, which therefore never counts as tried.
            may_die_again = not fault.shortage and live.checkpoints.progress.losses + 1 < MAX_HOST_DEATHS
            if may_die_again or fault.shortage in ("disk", *self._context.can_grow):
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

    def _needs_a_tuner(self) -> bool:
        tuning = self._tuning
        if tuning.callbacks is not None or not isinstance(tuning.stop, Mapping | None):
            return True
        if not self._settings.searches:
            # "asha" stops a trial only for being worse than others.
            return tuning.scheduler not in (None, "asha")
        # A searcher of the user's own hears every report.
        return tuning.scheduler is not None or not isinstance(tuning.search, str) or len(self._context.slots) > 1

    def _run_lone_trials(self) -> None:
        name, resources = self._name(), _resources(self._context.shape)
        while len(self._recorder.finished) < self._settings.trials:
            if (config := self.suggest(trial_id := new_trial_id())) == Searcher.FINISHED:
                return
            if config is None:
                self._context.slots[0].is_ready(timeout=_TICK_SECONDS)
            else:
                folder = self._context.scratch / trial_id
                trial = LoneTrial(trial_id, f"{name}-{self._numbers[trial_id]}", name, resources, config, folder)
                trial.run(self, partial(is_last, limits=self._limits or {}))

    def _name(self) -> str:
        return re.sub(r"[^\w.=,-]+", "_", f"{self._settings.fleet}-{self._context.visit.subset.label}", flags=re.ASCII)[
            :80
        ]

    def _tuner(self) -> tune.Tuner:
        # Tune pickles the name creator, so that must not hold this object.
        settings, tuning, numbers, name = self._settings, self._tuning, self._numbers, self._name()
        sweep = Sweep(settings.fleet, dict(self._context.visit.subset.values), self._context.config.batch)
        return tune.Tuner(
            tune.with_resources(controller.LaneTrial, _resources(self._context.shape)),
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
                callbacks=guarded_callbacks(tuning.callbacks, sweep, self._context.result.warnings),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        )


@cache
def _resources(shape: LaneShape) -> tune.PlacementGroupFactory:
    """The lane holds these already. They are what a trial reads from `get_trial_resources`."""
    return tune.PlacementGroupFactory([needs for each in (shape.trial, *shape.actors) if (needs := each.as_ray())])


def _stop_rule(stop: Any) -> Any:
    if isinstance(stop, Mapping):
        return lambda _, result: limit_is_reached(stop, result)
    # A Stopper keeps state, which must not carry over from sweep to sweep.
    return copy.deepcopy(stop)

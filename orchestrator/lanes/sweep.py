"""One real Tuner on a lane's hosts, going on from whatever the store has of the sweep."""

import copy
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.search import Searcher

from sweepfleet.cache.data import Data
from sweepfleet.orchestrator.capacity import LaneShape
from sweepfleet.orchestrator.lanes import tune_adapter
from sweepfleet.orchestrator.lanes.host import Assignment
from sweepfleet.orchestrator.lanes.host_slot import HostSlot
from sweepfleet.orchestrator.lanes.live_trial import LiveTrial
from sweepfleet.orchestrator.lanes.messages import Job, Report, Rules
from sweepfleet.orchestrator.lanes.recorder import Recorder
from sweepfleet.orchestrator.lanes.trial_checkpoints import TrialCheckpoints
from sweepfleet.orchestrator.records.models import TrialProgress
from sweepfleet.orchestrator.search import Observation, Proposal, Space, SweepSearcher, make_scheduler, plain

# A trial whose host has died this often is taken to be the cause, and fails.
MAX_TRIAL_LOSSES = 3

_TICK_SECONDS = 0.1


@dataclass(frozen=True)
class Tuning:
    """The fleet's objects that Tune needs."""

    space: Space
    search: Any
    scheduler: Any
    stop: Any
    callbacks: Callable[[], Sequence[Any]] | None


@dataclass(frozen=True)
class Site:
    """The lane that a sweep runs on. `data_for` gives the Data of a trial that works in a given folder."""

    slots: Sequence[HostSlot]
    scratch: Path
    data_for: Callable[[Path], Data]
    is_draining: Callable[[], bool]
    shape: LaneShape


@dataclass
class _ProposedTrial:
    """A slot, from the moment that a trial is proposed for it."""

    slot: HostSlot
    begun: TrialProgress
    config: dict[str, Any]
    live: LiveTrial | None = None


class Sweep:
    """Lends hosts to Tune (`tune_adapter.HostProvider`), and decides what becomes of each trial that ends."""

    def __init__(self, job: Job, rules: Rules, tuning: Tuning, site: Site, recorder: Recorder, report: Report) -> None:
        self._job, self._rules, self._tuning, self._site = job, rules, tuning, site
        self._recorder, self._report = recorder, report
        self._claims: dict[str, _ProposedTrial] = {}
        self._numbers: dict[str, int] = {}
        self._interrupted = self._aborted = self._draining = False
        self._next_tick = 0.0
        self._searcher = SweepSearcher(
            tuning.space,
            search=tuning.search,
            metric=rules.metric,
            mode=rules.mode,
            seed=job.seed,
            trials=rules.trials,
            patience=rules.patience,
            starts=[Proposal(start.point, start.origin) for start in job.starts],
            finished=[Observation(trial.point, trial.score) for trial in recorder.finished],
            unfinished=[Proposal(trial.point, trial.origin) for trial in recorder.unfinished],
        )

    def run(self) -> None:
        if self._recorder.remaining:
            with tune_adapter.leasing(self):
                self._tuner().fit()
        self._report.warnings += self._searcher.warnings
        if len(self._recorder.finished) >= self._rules.trials:
            self._report.ending = "trials"
        elif not self._interrupted:
            self._report.ending = self._searcher.ended or "stop rule"

    def suggest(self, trial_id: str) -> Any:
        """Ask the searcher only when a host is free, so that it knows of every trial that has ended."""
        self._draining = self._draining or self._site.is_draining()
        self._interrupted |= self._draining
        if self._interrupted:
            return Searcher.FINISHED
        taken = [claim.slot for claim in self._claims.values()]
        slot = next((slot for slot in self._site.slots if slot not in taken and slot.is_ready()), None)
        if slot is None:
            return None
        config = self._searcher.suggest(trial_id)
        if isinstance(config, dict):
            begun = self._recorder.begin(self._searcher.proposal(trial_id))
            self._claims[trial_id] = _ProposedTrial(slot, begun, plain(config))
            self._numbers[trial_id] = begun.number
        return config

    def start(self, trial_id: str, arguments: dict[str, Any]) -> None:
        claim, folder = self._claims[trial_id], self._site.scratch / trial_id
        checkpoints = TrialCheckpoints(self._job.attempt, self._rules.mode, claim.begun)
        resume = checkpoints.resume(folder / "resumed")
        uses_ray_train = bool(self._site.shape.workers_per_trial)
        assignment = Assignment(arguments, self._site.data_for(folder), folder, resume, uses_ray_train)
        claim.live = LiveTrial(
            self._rules, claim.slot, checkpoints, assignment, [folder, *tune_adapter.folders_of(arguments)]
        )

    def step(self, trial_id: str) -> "ray.ObjectRef[Any]":
        answer = self._live(trial_id).step(draining=self._draining)
        # Any sooner, the thinking would hold up the start of the trial.
        self._searcher.think_ahead()
        return answer

    def stepped(self, trial_id: str, answer: "ray.ObjectRef[Any]") -> dict[str, Any] | Exception:
        return self._live(trial_id).stepped(answer)

    def checkpoint(self, trial_id: str) -> tuple[Path | None, dict[str, Any]]:
        last = self._live(trial_id).last
        return last.checkpoint, last.result

    def stop(self, trial_id: str) -> "ray.ObjectRef[Any]":
        return self._live(trial_id).stop()

    def stopped(self, trial_id: str, answer: "ray.ObjectRef[Any]") -> None:
        self._live(trial_id).stopped(answer, lambda live: self._settle(trial_id, live))
        del self._claims[trial_id]

    def tick(self) -> None:
        if time.monotonic() >= self._next_tick:
            self._draining = self._draining or self._site.is_draining()
            for claim in self._claims.values():
                if claim.live:
                    claim.live.tick(draining=self._draining and not self._aborted)
            self._next_tick = time.monotonic() + _TICK_SECONDS

    def abort(self) -> None:
        self._aborted = self._interrupted = True

    def _live(self, trial_id: str) -> LiveTrial:
        live = self._claims[trial_id].live
        assert live is not None
        return live

    def _settle(self, trial_id: str, live: LiveTrial) -> None:
        self._report.trial_seconds += (live.ended or live.started) - live.started
        if self._aborted or not live.has_begun:
            return
        if loss := live.loss:
            log = self._job.attempt.save_log(f"trial-{self._claims[trial_id].begun.number}", live.output())
            self._report.losses.append(loss.with_log(log))
            self._interrupted = True
            if loss.shortage in self._job.can_grow or not (
                loss.shortage or live.checkpoints.losses + 1 >= MAX_TRIAL_LOSSES
            ):
                live.checkpoints.save_progress(lost=not loss.shortage)
                return
        claim = self._claims[trial_id]
        if (trial := self._recorder.record(live, claim.begun, claim.config)) is None:
            self.abort()
        else:
            result = None if trial.score is None else {self._rules.metric: trial.score}
            self._searcher.on_trial_complete(trial_id, result, error=result is None)

    def _tuner(self) -> tune.Tuner:
        # Tune pickles the name creator, so that must not hold this object.
        rules, tuning, numbers = self._rules, self._tuning, self._numbers
        name = re.sub(r"[^\w.=,-]+", "_", f"{rules.fleet}-{self._job.label}", flags=re.ASCII)[:80]
        bundles = [needs for each in (self._site.shape.trial, *self._site.shape.actors) if (needs := each.as_ray())]
        return tune.Tuner(
            # The lane holds these already. They are what a trial reads from `get_trial_resources`.
            tune.with_resources(tune_adapter.LaneTrial, tune.PlacementGroupFactory(bundles)),
            tune_config=tune.TuneConfig(
                search_alg=_Gate(self, self._searcher),
                scheduler=make_scheduler(tuning.scheduler, metric=rules.metric, mode=rules.mode, stop=tuning.stop),
                num_samples=self._recorder.remaining,
                trial_name_creator=lambda trial: f"{name}-{numbers[trial.trial_id]}",
                trial_dirname_creator=lambda trial: str(trial.trial_id),
            ),
            run_config=tune.RunConfig(
                name=name,
                storage_path=str(self._site.scratch / "tune"),
                # A Stopper keeps state, which must not carry over from sweep to sweep.
                stop=copy.deepcopy(tuning.stop),
                callbacks=list(tuning.callbacks()) if tuning.callbacks else None,
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        )


class _Gate(Searcher):
    """The searcher that Tune sees. Tune would score a trial by its last report, so its word on that is dropped."""

    def __init__(self, sweep: Sweep, searcher: SweepSearcher) -> None:
        super().__init__()
        self._sweep, self._searcher = sweep, searcher

    def suggest(self, trial_id: str) -> Any:
        return self._sweep.suggest(trial_id)

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        self._searcher.on_trial_result(trial_id, result)

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        pass

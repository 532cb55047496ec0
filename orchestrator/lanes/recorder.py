"""Writes a sweep's trials to the store as they end, and keeps only the leader's checkpoint there."""

import time
from collections import deque
from typing import Any

from sweepfleet.orchestrator.fleet.configs import encode
from sweepfleet.orchestrator.journal.attempts import Attempt
from sweepfleet.orchestrator.journal.models import AttemptResult, Failure, StopReason, Trial, TrialProgress, best_trial
from sweepfleet.orchestrator.lanes.live_trial import LiveTrial
from sweepfleet.orchestrator.lanes.messages import SweepSettings
from sweepfleet.orchestrator.search import Proposal, label, plain

NO_FINAL_MODEL = Failure.of("No model", "it saved no checkpoint. Send one: tune.report({}, checkpoint=...).")


class Recorder:
    def __init__(self, attempt: Attempt, settings: SweepSettings, *, batch: str, node: str) -> None:
        self._attempt, self._settings, self._batch, self._node = attempt, settings, batch, node
        self.writer = attempt.writer()
        self.finished = attempt.trials()
        taken = {trial.number for trial in self.finished}
        self.remaining = max(0, settings.trials - len(taken))
        self.unfinished = [each for each in attempt.progress() if each.number not in taken][: self.remaining]
        taken |= {each.number for each in self.unfinished}
        self._to_resume = deque(self.unfinished)
        self._numbers = (number for number in range(settings.trials + len(taken)) if number not in taken)

    def begin(self, proposal: Proposal) -> TrialProgress:
        """Number a trial. The searcher proposes the unfinished ones first, in order."""
        if self._to_resume:
            return self._to_resume.popleft()
        return TrialProgress(number=next(self._numbers), point=proposal.point, origin=proposal.origin)

    def record(self, live: LiveTrial, config: dict[str, Any]) -> Trial | None:
        """Returns None if another writer has taken the sweep over."""
        settings, checkpoints, failure = self._settings, live.checkpoints, live.failure
        begun, score = checkpoints.progress, checkpoints.scores.score
        if held_out := settings.held_out:
            score, failure = held_out.score, failure or (None if checkpoints.has_model else NO_FINAL_MODEL)
        elif not failure and score is None:
            failure = live.reported.lack_of_score(settings.metric)
        log = self._attempt.save_log(f"trial-{begun.number}", live.output())
        trial = Trial(
            number=begun.number,
            point=begun.point,
            origin=begun.origin,
            config=(as_json := plain(config)),
            exact_config=None if (exact := encode(config, label)) == as_json else exact,
            score=None if failure else score,
            metrics={} if failure else begun.metrics,
            saved=None if failure else settings.saved,
            reports=checkpoints.reports,
            error=failure and failure.with_log(log),
            log=log,
            batch=self._batch,
            node=self._node,
            started=live.started,
            ended=live.ended or live.started,
            peak_memory=live.slot.peak,
        )
        leader = best_trial(self.finished, settings.mode)
        leads = best_trial([*self.finished, trial], settings.mode) is trial
        if leads:
            trial = trial.model_copy(update={"checkpoint": checkpoints.stored_model()})
        if not self.writer.record(trial):
            return None
        self.finished.append(trial)
        checkpoints.discard_all_but(trial.checkpoint)
        if leads and leader and leader.checkpoint and not self._has_won(leader):
            self.writer.discard(leader.checkpoint)
        return trial

    def finish(self, ending: StopReason) -> AttemptResult | None:
        """Returns None if another writer has taken the sweep over."""
        trials = self._attempt.trials()
        best = best_trial(trials, self._settings.mode)
        trials = [trial if trial is best else trial.model_copy(update={"checkpoint": None}) for trial in trials]
        facts = {name: getattr(self._settings, name) for name in ("patience", "params", "run_date")}
        result = AttemptResult(trials=trials, ending=ending, batch=self._batch, time=time.time(), **facts)
        return None if self.writer.is_displaced() else self._attempt.finish(result)

    def _has_won(self, trial: Trial) -> bool:
        """A trial that won before the sweep was topped up is an earlier winner, and stays readable."""
        winners = (best_trial(each.trials, self._settings.mode) for each in self._attempt.results())
        return any(winner and winner.number == trial.number for winner in winners)

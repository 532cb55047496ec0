"""Writes a sweep's trials to the store as they end, and keeps only the leader's checkpoint there."""

from collections import deque
from typing import Any

from sweepfleet.orchestrator.lanes import tune_adapter
from sweepfleet.orchestrator.lanes.live_trial import LiveTrial
from sweepfleet.orchestrator.lanes.messages import Rules, lack_of_score
from sweepfleet.orchestrator.records.attempts import Attempt
from sweepfleet.orchestrator.records.models import Trial, TrialProgress, best_trial
from sweepfleet.orchestrator.search import Proposal


class Recorder:
    def __init__(self, attempt: Attempt, rules: Rules, *, batch: str, node: str) -> None:
        self._attempt, self._rules, self._batch, self._node = attempt, rules, batch, node
        self.finished = attempt.trials()
        taken = {trial.number for trial in self.finished}
        self.remaining = max(0, rules.trials - len(taken))
        self.unfinished = [each for each in attempt.progress() if each.number not in taken][: self.remaining]
        taken |= {each.number for each in self.unfinished}
        self._to_resume = deque(self.unfinished)
        self._numbers = (number for number in range(rules.trials + len(taken)) if number not in taken)

    def begin(self, proposal: Proposal) -> TrialProgress:
        """Number a trial. The searcher proposes the unfinished ones first, in order."""
        if self._to_resume:
            return self._to_resume.popleft()
        return TrialProgress(number=next(self._numbers), point=proposal.point, origin=proposal.origin)

    def record(self, live: LiveTrial, begun: TrialProgress, config: dict[str, Any]) -> Trial | None:
        """Returns None if another holder of this sweep has recorded that number first."""
        failure = live.failure
        if not failure and live.checkpoints.score is None:
            failure = lack_of_score(
                self._rules.metric, tune_adapter.own_metrics(live.last.result) if live.checkpoints.reports else None
            )
        log = self._attempt.save_log(f"trial-{begun.number}", live.output())
        trial = Trial(
            number=begun.number,
            point=begun.point,
            origin=begun.origin,
            config=config,
            score=None if failure else live.checkpoints.score,
            reports=live.checkpoints.reports,
            error=failure and failure.with_log(log),
            log=log,
            batch=self._batch,
            node=self._node,
            started=live.started,
            ended=live.ended or live.started,
            peak_memory=live.slot.peak,
        )
        leader = best_trial(self.finished, self._rules.mode)
        leads = best_trial([*self.finished, trial], self._rules.mode) is trial
        if leads:
            trial = trial.model_copy(update={"checkpoint": live.checkpoints.stored_best()})
        if not self._attempt.record(trial):
            return None
        self.finished.append(trial)
        live.checkpoints.drop_progress(keep=trial.checkpoint)
        if leads and leader and leader.checkpoint and not self._has_won(leader):
            self._attempt.store.delete_tree(leader.checkpoint.folder)
        return trial

    def _has_won(self, trial: Trial) -> bool:
        """A trial that won before the sweep was topped up is an earlier winner, and stays readable."""
        winners = (best_trial(each.trials, self._rules.mode) for each in self._attempt.conclusions())
        return any(winner and winner.number == trial.number for winner in winners)

"""Ends subsets: in the store, on the board, and with an eye on whether going on is pointless."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Literal

from sweepfleet.orchestrator.batch.board import Board
from sweepfleet.orchestrator.batch.history import SweepHistory
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.batch.work import Work
from sweepfleet.orchestrator.records.attempts import Attempt
from sweepfleet.orchestrator.records.failures import FailedSubset, by_cause
from sweepfleet.orchestrator.records.models import Conclusion, Failure, StopReason, WinnerRecord, best_trial

ALIKE_FAILURES = 5

Stage = Literal["pull", "sweep"]


class Outcomes:
    def __init__(
        self,
        spec: BatchSpec,
        batch: str,
        board: Board,
        history: SweepHistory,
        give_up: Callable[[Stage, Failure], None],
    ) -> None:
        self._spec, self._batch, self._board, self._history = spec, batch, board, history
        self._give_up = give_up
        self._lock = threading.Lock()
        self._failures: dict[Stage, list[FailedSubset]] = {"pull": [], "sweep": []}
        self._proven: set[Stage] = set()

    def passed(self, stage: Stage) -> None:
        self._proven.add(stage)

    def all_failed_alike(self, stage: Stage) -> bool:
        return not self._board.unfinished and self._fail_alike(stage)

    def empty(self, work: Work) -> None:
        self._spec.records.publish(work.subset, "empty", self._batch)
        self._board.update_subset(work.position, state="empty", reason=None)

    def conclude(self, work: Work, attempt: Attempt, ending: StopReason) -> None:
        fleet, trials = self._spec.fleet, attempt.trials()
        best = best_trial(trials, fleet.mode)
        trials = [trial if trial is best else trial.model_copy(update={"checkpoint": None}) for trial in trials]
        conclusion = attempt.conclude(
            Conclusion(trials=trials, ending=ending, patience=fleet.patience, batch=self._batch, time=time.time())
        )
        self._board.update_subset(work.position, trials=len(trials))
        if best:
            self._history.add(work.subset, self.won(work, attempt, conclusion, "done"), conclusion)
            return
        errors = [trial.error for trial in trials if trial.error] or [Failure.of("No score", "no trial was run")]
        commonest = Counter(error.cause for error in errors).most_common(1)[0][0]
        self.failed(work, next(error for error in errors if error.cause == commonest), "sweep")

    def won(
        self, work: Work, attempt: Attempt, conclusion: Conclusion, status: Literal["done", "unchanged"]
    ) -> WinnerRecord:
        """Make a concluded attempt's winner the subset's current one."""
        fleet, identity, trials = self._spec.fleet, self._spec.identity, conclusion.trials
        best = best_trial(trials, fleet.mode)
        assert best is not None
        assert best.score is not None
        winner = WinnerRecord(
            config=best.config,
            score=best.score,
            metric=fleet.metric,
            mode=fleet.mode,
            trial=best.number,
            checkpoint=best.checkpoint,
            attempt=attempt.folder,
            trials=len(trials),
            parts=identity.parts_for(work.snapshot.digest),
            code=identity.code,
            batch=conclusion.batch,
            time=conclusion.time,
            rows=work.snapshot.rows,
            data_bytes=work.snapshot.memory,
            peak_memory=max(trial.peak_memory for trial in trials),
            trial_seconds=sum(trial.ended - trial.started for trial in trials),
        )
        self._spec.records.publish(work.subset, "done", self._batch, winner=winner)
        self.passed("sweep")
        self._board.update_subset(
            work.position, state=status, reason=None, trials=len(trials), score=best.score, config=best.config
        )
        return winner

    def failed(self, work: Work, failure: Failure, stage: Stage) -> None:
        self._spec.records.publish(work.subset, "failed", self._batch, error=failure)
        with self._lock:
            self._failures[stage].append((work.subset.json, failure))
            self._board.update_subset(work.position, state="failed", reason=None, error=failure)
            if len(self._failures[stage]) == ALIKE_FAILURES and self._board.unfinished and self._fail_alike(stage):
                self._give_up(stage, failure)

    def _fail_alike(self, stage: Stage) -> bool:
        return stage not in self._proven and len(by_cause(self._failures[stage])) == 1

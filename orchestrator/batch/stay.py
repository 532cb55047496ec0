"""One stay of a sweep on a lane, from opening its attempt to what becomes of it afterwards."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from sweepfleet.cache.snapshots import Snapshots
from sweepfleet.orchestrator.batch.board import Board
from sweepfleet.orchestrator.batch.decisions import pin_key, room_to_grow
from sweepfleet.orchestrator.batch.history import SweepHistory
from sweepfleet.orchestrator.batch.outcomes import Outcomes
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.batch.work import Work
from sweepfleet.orchestrator.capacity import NodeType
from sweepfleet.orchestrator.lanes.lane import Lane, LaneLostError
from sweepfleet.orchestrator.lanes.messages import InfrastructureFault, Job, Report, Rows
from sweepfleet.orchestrator.records.attempts import Attempt
from sweepfleet.orchestrator.records.models import Failure, Opening

# A sweep that meets so many faults of the machine, with no trial scored between them, is taken to be their cause.
MAX_LOSSES = 6

Next = Literal["nothing", "queue", "pull"]


@dataclass(frozen=True)
class Stays:
    spec: BatchSpec
    batch: str
    types: tuple[NodeType, ...]
    snapshots: Snapshots
    board: Board
    history: SweepHistory
    outcomes: Outcomes

    def rows(self, work: Work) -> Rows:
        prepared = self.spec.identity.prepared_key(work.subset.id, work.snapshot.digest)
        return Rows(work.subset.values, work.snapshot, prepared if self.spec.fleet.prepare else None)

    def run(self, lane: Lane, work: Work, attempt: Attempt) -> tuple[Report, Next]:
        """Run the attempt on the lane, and say what the subset needs next."""
        spec, subset = self.spec, work.subset
        pin = pin_key(spec, self.snapshots, subset)
        spec.records.pin(pin, work.snapshot)
        opening = attempt.opening() or attempt.open(self._opening(work))
        room = room_to_grow(spec.fleet, self.types, lane.shape)
        job = Job(subset.label, self.rows(work), attempt, opening.starts, spec.seed(subset), frozenset(room))
        report = self._sweep(lane, work, job)
        self.board.warn(report.warnings)
        for shortage in {loss.shortage for loss in report.losses if loss.shortage in room}:
            if shortage == "memory":
                work.least_memory = int(room["memory"])
            else:
                work.least_gpu = room["gpu"]

        if report.ending:
            self.outcomes.conclude(work, attempt, report.ending)
        elif report.snapshot_missing and not work.pulled_again:
            work.pulled_again = True
            return report, "pull"
        elif failure := report.failure or self._last_straw(work, attempt, report, lambda loss: loss.shortage in room):
            self.outcomes.failed(work, failure, "sweep")
        else:
            return report, "queue"
        spec.records.unpin(pin)
        return report, "nothing"

    def _opening(self, work: Work) -> Opening:
        return Opening(
            subset=work.subset.json,
            metric=self.spec.fleet.metric,
            mode=self.spec.fleet.mode,
            parts=self.spec.identity.parts_for(work.snapshot.digest),
            space=self.spec.space.describe(),
            starts=self.history.starts(work.subset),
            batch=self.batch,
            time=time.time(),
        )

    def _sweep(self, lane: Lane, work: Work, job: Job) -> Report:
        board, position = self.board, work.position
        board.update_subset(position, state="running", reason="staging its data")
        with board.span(lane.id, position) as measured:
            try:
                report = lane.sweep(job, lambda trials: board.update_subset(position, trials=trials, reason=None))
            except LaneLostError as error:
                loss = InfrastructureFault(Failure.of("Lane lost", "its driver or its node died", str(error)))
                return Report(losses=[loss], driver_spent=True)
            measured.update(staging_seconds=report.staging_seconds, trial_seconds=report.trial_seconds)
        return report

    def _last_straw(
        self, work: Work, attempt: Attempt, report: Report, is_remedied: Callable[[InfrastructureFault], bool]
    ) -> Failure | None:
        if report.snapshot_missing:
            return Failure.of(
                "", "The snapshot is damaged in the store, although it was pulled again. Check the store."
            )
        losses = [loss for loss in report.losses if not is_remedied(loss)]
        scored = sum(trial.score is not None for trial in attempt.trials())
        work.losses = (work.losses if scored == work.scored else 0) + bool(losses)
        work.scored = scored
        if work.losses < MAX_LOSSES:
            return None
        failure = losses[-1].failure
        return failure.model_copy(update={"message": f"{failure.message} ({MAX_LOSSES} times in a row)"})

"""Whether a subset's sweep has to run, which attempt it is, and on what size of lane."""

from dataclasses import dataclass, replace

from sweepfleet.base.values import key_of
from sweepfleet.cache.snapshots import Snapshot, Snapshots
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.batch.work import Work
from sweepfleet.orchestrator.capacity import LaneShape, NeverFitsError, NodeType, lane_for
from sweepfleet.orchestrator.fleet.definition import Fleet
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.lanes.messages import Shortage
from sweepfleet.orchestrator.records.attempts import Attempt
from sweepfleet.orchestrator.records.models import Conclusion, best_trial


@dataclass(frozen=True)
class Decision:
    """`settled` is the attempt's conclusion if nothing is left to run."""

    attempt: Attempt
    settled: Conclusion | None


def pin_key(spec: BatchSpec, snapshots: Snapshots, subset: Subset) -> str:
    return key_of(subset.id, snapshots.key(spec.need(subset).query), spec.identity.parts)


def snapshot_at_hand(spec: BatchSpec, snapshots: Snapshots, subset: Subset) -> Snapshot | None:
    """Give the snapshot of an unfinished attempt, whatever its age, or else a fresh one. The source is not asked."""
    if not (spec.request.refresh or spec.request.force):
        pinned = spec.records.pinned(pin_key(spec, snapshots, subset))
        if pinned and spec.store.exists(pinned.file.path):
            return pinned
    return snapshots.fresh(spec.need(subset))


def decide(spec: BatchSpec, work: Work) -> Decision:
    records, subset, sweep = spec.records, work.subset.id, spec.identity.sweep_key(work.snapshot.digest)
    last = records.last_attempt_number(subset, sweep)
    if work.first_attempt is None:
        work.first_attempt = last + 1 if spec.request.force else 1
    attempt = records.attempt(subset, sweep, max(last, work.first_attempt))
    conclusion = attempt.conclusion() if attempt.number == last else None
    if conclusion and best_trial(conclusion.trials, spec.fleet.mode) is None:
        return Decision(records.attempt(subset, sweep, last + 1), None)
    return Decision(attempt, conclusion if conclusion and _is_enough(conclusion, spec.fleet) else None)


def shape_for(fleet: Fleet, types: tuple[NodeType, ...], work: Work, peak: int | None) -> LaneShape:
    resources = replace(fleet.resources, gpu=work.least_gpu) if work.least_gpu else fleet.resources
    return lane_for(resources, types, data_bytes=work.snapshot.memory, peak=peak, at_least=work.least_memory)


def room_to_grow(fleet: Fleet, types: tuple[NodeType, ...], lane: LaneShape) -> dict[Shortage, float]:
    """Give the next larger amount of memory, and of GPU, for which some node has room."""
    candidates: list[tuple[Shortage, float]] = [("memory", int(lane.trial.memory * step)) for step in (2, 1.5, 1.2)]
    if 0 < lane.trial.gpu < 1:
        candidates.append(("gpu", 1 / max(1, int(0.5 / lane.trial.gpu))))
    room: dict[Shortage, float] = {}
    for shortage, amount in candidates:
        resources = replace(fleet.resources, gpu=amount) if shortage == "gpu" else fleet.resources
        try:
            lane_for(resources, types, data_bytes=0, at_least=int(amount) if shortage == "memory" else 0)
        except NeverFitsError:
            continue
        room.setdefault(shortage, amount)
    return room


def _is_enough(conclusion: Conclusion, fleet: Fleet) -> bool:
    if len(conclusion.trials) >= fleet.trials:
        return True
    if conclusion.ending == "patience":
        return fleet.patience is not None and fleet.patience <= (conclusion.patience or 0)
    return conclusion.ending != "trials"

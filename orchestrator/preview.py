"""What a batch would do, worked out without changing anything."""

import statistics
import threading
from dataclasses import dataclass
from typing import Any, Literal

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.cache import sources
from sweepfleet.cache.store import is_url
from sweepfleet.orchestrator.batch.costs import Cost, Costs
from sweepfleet.orchestrator.batch.decisions import decide, first_attempt
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.batch.sweep_store import SweepStore
from sweepfleet.orchestrator.capacity import LaneShape, NodeType, Plan, lane_for, node_types, plan, this_machine
from sweepfleet.orchestrator.cluster import ray_session
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.records.attempts import Attempt
from sweepfleet.orchestrator.records.models import WinnerRecord


@dataclass(frozen=True)
class PlannedSubset:
    """`trials` is how many would run at most, and `data_bytes` is None before a first pull."""

    subset: Subset
    action: Literal["run", "skip"]
    reason: str
    trials: int = 0
    data_bytes: int | None = None


@dataclass(frozen=True)
class Preview:
    fleet: str
    shape: LaneShape
    plan: Plan
    subsets: list[PlannedSubset]
    notes: list[str]
    seconds: float | None
    node_hours: float | None

    def to_json(self) -> dict[str, Any]:
        trial = self.shape.trial
        return {
            "fleet": self.fleet,
            "per_trial": {"cpu": trial.cpu, "gpu": trial.gpu, "memory": trial.memory},
            "concurrent_trials": self.plan.concurrent_trials,
            "concurrent_sweeps": self.plan.concurrent_sweeps,
            "expected_seconds": self.seconds,
            "expected_node_hours": self.node_hours,
            "explanation": [*self.plan.explanation, *self.notes],
            "subsets": [
                {"subset": each.subset.json, "action": each.action, "reason": each.reason} for each in self.subsets
            ],
        }


def preview(spec: BatchSpec) -> Preview:
    fleet, limits, never = spec.fleet, spec.settings.limits, threading.Event()
    types = _node_types(spec)
    spec.store.check_format()
    subsets = spec.list_subsets(lambda query, rows: sources.fetch(spec.source, query, never, max_rows=rows))
    store, winners = SweepStore(spec, spec.snapshots_here()), spec.records.winners()
    planned = [_plan_subset(store, subset, winners.get(subset.id)) for subset in subsets]
    costs = Costs.of(winners.values())

    def fit(data_bytes: int) -> tuple[LaneShape, Plan]:
        shape = lane_for(fleet.resources, types, data_bytes=data_bytes, peak=costs.peak_memory(data_bytes))
        return shape, plan(shape, types, max_sweeps=limits.sweeps, max_nodes=limits.nodes)

    sizes = [each.data_bytes for each in planned if each.data_bytes is not None]
    shape, typical = fit(statistics.median_low(sizes or [0]))
    notes = list(spec.warnings)
    if not sizes and fleet.resources.memory is None:
        notes.append("Nothing has been pulled yet, so memory is planned as for a small subset.")
    if (largest := fit(max(sizes, default=0))[1]).concurrent_sweeps < typical.concurrent_sweeps:
        notes.append(f"The largest subset needs more memory: {largest.concurrent_sweeps} of its size run at once.")

    to_run = [each for each in planned if each.action == "run"]
    paces = [
        Cost.of(own).seconds_per_trial
        if (own := winners.get(each.subset.id))
        else costs.seconds_per_trial(each.data_bytes)
        for each in to_run
    ]
    if not to_run or None in paces:
        return Preview(fleet.name, shape, typical, planned, notes, None, None)
    sweeps = [(pace or 0) * each.trials / shape.parallel_trials for pace, each in zip(paces, to_run, strict=True)]
    lanes = min(len(sweeps), typical.concurrent_sweeps)
    seconds = max(*sweeps, sum(sweeps) / lanes)
    nodes = plan(shape, types, max_sweeps=lanes, max_nodes=limits.nodes).nodes
    return Preview(fleet.name, shape, typical, planned, notes, seconds, seconds * nodes / 3600)


def _node_types(spec: BatchSpec) -> tuple[NodeType, ...]:
    cluster = spec.settings.cluster
    if cluster.config:
        return node_types(cluster.config, live=False)
    if ray_session.is_embedded(cluster):
        return (this_machine(),)
    if cluster.address and is_url(cluster.address):
        raise SweepfleetError("`plan` cannot see a remote cluster's nodes. Set cluster.config to the cluster's YAML.")
    with ray_session.connected(cluster):
        return node_types(None, live=True)


def _plan_subset(sweeps: SweepStore, subset: Subset, winner: WinnerRecord | None) -> PlannedSubset:
    spec, fleet, at_hand = sweeps.spec, sweeps.spec.fleet, sweeps.rows_at_hand(subset)
    parts = spec.identity.parts_for(at_hand.snapshot.digest) if at_hand else spec.identity.parts
    changed = [name for name, digest in parts.items() if winner and winner.parts.get(name) != digest]
    change = f"{', '.join(changed)} changed" if changed else "--force" if spec.request.force else None

    if at_hand is None:
        if latest := sweeps.snapshots.latest(spec.need(subset).query):
            why = "--refresh" if spec.request.refresh else "its snapshot is out of date"
            reason = change or f"{why}: it trains again if its rows have changed"
            return PlannedSubset(subset, "run", reason, fleet.trials, latest.snapshot.memory)
        reason = change or ("its query or params changed" if winner else "new")
        return PlannedSubset(subset, "run", reason, fleet.trials, winner.data_bytes if winner else None)
    if not at_hand.snapshot.rows:
        return PlannedSubset(subset, "skip", "empty")
    stored, size = sweeps.read(subset, at_hand), at_hand.snapshot.memory
    decision = decide(fleet, stored, first_attempt(stored, force=spec.request.force))
    if decision.settled:
        return PlannedSubset(subset, "skip", "unchanged", data_bytes=size)
    if finished := Attempt(spec.store, f"{stored.folder}/{decision.attempt}").count_trials():
        change = f"{finished} of {fleet.trials} trials have finished"
    reason = change or ("its last sweep failed" if decision.attempt > 1 else "new")
    return PlannedSubset(subset, "run", reason, max(0, fleet.trials - finished), size)

"""What a batch would do, worked out without changing anything."""

import statistics
import threading
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.units import counted
from sweepfleet.cache import sources
from sweepfleet.cache.rows.index import Snapshot
from sweepfleet.cache.rows.query_rows import QueryRows
from sweepfleet.cache.store import Blob, DamagedRecordError, is_url
from sweepfleet.orchestrator.batch.executors.norm import StoredNorm
from sweepfleet.orchestrator.batch.executors.subset_reader import SubsetReader
from sweepfleet.orchestrator.batch.loop.usage import Estimates
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.capacity import LaneShape, NodeType, Plan, Prices, lane_for, node_types, plan, this_machine
from sweepfleet.orchestrator.cluster import ray_session
from sweepfleet.orchestrator.estimate import Estimator, Expected, PlannedSubset
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.attempts import Attempt
from sweepfleet.orchestrator.journal.cost import CostUnit
from sweepfleet.orchestrator.journal.fleet_records import damage
from sweepfleet.orchestrator.journal.models import WinnerRecord
from sweepfleet.orchestrator.journal.objections import Objection
from sweepfleet.orchestrator.journal.timings import read_timings
from sweepfleet.orchestrator.policy.stored import ChosenRows, StoredSubset, changes
from sweepfleet.orchestrator.policy.training import Compare, Finish, Run, decide, first_attempt


@dataclass(frozen=True)
class Preview:
    fleet: str
    shape: LaneShape
    plan: Plan
    subsets: list[PlannedSubset]
    notes: list[str]
    warnings: list[str]
    cost_unit: CostUnit
    expected: Expected | None = None
    """None until the fleet has a model."""
    objections: Sequence[Objection] = ()
    """Those that the list of subsets, and the rows that need no pull, already call for."""

    @property
    def explanation(self) -> list[str]:
        objections = (each.headline(self.fleet) for each in self.objections)
        return [*self.plan.explanation, *self.notes, *self.warnings, *objections]

    def to_json(self) -> dict[str, Any]:
        expected = self.expected
        costs = expected.by_subset if expected else [None] * len(self.subsets)
        return {
            "fleet": self.fleet,
            "per_trial": asdict(self.shape.trial),
            "concurrent_trials": self.plan.concurrent_trials,
            "concurrent_sweeps": self.plan.concurrent_sweeps,
            "expected_seconds": expected and expected.seconds,
            "expected_node_hours": expected and expected.node_hours,
            "expected_cost": expected and expected.cost,
            "expected_overhead_cost": expected and expected.overhead,
            "cost_unit": self.cost_unit,
            "lane_hours": expected and asdict(expected.lane_hours),
            "explanation": self.explanation,
            "warnings": self.warnings,
            "objections": [each.model_dump() for each in self.objections],
            "subsets": [
                {
                    "subset": each.subset.json,
                    "action": each.action,
                    "work": each.work,
                    "reason": each.reason,
                    "expected_cost": cost,
                }
                for each, cost in zip(self.subsets, costs, strict=True)
            ],
        }


def preview(spec: BatchSpec, loading_seconds: float = 0) -> Preview:
    """`loading_seconds` is what this process took to import the fleet, as that of a batch will."""
    fleet, limits, never = spec.fleet, spec.settings.limits, threading.Event()
    types = _node_types(spec)
    prices = Prices.of(spec.settings.cluster, types)
    spec.store.check_format()
    subsets = spec.list_subsets(lambda query, rows: sources.fetch(spec.source, query, never, max_rows=rows))
    reader = SubsetReader(spec, spec.snapshots_here(read_only=True), subsets)
    planned = [_plan_subset(reader, subset) for subset in subsets]
    estimates = Estimates.of(reader.usage.values(), read_timings(spec.store, fleet.name))

    def fit(data_bytes: int, most: int | None = limits.sweeps) -> tuple[LaneShape, Plan]:
        shape = lane_for(fleet.resources, types, data_bytes=data_bytes, peak=estimates.peak_memory(data_bytes))
        return shape, plan(shape, types, max_sweeps=most, max_nodes=limits.nodes)

    sizes = [each.data_bytes for each in planned if each.data_bytes is not None]
    shape, typical = fit(statistics.median_low(sizes or [0]))
    notes = [f"Time zone of queries: {spec.source.declared_zone()}."]
    notes += _about_pulls(reader.rows.own(subsets[0]), sum(each.is_pulled for each in planned))
    if not sizes and fleet.resources.memory is None:
        notes.append("Nothing has been pulled yet, so memory is planned as for a small subset.")
    if (largest := fit(max(sizes, default=0))[1]).concurrent_sweeps < typical.concurrent_sweeps:
        notes.append(f"The largest subset needs more memory: {largest.concurrent_sweeps} of its size run at once.")
    at_hand = {each.id: pull.snapshot for each in subsets if (pull := reader.rows.own(each).at_hand(each))}
    objections = StoredNorm(spec).checks(subsets).queries[0].objections(at_hand)
    warnings = [*spec.warnings, *filter(None, [spec.doubt])]
    found = Preview(fleet.name, shape, typical, planned, notes, warnings, prices.unit, objections=objections)
    if not reader.usage:
        return found
    estimator = Estimator(spec, estimates, fit, typical.concurrent_sweeps)
    expected = estimator.expected(planned, prices, loading_seconds)
    return replace(found, expected=expected, notes=notes + estimator.notes())


def _about_pulls(rows: QueryRows, to_pull: int) -> list[str]:
    ways = {
        "joined": "a few queries derived from `query`. Large subsets are pulled one by one",
        "scan": "one `scan`. `query` checks it on a sample, and on each subset that it has not agreed on yet",
        "own": "one query each",
    }
    notes = [f"The rows of {counted(to_pull, 'subset')} come from {ways[rows.way()]}."] if to_pull > 1 else []
    if rows.is_derived and rows.request.scan:
        notes.append("`scan` is not used, because the query for many subsets is derived from `query`.")
    if rows.asking_error:
        notes.append(f"The source could not be asked whether the rows have changed. {rows.asking_error}")
    return notes


def _node_types(spec: BatchSpec) -> tuple[NodeType, ...]:
    cluster = spec.settings.cluster
    ray_session.refuse_ray_client(cluster.address)
    if cluster.config:
        return node_types(cluster.config, live=False)
    if ray_session.is_embedded(cluster):
        return (this_machine(),)
    if cluster.address and is_url(cluster.address):
        raise SweepfleetError("`plan` cannot see a remote cluster's nodes. Set cluster.config to the cluster's YAML.")
    with ray_session.connected(cluster):
        return node_types(None, live=True)


def _plan_subset(reader: SubsetReader, subset: Subset) -> PlannedSubset:
    try:
        if rows := reader.rows.at_hand(subset):
            return _planned(reader.spec, subset, reader.read(subset, rows))
        is_pulled = reader.rows.own(subset).at_hand(subset) is None
        return replace(_planned_before_its_pull(reader, subset, is_pulled=is_pulled), is_pulled=is_pulled)
    except DamagedRecordError as error:
        return PlannedSubset(subset, damage(error).summary)


def _planned(spec: BatchSpec, subset: Subset, stored: StoredSubset) -> PlannedSubset:
    fleet, size, first = spec.fleet, stored.rows.memory, first_attempt(spec.policy, stored)
    match decide(spec.policy, stored, first):
        case Finish(status, _, failure, reason):
            why = failure.summary if failure else f"skipped: {reason}" if reason else status
            return PlannedSubset(subset, "unchanged" if status == "done" else why, data_bytes=size)
        case Compare():
            return PlannedSubset(subset, "its refit got worse", "sweep", fleet.trials + fleet.final_fit, size)
        case Run(task, _, reason, WinnerRecord() as model):
            return PlannedSubset(subset, reason, model.work, int(task == "final fit"), size)
        case Run("refit", _, reason):
            return PlannedSubset(subset, reason, "refit", 1 + fleet.final_fit, size)
        case Run(_, attempt, reason):
            if finished := Attempt(spec.store, attempt).count_trials():
                reason = f"{finished} of {fleet.trials} trials have finished"
            return PlannedSubset(subset, reason, "sweep", max(0, fleet.trials - finished) + fleet.final_fit, size)


def _planned_before_its_pull(reader: SubsetReader, subset: Subset, *, is_pulled: bool) -> PlannedSubset:
    """Nobody knows the rows yet, so plan for new ones."""
    spec, winner = reader.spec, reader.winner(subset.id)
    latest = reader.rows.own(subset).stored(subset)
    tables = reader.rows.tables(subset)
    size = winner.data_bytes if winner else None
    if latest:
        size = latest.memory + sum(each.memory for rows in tables.values() if (each := rows.stored(subset)))
    unknown = Snapshot(digest="unknown", rows=1, memory=0, file=Blob(path="", size=0, checksum=""))
    stored = reader.read(subset, ChosenRows(unknown, 0))
    found = replace(_planned(spec, subset, stored), data_bytes=size)
    if spec.request.force or not winner:
        return found
    if changed := [name for name in changes(winner, stored.parts) if name != "rows"]:
        return replace(found, reason=f"{', '.join(changed)} changed")
    if not latest:
        return replace(
            found, reason=found.reason if spec.fleet.retune else "it has no snapshot for this query and params"
        )
    why = "--refresh" if spec.request.refresh else "its snapshot may be out of date"
    if not is_pulled and (stale := [name for name, rows in tables.items() if not rows.at_hand(subset)]):
        why = f'the table "{stale[0]}" has no fresh snapshot'
    if found.work == "sweep" and spec.fleet.retune:
        why = found.reason
    return replace(found, reason=f"{why}: it trains again if its rows have changed")

"""The dispatcher's soft state: the latest claims, set against what Ray reports. It reads no clock and calls no Ray."""

import uuid
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from sweepfleet.orchestrator.capacity.admission import decide
from sweepfleet.orchestrator.capacity.claims import Claim, Grant, HeldLane, Node, Standing
from sweepfleet.orchestrator.capacity.ray_internals import NodeReport
from sweepfleet.orchestrator.capacity.shapes import Bundle, LaneShape

QUIET = 5.0
"""Seconds of silence after which no room is kept for a batch's wants."""
GONE = 20.0
"""Seconds of silence after which a batch is forgotten. Any group that it still holds then counts as outside use."""
LAG = 4.0
"""Seconds by which Ray's reports may trail the truth."""
SHUNNED = 30.0
"""Seconds for which a shape is not offered a node on which Ray did not place it."""


class Ledger:
    """Answers claims. `earlier_lanes` are those that were open before this ledger was."""

    def __init__(self, now: float, earlier_lanes: Iterable[str] = ()) -> None:
        self._began = now
        self._unclaimed = set(earlier_lanes)
        self._standings: dict[str, Standing] = {}
        self._heard: dict[str, float] = {}
        self._reports: Sequence[NodeReport] = ()
        self._first_seen: dict[str, float] = {}
        self._unplaced: dict[str, float] = {}
        self._released: list[tuple[float, HeldLane]] = []
        self._shunned: dict[tuple[str, LaneShape], float] = {}
        self._nodes: list[Node] = []
        self._ids = iter(lambda: uuid.uuid4().hex[:12], "")

    def observe(self, reports: Sequence[NodeReport], now: float) -> None:
        """Take in Ray's view of the nodes."""
        self._reports = reports
        self._first_seen = {report.id: self._first_seen.get(report.id, now) for report in reports}
        for batch in [batch for batch, heard in self._heard.items() if now - heard > GONE]:
            self._forget(batch)
        self._released = [(when, lane) for when, lane in self._released if now - when < LAG]
        self._shunned = {pair: when for pair, when in self._shunned.items() if now - when < SHUNNED}
        self._reconcile(now)

    def restate(self, claim: Claim, now: float) -> Grant:
        """Replace the batch's claim, and answer it."""
        batch = claim.batch
        last = self._standings.get(batch) or Standing(replace(claim, held=()), newcomer=True, served=False)
        last_heard = self._heard.get(batch, now)
        standing = self._standings[batch] = last.later(claim, now - last_heard)
        self._heard[batch] = now
        if {lane.id: lane.node for lane in last.claim.held} != {lane.id: lane.node for lane in claim.held}:
            for lane in self._release(last.claim.held, claim.held, now):
                # Ray does not say which devices outside jobs are on, so a lane can fail to fit where the sums say so.
                if lane.node and last_heard - self._unplaced.get(lane.id, now) > LAG:
                    self._shunned[lane.node, lane.shape] = now
            self._reconcile(now)

        self._unclaimed.difference_update(lane.id for lane in claim.held)
        if self._unclaimed and now - self._began < GONE:
            grant = Grant(reason="the dispatcher has restarted, and waits to hear from the other batches")
        else:
            grant = decide(batch, [self._as_of(other, now) for other in self._standings], self._nodes, self._ids)
        self._standings[batch] = standing.after(grant)
        self._release(claim.held, self._standings[batch].claim.held, now)
        self._unplaced.update((opening.id, now) for opening in grant.open if opening.node)
        return grant

    def leave(self, batch: str, now: float) -> None:
        if standing := self._standings.get(batch):
            self._forget(batch)
            self._release(standing.claim.held, (), now)

    def has_seen(self, nodes: Iterable[str]) -> bool:
        return all(node in self._first_seen for node in nodes)

    def is_empty(self) -> bool:
        return not self._standings

    def _as_of(self, batch: str, now: float) -> Standing:
        standing, silence = self._standings[batch], now - self._heard[batch]
        if silence > QUIET:
            return replace(standing, claim=replace(standing.claim, wanted=()))
        # Waits are compared among batches, so each is brought up to this instant.
        return replace(standing, waited=standing.waited + silence)

    def _forget(self, batch: str) -> None:
        del self._standings[batch], self._heard[batch]

    def _release(self, before: Sequence[HeldLane], after: Sequence[HeldLane], now: float) -> list[HeldLane]:
        """Note the lanes that have gone, since Ray will go on reporting their groups for a moment."""
        still_held = {lane.id for lane in after}
        gone = [lane for lane in before if lane.node and lane.id not in still_held]
        self._released.extend((now, lane) for lane in gone)
        return gone

    def _reconcile(self, now: float) -> None:
        """Work out what is in use on each node other than by our lanes."""
        held = [lane for standing in self._standings.values() for lane in standing.claim.held]
        self._unplaced = {lane.id: self._unplaced[lane.id] for lane in held if lane.id in self._unplaced}
        lanes: dict[str | None, list[HeldLane]] = defaultdict(list)
        for lane in (*held, *(lane for _, lane in self._released)):
            lanes[lane.node].append(lane)
        shunned: dict[str, set[LaneShape]] = defaultdict(set)
        for node, shape in self._shunned:
            shunned[node].add(shape)

        self._nodes = []
        for report in self._reports:
            outside, placed = _outside_use(report, lanes[report.id])
            for lane in placed:
                self._unplaced.pop(lane.id, None)
            # A node that has just joined most likely belongs to a lane that has yet to notice it.
            if lanes[None] and not lanes[report.id] and now - self._first_seen[report.id] < LAG:
                outside = report.size
            refuses = frozenset(shunned[report.id])
            self._nodes.append(
                Node(report.id, report.size, report.type_name, report.head, report.draining, outside, refuses)
            )


def _outside_use(report: NodeReport, lanes: Sequence[HeldLane]) -> tuple[Bundle, list[HeldLane]]:
    """Give the use that `lanes` do not account for, and those of them that Ray has placed.

    A report gives each group's size but not its owner. Sizes are enough, since groups of one size are interchangeable.
    """
    groups = list(report.groups)
    cpu, gpu, memory = report.used.cpu, report.used.gpu, report.used.memory

    def account_for(size: Bundle) -> bool:
        nonlocal cpu, gpu, memory
        for group in groups:
            if abs(group.cpu - size.cpu) < 0.01 and abs(group.gpu - size.gpu) < 0.01 and group.memory == size.memory:
                groups.remove(group)
                cpu, gpu, memory = cpu - group.cpu, gpu - group.gpu, memory - group.memory
                return True
        return False

    placed = []
    for lane in lanes:
        shape = lane.shape
        if account_for(shape.held_in_ray):
            placed.append(lane)
        elif lane.node_type:
            account_for(shape.scout_for(lane.node_type))
        if workers := shape.workers_per_trial:
            for _ in range(shape.parallel_trials):
                account_for(Bundle(workers * shape.trial.cpu, workers * shape.trial.gpu))
    return Bundle(max(0, round(cpu, 4)), max(0, round(gpu, 4)), max(0, memory)), placed

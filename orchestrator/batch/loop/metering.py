"""Charges each lane's time to the subsets that took it, and measures what later estimates rest on."""

import math
import statistics
from collections.abc import Iterator

from sweepfleet.base.frozen import replace
from sweepfleet.orchestrator.batch.loop.state import LoopState
from sweepfleet.orchestrator.batch.loop.usage import Usage
from sweepfleet.orchestrator.batch.loop.work import Work
from sweepfleet.orchestrator.capacity import NodeType
from sweepfleet.orchestrator.journal.batches import BatchState
from sweepfleet.orchestrator.journal.models import AttemptResult
from sweepfleet.orchestrator.journal.timings import Step, Timings
from sweepfleet.orchestrator.lanes.messages import BlockResult, VisitResult


def lane_placed(state: LoopState, lane: str, kind: NodeType | None) -> LoopState:
    """`kind` is None if the node has gone before it could be asked."""
    permit, prices = state.lanes[lane].permit, state.rules.prices
    kind = kind or permit.node_type or state.rules.types[0]
    if prices.lacks(kind):
        state = state.warn([f'[cluster.prices] has no price for "{kind.name}", so the cost counts it at the highest.'])
    return state.with_lane(lane, {"node_type": kind.name, "rate": prices.rate(permit.shape, kind)})


def block_ended(state: LoopState, lane: str, result: BlockResult) -> LoopState:
    """Each subset pays for its own visit, and they share the rest of the block. That is all of it if a lane is lost."""
    held = state.lanes[lane]
    if result.going_on is not None and not result.visits:
        return state
    length = state.now - held.shown.spans[-1].started
    own = {position: sum(visit.steps.values()) for position, visit in result.visits.items()}
    own = own or dict.fromkeys(held.block, 0.0)
    if result.going_on is not None:
        own[result.going_on] = max(0, length - sum(own.values()))
    # A visit that went on after its block was cut has paid for its beginning already.
    scale = length / total if (total := sum(own.values())) > length else 1
    rest = max(0, length - total) / len(own)
    steps = (
        step
        for position, visit in result.visits.items()
        for step in _measured(state, state.subsets[position], visit, rest, held.shown.hosts)
    )
    state = replace(state, estimates=state.estimates.measured(steps))
    for position, seconds in own.items():
        cost = (seconds * scale + rest) * (held.shown.rate or 0) / 3600
        state = state.with_work(position, cost=state.subsets[position].cost + cost)
    return state


def timings_after(state: LoopState, ended: BatchState) -> Timings | None:
    """Give what the next batch is to go by, if this one has had a lane and no check has cut it short."""
    lanes = [
        (lane.placed, lane.ready, lane.closed, sum((span.ended or span.started) - span.started for span in lane.spans))
        for lane in ended.lanes
        if lane.placed and lane.ready and lane.closed
    ]
    if not (lanes and state.first_claim and ended.ended) or state.gate.has_stopped_the_batch:
        return None
    pulls = Timings().plus(("pull", 0, each.pull_seconds) for each in ended.subsets if each.pulled)
    first_rows = state.first_claim - state.began if pulls.steps else 0
    timings = state.estimates.timings.updated_by(pulls)
    if not ended.is_whole and len(ended.subsets) < timings.subsets / 2:
        # A run of a few subsets says little about how long a night takes to start and to end.
        return timings
    # A batch that ran out of time may have waited for a pull long after its last lane had gone.
    wound_down_from = state.now if state.is_out_of_time else max(closed for _, _, closed, _ in lanes)
    return timings.model_copy(
        update={
            "subsets": len(ended.subsets),
            "start_up": min(placed for placed, *_ in lanes) - ended.started - first_rows,
            "first_rows": first_rows or timings.first_rows,
            "lane_start": statistics.fmean(ready - placed for placed, ready, *_ in lanes),
            "lane_idle": statistics.fmean(max(0, closed - ready - busy) for _, ready, closed, busy in lanes),
            "wind_down": max(0, ended.ended - wound_down_from),
        }
    )


def _measured(
    state: LoopState, work: Work, visit: VisitResult, rest: float, hosts: int
) -> Iterator[tuple[Step, int, float]]:
    """Give what each step took beyond its trials. `rest` is the visit's share of its block's own time."""
    if visit.failure or visit.faults or not visit.steps:
        return
    steps = dict(visit.steps)
    steps[next((step for step in steps if step != "staging"), "staging")] += rest
    model = work.own or (work.to_forecast and work.to_forecast.serving)
    size = model.data_bytes if model and not work.training else work.rows.memory
    for step in ("staging", "evaluate", "forecast"):
        if step in steps:
            yield step, size, steps[step]
    for run, value in visit.tasks:
        if not (isinstance(value, AttemptResult) and value.is_scored):
            continue
        if run.model:
            yield run.task, size, steps[run.task] - Usage.of(run.model).best_trial
        elif trials := [each.ended - each.started for each in value.trials if each.batch == state.rules.batch]:
            per_round = steps[run.task] / math.ceil(len(trials) / hosts)
            yield run.task, size, max(0, per_round - statistics.fmean(trials))

"""The way of one lane: claim it from the dispatcher, give it one block after another, and release it."""

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.frozen import replace
from sweepfleet.base.units import format_duration
from sweepfleet.orchestrator.batch.loop import deadline_steps, metering, queues
from sweepfleet.orchestrator.batch.loop import messages as m
from sweepfleet.orchestrator.batch.loop.state import BatchLane, LoopState
from sweepfleet.orchestrator.batch.loop.waiting import LEAST_BLOCK_SECONDS, MAX_BLOCK_SUBSETS, Waiter, WaitingLine
from sweepfleet.orchestrator.capacity import Grant, HeldLane, LaneRequest, NodeType
from sweepfleet.orchestrator.journal.batches import LaneState, Span
from sweepfleet.orchestrator.lanes.messages import BlockResult

MAX_FAILED_STARTS = 5

# A warm lane is kept this long while the batch's next subset is being pulled, unless another batch wants its room.
_LINGER_SECONDS = 10
# A lane meant for a node that exists is placed at once, unless an outside job got there first.
_OVERDUE_SECONDS = 2
_PLACEMENT_SECONDS = 15
# Asking the dispatcher costs as much as a short trial, so its answer holds for this long.
_KEPT_SECONDS = 1
_STARTING = "a lane is starting"


def claim(state: LoopState) -> LoopState:
    """Tell the dispatcher what has changed. A batch with nothing to train never does."""
    if state.offered is not None or not state.claim_due or not (state.waiting or state.lanes or state.past_lanes):
        return state
    wanted = state.waiting.counts()
    for lane in state.lanes_that_are("placing", "starting"):
        if shape := next((shape for shape, count in wanted.items() if count and lane.permit.shape.holds(shape)), None):
            wanted[shape] -= 1
        elif lane.stage == "placing" or not _more_to_come(state):
            state = release(state, lane)
    rules, lanes = state.rules, state.lanes_that_are("placing", "starting", "idle", "busy")
    held = tuple(HeldLane(each.permit.id, each.permit.shape, each.shown.node, each.stage != "idle") for each in lanes)
    wants = tuple((shape, count) for shape, count in wanted.items() if count)
    request = LaneRequest(
        rules.batch, rules.priority, rules.limits.sweeps, rules.limits.nodes, rules.types, held, wants
    )
    offered = frozenset(lane.id for lane in held if not lane.busy)
    state = replace(state, offered=offered, claim_due=False, first_claim=state.first_claim or state.now)
    return state.give(m.ClaimLanes(request))


def granted(state: LoopState, grant: Grant) -> LoopState:
    """A lane that became idle since the claim waits for the next one, which may hand its room to another batch."""
    offered, state = state.offered or (), replace(state, offered=None)
    if state.stopping:
        return state
    unwanted = (
        lane for lane in state.lanes_that_are("placing", "starting", "idle") if lane.permit.id in grant.give_back
    )
    state = release(state, *unwanted)
    for lane in state.lanes_that_are("idle"):
        if lane.permit.id in offered:
            state = _put_to_work(state.with_lane(lane.permit.id, kept_at=state.now), lane)
    for permit in grant.open:
        shown = LaneState(id=permit.id, hosts=permit.shape.parallel_trials, opened=state.now)
        lanes = {**state.lanes, permit.id: BatchLane(permit, shown, "placing", state.now)}
        state = replace(state, lanes=lanes).give(m.OpenLane(permit))
    return _explain(state, grant)


def go_on(state: LoopState) -> LoopState:
    """Start a lane's next block without asking the dispatcher, if that has only just let the batch keep the lane."""
    for lane in state.lanes_that_are("idle") if state.waiting else ():
        if lane.since == state.now and state.now - lane.kept_at < _KEPT_SECONDS:
            others_wait, state = state.claim_due, _put_to_work(state, lane)
            state = replace(state, claim_due=others_wait and not _are_all_busy(state))
    return state


def placed(state: LoopState, lane: str, node: str, kind: NodeType | None) -> LoopState:
    if not _is(state, lane, "placing"):
        return state
    state = metering.lane_placed(state, lane, kind)
    return replace(state.with_lane(lane, {"node": node, "placed": state.now}, stage="starting"), claim_due=True)


def ready(state: LoopState, lane: str) -> LoopState:
    if not _is(state, lane, "starting"):
        return state
    return replace(state.with_lane(lane, {"ready": state.now}, stage="idle"), failed_starts=0, claim_due=True)


def failed_to_start(state: LoopState, lane: str, error: BaseException) -> LoopState:
    if not _is(state, lane, "placing", "starting"):
        return state
    state = replace(release(state, state.lanes[lane]), failed_starts=state.failed_starts + 1, claim_due=True)
    if state.failed_starts >= MAX_FAILED_STARTS and not state.lanes_that_are("busy"):
        return state.broken(SweepfleetError(f"{state.failed_starts} lanes in a row died as they started: {error}"))
    return state


def block_ended(state: LoopState, lane: str, result: BlockResult) -> LoopState:
    """If one subset's visit is `going_on`, the lane stays busy with that."""
    state = metering.block_ended(state, lane, result)
    before, visits = state.lanes[lane], result.visits.values()
    *earlier, span = before.shown.spans
    if len(before.block) > 1 or span.task == "forecast":
        state = replace(state, pace=(state.now - before.since) / max(len(visits), 1) or None)
    times = {name: sum(getattr(visit, name) for visit in visits) for name in ("staging_seconds", "trial_seconds")}
    spans = (*earlier, span.model_copy(update={"ended": state.now, "subsets": len(visits), **times}))
    state = replace(state, claim_due=True)
    if (position := result.going_on) is not None:
        rest = Span(subset=position, started=state.now, task=state.subsets[position].task)
        return state.with_lane(lane, {"spans": (*spans, rest) if visits else before.shown.spans}, block=(position,))
    state = state.with_lane(lane, {"spans": spans}, cached=result.cached or before.cached, block=())
    if before.stage == "releasing":
        return _forget_if_gone(state, lane)
    return release(state, before) if result.runner_spent else state.with_lane(lane, stage="idle")


def tick(state: LoopState) -> LoopState:
    for lane in state.lanes_that_are("placing"):
        if state.now - lane.since > (_PLACEMENT_SECONDS if lane.permit.node else state.rules.limits.node_wait):
            state = release(state, lane)
    return replace(state, claim_due=True)


def release(state: LoopState, *lanes: BatchLane) -> LoopState:
    for lane in lanes:
        state = state.with_lane(lane.permit.id, stage="releasing").give(m.ReleaseLane(lane.permit.id))
    return state


def released(state: LoopState, lane: str) -> LoopState:
    return _forget_if_gone(state.with_lane(lane, {"closed": state.now}), lane)


def _forget_if_gone(state: LoopState, lane: str) -> LoopState:
    shown = state.lanes[lane].shown
    if shown.closed is None or (shown.spans and shown.spans[-1].ended is None):
        return state
    lanes = {name: each for name, each in state.lanes.items() if name != lane}
    return replace(state, lanes=lanes, past_lanes=(*state.past_lanes, shown))


def _put_to_work(state: LoopState, lane: BatchLane) -> LoopState:
    if state.is_backed_up:
        return state
    name, shape, all_lanes = lane.permit.id, lane.permit.shape, state.lanes_that_are("idle", "busy")
    promised = {each.promised for each in all_lanes if each.permit.id != name and each.promised}
    on_node = (each.cached for each in all_lanes if each.shown.node == lane.shown.node)
    here = frozenset(filter(None, [lane.promised])).union(*on_node) - promised

    def next_large(line: WaitingLine) -> Waiter | None:
        return line.last_for(shape) if state.failed_trainings else line.next_for(shape, here=here, elsewhere=promised)

    lanes = len(state.lanes_that_are("placing", "starting", "idle", "busy"))
    block = state.waiting.block_for(shape, lanes=lanes, pace=state.pace)
    if block and _would_be_fuller_soon(state, lane, block):
        return state
    # A sweep for which there is no time any more leaves the line.
    while not block and (first := next_large(state.waiting)) and first.rank:
        if _may_have_a_better_sweep_soon(state, lane):
            return state
        if queues.sweep_until(state, state.subsets[first.position]):
            break
        state = queues.await_time(replace(state, waiting=state.waiting.minus(first)), first.position)
    block = block or [*filter(None, [next_large(state.waiting)])]
    if not block:
        return state if _lingers(state, lane) else release(state, lane)
    state, positions = replace(state, waiting=state.waiting.minus(*block)), tuple(each.position for each in block)
    for position in positions:
        state = deadline_steps.visit_begins(state, position).with_work(
            position, stage="running", staging=block[0].seconds is None
        )
    following = next_large(state.waiting)
    span = Span(subset=positions[0], subsets=len(block), started=state.now, task=state.subsets[positions[0]].task)
    shown = {"spans": (*lane.shown.spans, span)}
    state = state.with_lane(name, shown, stage="busy", block=positions, promised=following and following.checksum)
    works, prefetch = tuple(state.subsets[each] for each in positions), following and state.subsets[following.position]
    return state.give(m.RunBlock(name, works, frozenset(queues.room_to_grow(state.rules, shape)), prefetch))


def _would_be_fuller_soon(state: LoopState, lane: BatchLane, block: list[Waiter]) -> bool:
    """Lanes that keep up with the look-ups would otherwise take a few subsets at a time, at a block's cost each."""
    seconds = sum(max(waiter.seconds or 0, state.pace or 0) for waiter in block)
    on_their_way = state.count("reading", "awaiting pull", "pulling")
    is_short = seconds < LEAST_BLOCK_SECONDS and len(block) < min(on_their_way, MAX_BLOCK_SUBSETS)
    return is_short and state.now - lane.since < LEAST_BLOCK_SECONDS


def _may_have_a_better_sweep_soon(state: LoopState, lane: BatchLane) -> bool:
    """The subset that has just left the lane may belong in front of the sweeps that are in line."""
    last = state.subsets[lane.shown.spans[-1].subset] if lane.shown.spans else None
    return last is not None and last.will_want_a_sweep and state.now - lane.since < _LINGER_SECONDS


def _explain(state: LoopState, grant: Grant) -> LoopState:
    """Say why subsets wait, and give up once the batch has had no node for too long, unless other batches hold them."""
    placing, reason = state.lanes_that_are("placing"), grant.reason
    if needs_node := any(not lane.permit.node for lane in placing):
        reason = "waiting for the autoscaler to start a node"
    elif any(state.now - lane.since > _OVERDUE_SECONDS for lane in placing):
        reason = reason or "the cluster has no room where a lane was granted; another Ray job may have taken it"
    elif state.lanes_that_are("placing", "starting") and not (reason and state.lanes_that_are("busy")):
        reason = _STARTING
    has_node = any(lane.shown.node for lane in state.lanes_that_are("starting", "idle", "busy"))
    if has_node or not state.waiting or (grant.in_line and not needs_node):
        return replace(state, waiting_for=reason, without_node_since=None)
    since, limit = state.without_node_since or state.now, state.rules.limits.node_wait
    if state.now - since > limit and state.timetable and not state.timetable.unserved:
        state = state.warn(
            [f"The sweeps are put off, since no lane came within limits.node_wait: {reason}."]
        ).out_of_time()
    elif state.now - since > limit:
        state = state.broken(
            SweepfleetError(
                f"No lane came within limits.node_wait, {format_duration(limit)}: {reason}. "
                "See `ray status` and the autoscaler's log, or raise limits.node_wait. Finished trials are kept."
            )
        )
    return replace(state, waiting_for=reason, without_node_since=since)


def _lingers(state: LoopState, lane: BatchLane) -> bool:
    if (table := state.timetable) and not table.sweeps_began and table.parked:
        return True
    return _more_to_come(state) and state.now - lane.since < _LINGER_SECONDS


def _more_to_come(state: LoopState) -> bool:
    """A block of many may come back unfinished, and a subset that is being published may still need its forecast."""
    if any(len(lane.block) > 1 for lane in state.lanes.values()):
        return True
    if state.timetable and state.count("checking", "publishing", "writing", "parked"):
        return True
    unpredicted = state.count("checking", "publishing") if state.rules.predicts else 0
    return unpredicted + state.count("reading", "awaiting pull", "pulling", "held", "comparing") > 0


def _are_all_busy(state: LoopState) -> bool:
    """Then the dispatcher has nothing to decide that cannot wait for the next tick."""
    return all(lane.stage == "busy" for lane in state.lanes.values())


def _is(state: LoopState, lane: str, *stages: str) -> bool:
    return lane in state.lanes and state.lanes[lane].stage in stages

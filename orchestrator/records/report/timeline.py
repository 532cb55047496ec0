"""What a batch cost: its pulls, where its lanes' time went, and its sweeps by node and lane."""

from collections import Counter, defaultdict
from typing import Any

from sweepfleet.orchestrator.records.batches import LaneState, Span
from sweepfleet.orchestrator.records.fleet_records import FleetRecords
from sweepfleet.orchestrator.records.status import BatchStatus, FleetStatus

USES = ("training", "between trials", "staging", "start-up", "idle", "not measured")

_HAD_ROWS = ("waiting", "running", "done", "unchanged")


class Timeline:
    """`lane_seconds` is by use, and `chart` is JSON for timeline.js."""

    def __init__(self, batch: BatchStatus) -> None:
        subsets = batch.state.subsets
        lanes = sorted((lane for lane in batch.state.lanes if lane.node), key=_placed)
        nodes_of = defaultdict(set)
        for lane in lanes:
            for span in lane.spans:
                nodes_of[span.subset].add(lane.node)
        had_rows = (each for position, each in enumerate(subsets) if each.state in _HAD_ROWS or position in nodes_of)
        self.batch = batch
        self.pulls_made = sum(each.pulled for each in subsets)
        self.pulls_saved = sum(not each.pulled for each in had_rows)
        self.pull_seconds = sum(each.pull_seconds for each in subsets)
        self.lane_seconds = _lane_seconds(lanes, batch.until)
        self.lanes = len(lanes)
        self.nodes = len({lane.node for lane in lanes})
        self.sweeps = len(nodes_of)
        self.trials = sum(subsets[position].trials for position in nodes_of)
        self.moved = sum(len(nodes) > 1 for nodes in nodes_of.values())
        self.chart = _chart(batch, lanes)


def read_timelines(records: FleetRecords, status: FleetStatus) -> list[Timeline]:
    """The recent batches, newest first, and however old they are, those of the newest winner and of most winners."""
    batches = {batch.state.id: batch for batch in status.batches}
    winners = sorted((each.winner for each in status.subsets if each.winner), key=lambda winner: -winner.time)
    makers = [winner.batch for winner in winners]
    for maker in {*makers[:1], *dict(Counter(makers).most_common(1))} - batches.keys():
        if state := records.batch(maker):
            batches[maker] = BatchStatus.of(state)
    return [Timeline(batches[name]) for name in sorted(batches, reverse=True)]


def first_shown(timelines: list[Timeline]) -> Timeline | None:
    """The batch that trained last: one in which all was unchanged has nothing to draw."""
    trained = [each for each in timelines if each.sweeps] or timelines
    return max(trained, key=lambda each: (each.batch.phase == "running", each.batch.until), default=None)


def _lane_seconds(lanes: list[LaneState], until: float) -> dict[str, float]:
    seconds = dict.fromkeys(USES, 0.0)
    for lane in lanes:
        closed = lane.closed or until
        ready = lane.ready or closed
        seconds["start-up"] += ready - _placed(lane)
        seconds["idle"] += closed - ready
        for span in lane.spans:
            length = (span.ended or until) - span.started
            seconds["idle"] -= length
            # A sweep reports its times when it ends, so one that still runs, or whose lane was lost, has none.
            if not (span.staging_seconds or span.trial_seconds):
                seconds["not measured"] += length
                continue
            training = min(span.trial_seconds / lane.hosts, length - span.staging_seconds)
            seconds["staging"] += span.staging_seconds
            seconds["training"] += training
            seconds["between trials"] += length - span.staging_seconds - training
    return {use: spent for use, spent in seconds.items() if spent > 0}


def _chart(batch: BatchStatus, lanes: list[LaneState]) -> dict[str, Any]:
    state, until = batch.state, batch.until
    last_starts: dict[int, float] = defaultdict(float)
    for span in (span for lane in lanes for span in lane.spans):
        last_starts[span.subset] = max(last_starts[span.subset], span.started)

    def since(moment: float | None) -> float:
        return round((moment or until) - state.started, 2)

    def drawn(span: Span, lane: LaneState) -> dict[str, Any]:
        subset = state.subsets[span.subset]
        outcome: str = batch.shown(subset.state)
        if span.started < last_starts[span.subset] or outcome not in ("done", "failed", "running"):
            outcome = "interrupted"
        return {
            "label": subset.label,
            "outcome": outcome,
            "start": since(span.started),
            "end": since(span.ended),
            "staging": round(span.staging_seconds, 2),
            "training": round(span.trial_seconds / lane.hosts, 2),
        }

    numbers = {lane.id: number for number, lane in enumerate(state.lanes, start=1)}
    rows_by_node: dict[str, list[list[dict[str, Any]]]] = defaultdict(list)
    for lane in lanes:
        shown = {
            "number": numbers[lane.id],
            "start": since(_placed(lane)),
            "ready": since(lane.ready or lane.closed),
            "end": since(lane.closed),
            "sweeps": [drawn(span, lane) for span in lane.spans],
        }
        # A lane that follows another on its node takes that one's row, so the rows show what ran at once.
        rows = rows_by_node[lane.node or ""]
        if free := next((row for row in rows if row[-1]["end"] <= shown["start"]), None):
            free.append(shown)
        else:
            rows.append([shown])
    nodes = [{"name": node[:6], "rows": rows} for node, rows in rows_by_node.items()]
    return {"batch": state.id, "seconds": since(until), "nodes": nodes}


def _placed(lane: LaneState) -> float:
    return lane.placed or lane.opened

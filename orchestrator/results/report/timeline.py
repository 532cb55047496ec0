"""What a batch cost: its pulls, where its lanes' time went, and its tasks by node and lane."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from sweepfleet.base.units import counted
from sweepfleet.orchestrator.journal.batches import LaneState, Span
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.results.overlay import BatchStatus
from sweepfleet.orchestrator.results.status import FleetStatus

USES = ("training", "between trials", "evaluating", "predicting", "staging", "start-up", "idle", "not measured")
TASKS = ("sweep", "refit", "final fit", "evaluate", "forecast")

_HAD_ROWS = ("waiting", "running", "done", "unchanged")
_ENDED_WELL = ("done", "unchanged", "skipped", "fallback", "kept")
_USE_OF_CALLS = {"evaluate": "evaluating", "forecast": "predicting"}
_NOUNS = {"evaluate": "evaluation"}


class Timeline:
    """`lane_seconds` is by use, `subset_seconds` by label and task, and `chart` is JSON for timeline.js."""

    def __init__(self, batch: BatchStatus) -> None:
        subsets = batch.state.subsets
        lanes = sorted((lane for lane in batch.state.lanes if lane.node), key=_placed)
        nodes_of, seconds_of = defaultdict(set), defaultdict[int, dict[str, float]](dict)
        sizes: dict[tuple[int, str], int] = {}
        for lane in lanes:
            for span in lane.spans:
                sizes[span.subset, _task(span)] = span.subsets
                task, seconds = _task(span), seconds_of[span.subset]
                nodes_of[span.subset, task].add(lane.node)
                seconds[task] = round(seconds.get(task, 0) + (span.ended or batch.until) - span.started, 2)
        labels = {position: subsets[position].label for position in seconds_of}
        trained = {position: size for (position, task), size in sizes.items() if task != "forecast"}
        had_rows = (each for position, each in enumerate(subsets) if each.state in _HAD_ROWS or position in labels)
        tasks, blocks = Counter[str](), {position for (position, _), size in sizes.items() if size > 1}
        for (_, task), size in sizes.items():
            tasks[task] += size
        self.batch = batch
        self.pulled = sum(each.pulled for each in subsets)
        self.cached = sum(not each.pulled for each in had_rows)
        self.lane_seconds = _lane_seconds(lanes, batch.until)
        # How a block's time was shared among its subsets is not recorded.
        self.subset_seconds = {labels[at]: seconds for at, seconds in seconds_of.items() if at not in blocks}
        self.lanes = len(lanes)
        self.nodes = len({lane.node for lane in lanes})
        self.tasks = {task: tasks[task] for task in TASKS if tasks[task]}
        self.trained = sum(trained.values())
        self.moved = sum(len(nodes) > 1 for nodes in nodes_of.values())
        self.chart = _chart(batch, lanes, labels)

    @property
    def work(self) -> str:
        return ", ".join(counted(count, _NOUNS.get(task, task)) for task, count in self.tasks.items()) or "no task"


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
    trained = [each for each in timelines if each.trained] or [each for each in timelines if each.tasks] or timelines
    return max(trained, key=lambda each: (each.batch.phase == "running", each.batch.until), default=None)


def lane_times(timelines: list[Timeline]) -> dict[str, dict[str, Any]]:
    """Give each label its seconds by task in the last batch that trained it, or else in the last that predicted it."""
    trained, predicted = dict[str, Any](), dict[str, Any]()
    for timeline in timelines:
        for label, seconds in timeline.subset_seconds.items():
            found = predicted if seconds.keys() == {"forecast"} else trained
            if label not in found:
                tasks = {task: seconds[task] for task in TASKS if task in seconds}
                found[label] = {"batch": timeline.batch.title, "tasks": tasks}
    return predicted | trained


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
            # A task reports its times when it ends, so one that still runs, or whose lane was lost, has none.
            if not (span.staging_seconds or span.trial_seconds):
                seconds["not measured"] += length
                continue
            seconds["staging"] += span.staging_seconds
            if use := _USE_OF_CALLS.get(_task(span)):
                seconds[use] += length - span.staging_seconds
                continue
            training = min(span.trial_seconds / lane.hosts, length - span.staging_seconds)
            seconds["training"] += training
            seconds["between trials"] += length - span.staging_seconds - training
    return {use: spent for use, spent in seconds.items() if spent > 0}


def _chart(batch: BatchStatus, lanes: list[LaneState], labels: Mapping[int, str]) -> dict[str, Any]:
    state, until = batch.state, batch.until
    spans = sorted((span for lane in lanes for span in lane.spans), key=lambda span: span.started)
    last_tries = {(span.subset, _task(span)): span for span in spans}
    last_training = {span.subset: span for span in spans if span.task != "forecast"}

    def since(moment: float | None) -> float:
        return round((moment or until) - state.started, 2)

    def outcome_of(span: Span) -> str:
        if span is not last_tries[span.subset, _task(span)]:
            return "interrupted"
        if span.task == "forecast":
            ending: str = batch.forecast(span.subset).state
        else:
            ending = batch.shown(state.subsets[span.subset].state) if span is last_training[span.subset] else "done"
        if ending in ("failed", "running"):
            return ending
        return "done" if ending in _ENDED_WELL else "interrupted"

    def drawn(span: Span, lane: LaneState) -> dict[str, Any]:
        return {
            "label": labels[span.subset],
            "more": span.subsets - 1,
            "task": _task(span),
            "outcome": outcome_of(span),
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
            "tasks": [drawn(span, lane) for span in lane.spans],
        }
        # A lane that follows another on its node takes that one's row, so the rows show what ran at once.
        rows = rows_by_node[lane.node or ""]
        if free := next((row for row in rows if row[-1]["end"] <= shown["start"]), None):
            free.append(shown)
        else:
            rows.append([shown])
    nodes = [{"name": node[:6], "rows": rows} for node, rows in rows_by_node.items()]
    return {"batch": batch.title, "seconds": since(until), "nodes": nodes}


def _task(span: Span) -> str:
    return span.task or "sweep"


def _placed(lane: LaneState) -> float:
    return lane.placed or lane.opened

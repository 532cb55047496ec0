"""A batch while it runs, on standard error: a live view on a terminal, and plain lines elsewhere."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from sweepfleet.base.units import counted, format_duration
from sweepfleet.display.words import console, harmless, number, state_counts
from sweepfleet.orchestrator.records.batches import FINAL_STATES, BatchState, LaneState, SubsetState

_REFRESH_SECONDS = 0.5
_SUMMARY_SECONDS = 60
_LANES_SHOWN = 16


@contextmanager
def showing(state: Callable[[], BatchState]) -> Iterator[None]:
    out, stop = console(stderr=True), threading.Event()
    lines = _Lines(out)
    view = Live(live_view(state()), console=out, auto_refresh=False, transient=True, redirect_stdout=False)

    def keep_telling() -> None:
        while not stop.wait(_REFRESH_SECONDS):
            lines.tell(state())
            if view.is_started:
                view.update(live_view(state()), refresh=True)

    lines.tell(state())
    thread = threading.Thread(target=keep_telling, daemon=True)
    with view if out.is_terminal else nullcontext():
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
            lines.tell(state())


def live_view(state: BatchState) -> RenderableType:
    ended = sum(subset.state in FINAL_STATES for subset in state.subsets)
    heading = Table.grid(padding=(0, 2))
    bar = ProgressBar(len(state.subsets), ended, width=24)
    heading.add_row(Text(state.fleet, "bold"), bar, f"{ended:,}/{len(state.subsets):,}", _times(state))
    open_lanes = [lane for lane in state.lanes if lane.closed is None]
    lanes = Table.grid(padding=(0, 2))
    for lane in open_lanes[:_LANES_SHOWN]:
        node = f"node {lane.node[:6]}" if lane.node else ""
        lanes.add_row(f"  lane {state.lanes.index(lane) + 1}", Text(node, "dim"), Text(_doing(state, lane)))
    more = [f"  and {counted(len(open_lanes) - _LANES_SHOWN, 'more lane')}"] if len(open_lanes) > _LANES_SHOWN else []
    waiting = [Text(f"  waiting: {state.waiting_for}", "yellow")] if state.waiting_for else []
    return Group(heading, state_counts(state.counts()), lanes, *more, *waiting)


class _Lines:
    """Tells each thing once. Above a live view, only warnings and failures are worth a line."""

    def __init__(self, out: Console) -> None:
        self._out, self._every_subset = out, not out.is_terminal
        self._told: dict[int, str] = {}
        self._warned = 0
        self._summary_due = 0.0

    def tell(self, state: BatchState) -> None:
        for warning in state.warnings[self._warned :]:
            self._say(f"Warning: {warning}", "yellow")
        self._warned = len(state.warnings)
        if self._every_subset and time.monotonic() >= self._summary_due:
            why = f" ({state.waiting_for})" if state.waiting_for else ""
            self._say(f"{state.fleet}: {state_counts(state.counts())}{why}; {_times(state)}")
            self._summary_due = time.monotonic() + _SUMMARY_SECONDS
        for position, subset in enumerate(state.subsets):
            if self._told.get(position) != subset.state and subset.state not in ("queued", "waiting", "not_run"):
                self._told[position] = subset.state
                if self._every_subset or subset.error:
                    self._say(f"{subset.label}: {_news(state, subset)}", "red" if subset.error else "")

    def _say(self, line: str, style: str = "") -> None:
        self._out.print(Text(harmless(line), style), soft_wrap=True)


def _news(state: BatchState, subset: SubsetState) -> str:
    if subset.error:
        return f"failed: {subset.error.summary.splitlines()[0]}"
    if subset.score is None:
        return subset.state
    return f"{subset.state}, {state.metric} {number(subset.score)} after {counted(subset.trials, 'trial')}"


def _times(state: BatchState) -> str:
    left = state.seconds_left()
    elapsed = f"{format_duration(state.updated - state.started)} so far"
    return elapsed if left is None else f"{elapsed}, about {format_duration(left)} left"


def _doing(state: BatchState, lane: LaneState) -> str:
    if lane.ready is None:
        return "warming up" if lane.node else "waiting for a node"
    if not lane.spans or lane.spans[-1].ended:
        return "idle"
    subset = state.subsets[lane.spans[-1].subset]
    return f"{subset.label:.60}  {subset.reason or f'{subset.trials} of {state.trials} trials'}"

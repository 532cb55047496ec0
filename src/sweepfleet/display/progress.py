"""A batch while it runs, on standard error: a live view on a terminal, and plain lines elsewhere."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import datetime

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from sweepfleet.base.background import in_background
from sweepfleet.base.units import counted, format_duration
from sweepfleet.display.words import console, harmless, number, state_counts
from sweepfleet.orchestrator.journal.batches import (
    FINAL_STATES,
    STATES,
    BatchState,
    ForecastState,
    LaneState,
    SubsetState,
)
from sweepfleet.orchestrator.journal.models import Failure
from sweepfleet.orchestrator.results.overview import (
    changed,
    forecast_counts,
    forecasts_of,
    is_predicting,
    poll_seconds,
    reason_for,
)

_REFRESH_SECONDS = 0.5
_SUMMARY_SECONDS = 60
_LANES_SHOWN = 16
# A batch of more subsets gives a line only to those that fail.
_SUBSETS_TOLD = 1_000
_FAILURES_TOLD = 100


@contextmanager
def showing(state: Callable[[], BatchState]) -> Iterator[None]:
    out, now = console(stderr=True), state()
    lines = _Lines(out)
    view = Live(live_view(now), console=out, auto_refresh=False, transient=True, redirect_stdout=False)

    def keep_telling(stop: threading.Event) -> None:
        nonlocal now
        while not stop.wait(poll_seconds(now, _REFRESH_SECONDS)):
            lines.tell(now := state())
            if view.is_started:
                view.update(live_view(now), refresh=True)

    if now.finish_by and (left := now.finish_by - time.time()) > 0:
        out.print(
            f"Finishing by {datetime.fromtimestamp(now.finish_by).astimezone():%H:%M %Z}, in {format_duration(left)}."
        )
    lines.tell(now)
    with view if out.is_terminal else nullcontext():
        try:
            with in_background(keep_telling):
                yield
        finally:
            lines.tell(state())


def live_view(state: BatchState) -> RenderableType:
    counts, total = state.counts(), len(state.subsets)
    ended, lines = sum(counts.get(each, 0) for each in FINAL_STATES), [state_counts(counts)] * state.trains
    if state.to:
        forecasts = forecast_counts(forecasts_of(state))
        ended = sum(count for stage, count in forecasts.items() if stage not in STATES[:4])
        lines.append(Text(harmless(f"forecasts to {state.to}: ")) + state_counts(forecasts))
    heading = Table.grid(padding=(0, 2))
    heading.add_row(
        Text(state.fleet, "bold"), ProgressBar(total, ended, width=24), f"{ended:,}/{total:,}", _times(state)
    )
    open_lanes = [(place, lane) for place, lane in enumerate(state.lanes, start=1) if lane.closed is None]
    lanes = Table.grid(padding=(0, 2))
    for place, lane in open_lanes[:_LANES_SHOWN]:
        node = f"node {lane.node[:6]}" if lane.node else ""
        lanes.add_row(f"  lane {place}", Text(node, "dim"), Text(_doing(state, lane)))
    more = [f"  and {counted(len(open_lanes) - _LANES_SHOWN, 'more lane')}"] if len(open_lanes) > _LANES_SHOWN else []
    waiting = [Text(f"  waiting: {state.waiting_for}", "yellow")] if state.waiting_for else []
    return Group(heading, *lines, lanes, *more, *waiting)


class _Lines:
    """Tells each thing once. Above a live view, only warnings and failures are worth a line."""

    def __init__(self, out: Console) -> None:
        self._out = out
        self._seen: tuple[SubsetState, ...] = ()
        self._told: dict[tuple[int, bool], str] = {}
        self._warned = self._failures = 0
        self._summary_due = 0.0
        self._unsaid: list[Text] = []

    def tell(self, state: BatchState) -> None:
        for warning in state.warnings[self._warned :]:
            self._say(f"Warning: {warning}", "yellow")
        self._warned = len(state.warnings)
        if not self._out.is_terminal and time.monotonic() >= self._summary_due:
            self._say(_summary(state))
            self._summary_due = time.monotonic() + _SUMMARY_SECONDS
        tells_all = not self._out.is_terminal and len(state.subsets) <= _SUBSETS_TOLD
        for position in changed(self._seen, state.subsets):
            subset = state.subsets[position]
            steps: list[SubsetState | ForecastState | None] = [subset if state.trains else None, subset.forecast]
            for step in filter(None, steps):
                if not (tells_all or step.error) or step.state in ("queued", "waiting", "not_run"):
                    continue
                if self._told.get(key := (position, step is subset)) != step.state:
                    self._told[key] = step.state
                    news = _forecast_news(step) if isinstance(step, ForecastState) else _news(state, step)
                    (self._say_failed if step.error else self._say)(f"{subset.label}: {news}")
        self._seen, lines, self._unsaid = state.subsets, self._unsaid, []
        if lines:
            self._out.print(Text("\n").join(lines), soft_wrap=True)

    def _say_failed(self, line: str) -> None:
        self._failures += 1
        if self._failures <= _FAILURES_TOLD:
            self._say(line, "red")
        elif self._failures == _FAILURES_TOLD + 1:
            self._say("More have failed. They are listed by cause when the batch ends.", "red")

    def _say(self, line: str, style: str = "") -> None:
        self._unsaid.append(Text(harmless(line), style))


def _summary(state: BatchState) -> str:
    counts = [str(state_counts(state.counts()))] * state.trains
    if is_predicting(state):
        counts.append(f"forecasts: {state_counts(forecast_counts(forecasts_of(state)))}")
    why = f" ({state.waiting_for})" if state.waiting_for else ""
    return f"{state.fleet}: {'; '.join(counts)}{why}; {_times(state)}"


def _news(state: BatchState, subset: SubsetState) -> str:
    if subset.error:
        return _failed(subset.error)
    if subset.score is None:
        return subset.state + (f": {subset.reason}" if subset.reason and subset.state in FINAL_STATES else "")
    held = f"; held back, since {reason_for(verdict)}" if (verdict := subset.held_back) else ""
    return f"{subset.state}, {state.metric} {number(subset.score)} after {counted(subset.trials, 'trial')}{held}"


def _forecast_news(forecast: ForecastState) -> str:
    if forecast.error:
        return f"forecast {_failed(forecast.error)}"
    return f"forecast {forecast.state}" + (f", {counted(forecast.rows, 'row')}" if forecast.rows else "")


def _failed(error: Failure) -> str:
    return "failed: " + error.summary.partition("\n")[0]


def _times(state: BatchState) -> str:
    elapsed = f"{format_duration(state.updated - state.started)} so far"
    if (left := state.seconds_left()) is None:
        return elapsed
    return f"{elapsed}, about {format_duration(left)} left"


def _doing(state: BatchState, lane: LaneState) -> str:
    if lane.ready is None:
        return "warming up" if lane.node else "waiting for a node"
    if not lane.spans or lane.spans[-1].ended:
        return "idle"
    if (count := lane.spans[-1].subsets) > 1:
        return f"a block of {count} subsets"
    subset, task = state.subsets[lane.spans[-1].subset], lane.spans[-1].task or "sweep"
    doing = f"{subset.trials} of {state.trials} trials" if task == "sweep" else task
    return f"{subset.label:.60}  {doing if task == 'forecast' else subset.reason or doing}"

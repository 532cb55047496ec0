"""A backtest while it runs, on standard error: a line for each night, and on a terminal a live view of it."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import date

from rich.live import Live
from rich.text import Text

from sweepfleet.base.background import in_background
from sweepfleet.base.units import counted, format_duration
from sweepfleet.display.progress import live_view
from sweepfleet.display.words import console, state_counts
from sweepfleet.orchestrator.batch.running import RunningBatch
from sweepfleet.orchestrator.results.overview import forecasts_of, poll_seconds, rows_written

_REFRESH_SECONDS = 0.5


class NightWatcher:
    def __init__(self) -> None:
        self._out, self._fleet, self._seconds = console(stderr=True), "", list[float]()

    @contextmanager
    def __call__(self, batch: RunningBatch, day: date, left: int) -> Iterator[None]:
        out, began = self._out, time.monotonic()
        view = Live(live_view(batch.state()), console=out, auto_refresh=False, transient=True, redirect_stdout=False)

        def keep_showing(stop: threading.Event) -> None:
            while not stop.wait(poll_seconds(batch.state(), _REFRESH_SECONDS)):
                view.update(live_view(batch.state()), refresh=True)

        if not self._fleet:
            out.print(f"Playing {counted(left + 1, 'night')}, from {day}.")
        if self._fleet != batch.records.fleet:
            self._fleet, self._seconds = batch.records.fleet, []
        with ExitStack() as stack:
            if out.is_terminal:
                stack.enter_context(view)
                stack.enter_context(in_background(keep_showing))
            yield
        self._seconds.append(time.monotonic() - began)
        state, counts = batch.state(), state_counts(batch.state().counts())
        line = f"; {counted(rows_written(forecasts_of(state)), 'row')}; {format_duration(self._seconds[-1])}."
        # The first night starts Ray and sweeps every subset, so it says little of the others.
        if left and (usual := self._seconds[1:]):
            line += f" {counted(left, 'night')} to go, about {format_duration(left * sum(usual) / len(usual))}."
        out.print(Text.assemble(f"{state.fleet} on {day}: ", counts, line), soft_wrap=True)

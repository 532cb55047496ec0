"""What `sweepfleet try` prints. It takes over no stream, so that a debugger and the user's prints work as ever."""

import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from sweepfleet.base.units import counted
from sweepfleet.display.words import console, harmless, number, settings_line, table
from sweepfleet.orchestrator.single_trial import TriedTrial

_ROWS_SHOWN = 5
_ERASE_LINE = "\r\x1b[K"


def print_start(tried: TriedTrial) -> None:
    model = f", model {tried.model}" if tried.model else ""
    print(f"{tried.subset.label}, {counted(tried.rows, 'row')}{model}: {settings_line(tried.config)}".rstrip(": "))


@contextmanager
def report_line() -> Iterator[Callable[[dict[str, Any]], None]]:
    """Show a trial's reports on one line, which updates on a terminal. Only the last one stays."""
    line, count, updates = "", 0, sys.stdout.isatty()

    def show(metrics: dict[str, Any]) -> None:
        nonlocal line, count
        count += 1
        line = f"  report {count:,}: {settings_line(metrics)}"
        if updates:
            print(_ERASE_LINE + line[: shutil.get_terminal_size().columns - 1], end="\r", flush=True)

    try:
        yield show
    finally:
        if line:
            print(_ERASE_LINE * updates + line, flush=True)


def print_result(tried: TriedTrial, metric: str, *, is_final: bool) -> None:
    if (forecast := tried.forecast) is None:
        print("The final fit saved a model." if is_final else f"{metric} {number(tried.scores.score)}")
        return
    columns = (column.to_pylist() for column in forecast.slice(0, _ROWS_SHOWN).columns)
    rows = ([harmless(number(cell)) for cell in row] for row in zip(*columns, strict=True))
    console().print(table(map(harmless, forecast.column_names), rows))
    print(f"{'predict' if tried.model else 'fallback'} gave {counted(forecast.num_rows, 'row')}.")

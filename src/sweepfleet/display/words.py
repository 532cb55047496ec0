"""Small pieces of text that several displays share. The user's text is never read as markup."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sweepfleet.orchestrator.records.batches import State
from sweepfleet.orchestrator.records.export import flatten

STYLES: Mapping[str, str] = {
    "queued": "dim",
    "pulling": "magenta",
    "waiting": "yellow",
    "running": "cyan",
    "done": "green",
    "unchanged": "green dim",
    "empty": "dim",
    "skipped": "dim",
    "failed": "red",
    "not_run": "yellow dim",
    "stale": "yellow",
}

_WIDTH_OFF_TERMINAL = 200
_LABELS_SHOWN = 8


def console(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else _WIDTH_OFF_TERMINAL
    return Console(stderr=stderr, width=width, markup=False, highlight=False, emoji=False)


def harmless(text: str) -> str:
    """Keep an error message from moving the cursor or retitling the terminal."""
    return "".join(each if each.isprintable() or each in "\n\t" else ascii(each)[1:-1] for each in text)


def state_word(state: str) -> Text:
    return Text(state.replace("_", " "), STYLES[state])


def state_counts(counts: Mapping[State, int]) -> Text:
    return Text(", ").join(Text(f"{count:,} ", STYLES[state]) + state_word(state) for state, count in counts.items())


def some_of(labels: Sequence[str]) -> str:
    more = f" and {len(labels) - _LABELS_SHOWN:,} more" if len(labels) > _LABELS_SHOWN else ""
    return "; ".join(labels[:_LABELS_SHOWN]) + more


def number(value: Any) -> str:
    return "" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)


def settings_line(config: Mapping[str, Any] | None) -> str:
    values = ((name, f"{value:.3g}" if isinstance(value, float) else value) for name, value in flatten(config or {}))
    return harmless(" ".join(f"{name}={value}" for name, value in values))


def table(headings: Iterable[str], rows: Iterable[Iterable[str | Text]], *, right: Iterable[str] = ()) -> Table:
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        made.add_column(Text(heading), justify="right" if heading in right else "left", overflow="fold")
    for row in rows:
        made.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    return made

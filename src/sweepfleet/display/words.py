"""Small pieces of text that several displays share. The user's text is never read as markup."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from sweepfleet.base.units import counted
from sweepfleet.orchestrator.journal.batches import State
from sweepfleet.orchestrator.journal.models import Mode, Verdict, better_or_worse
from sweepfleet.orchestrator.results.export import flatten
from sweepfleet.orchestrator.results.overview import ForecastStage, reason_for, scored_on

STYLES: Mapping[str, str] = {
    "queued": "dim",
    "pulling": "magenta",
    "waiting": "yellow",
    "running": "cyan",
    "done": "green",
    "unchanged": "green dim",
    "empty": "dim",
    "skipped": "dim",
    "suspect": "red",
    "failed": "red",
    "not_run": "yellow dim",
    "stale": "yellow",
    "fallback": "yellow",
    "kept": "yellow",
    "no_model": "red",
}

AGAINST_THE_LAST = "against the last model"

_WIDTH_OFF_TERMINAL = 200
_HELD_BACK_SHOWN = 20


def console(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else _WIDTH_OFF_TERMINAL
    return Console(stderr=stderr, width=width, markup=False, highlight=False, emoji=False)


def harmless(text: str) -> str:
    """Keep an error message from moving the cursor or retitling the terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() or each in "\n\t" else ascii(each)[1:-1] for each in text)


def state_word(state: str) -> Text:
    return Text(state.replace("_", " "), STYLES[state])


def state_counts(counts: Mapping[State, int] | Mapping[ForecastStage, int]) -> Text:
    return Text(", ").join(Text(f"{count:,} ", STYLES[state]) + state_word(state) for state, count in counts.items())


def against_the_last(verdict: Verdict | None, mode: Mode) -> Text:
    """A score may rise only because the rows got harder. This says how two models did on the same ones."""
    if verdict is None or (gain := verdict.gain(mode)) is None:
        return Text()
    return Text(f"{better_or_worse(gain)}: {number(verdict.score)} against {number(verdict.rival_score)}")


def held_back_view(held: Sequence[tuple[str, Verdict]]) -> Iterator[RenderableType]:
    """From the subsets' labels, and the verdicts on their newest models."""

    def scored(model: str | None, score: float | None) -> str:
        return f"{model} ({number(score) or 'no score'})"

    rows = (
        (
            label,
            scored(each.model, each.score),
            scored(each.rival, each.rival_score),
            scored_on(each),
            harmless(reason_for(each)),
        )
        for label, each in held[:_HELD_BACK_SHOWN]
    )
    if held:
        yield Text(f"\nHeld back: {counted(len(held), 'model')}. `sweepfleet promote` makes one serve.", "yellow")
        yield table(("subset", "held back", "serves", "scored on", "why"), rows)
    if len(held) > _HELD_BACK_SHOWN:
        yield Text(f"and {len(held) - _HELD_BACK_SHOWN:,} more: `sweepfleet status --json` lists them all.")


def number(value: Any) -> str:
    return "" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)


def settings_line(config: Mapping[str, Any] | None) -> str:
    values = ((name, f"{value:.3g}" if isinstance(value, float) else value) for name, value in flatten(config or {}))
    return harmless(" ".join(f"{name}={value}" for name, value in values))


def table(
    headings: Iterable[str], rows: Iterable[Iterable[str | Text]], *, right: Iterable[str] = (), sparse: bool = False
) -> Table:
    """With `sparse`, a column in which no row has anything is left out."""
    made, cells = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False), [list(row) for row in rows]
    kept = {at: heading for at, heading in enumerate(headings) if not sparse or any(row[at] for row in cells)}
    for heading in kept.values():
        made.add_column(Text(heading), justify="right" if heading in right else "left", overflow="fold")
    for row in cells:
        made.add_row(*(Text(cell) if isinstance(cell, str) else cell for at, cell in enumerate(row) if at in kept))
    return made

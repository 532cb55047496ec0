"""What `sweepfleet check` shows."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.table import Table
from rich.text import Text

from sweepfleet.base.units import counted
from sweepfleet.display.words import console, harmless
from sweepfleet.orchestrator.checks.checklist import Finding, Line

_STYLES = {"ok": "green", "warning": "yellow", "fault": "bold red", "skipped": "dim"}


@contextmanager
def showing_progress() -> Iterator[Callable[[Line], None]]:
    """On a terminal, name the line that is being tried."""
    terminal = console(stderr=True)
    if not terminal.is_terminal:
        yield lambda _: None
        return
    with terminal.status(Text("Checking")) as status:
        yield lambda line: status.update(Text(harmless(f"Checking {line.part}: {line.check}")))


def print_findings(findings: Sequence[Finding]) -> None:
    grid = Table.grid(padding=(0, 2))
    for _ in range(3):
        grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for above, finding in zip([None, *findings], findings, strict=False):
        repeats = above and (above.part, above.status, above.message) == (finding.part, "skipped", finding.message)
        grid.add_row(
            Text("" if above and above.part == finding.part else finding.part, "bold"),
            Text(harmless(finding.check)),
            Text(finding.status, _STYLES[finding.status]),
            Text("" if repeats else harmless(finding.message), "dim" if finding.status in ("ok", "skipped") else ""),
        )
    console().print(grid)


def summary(findings: Sequence[Finding], *, nodes: bool) -> str:
    counts = Counter(finding.status for finding in findings)
    found = f"Found {counted(counts['fault'], 'fault')} and {counted(counts['warning'], 'warning')}."
    if counts["fault"]:
        return f"{found} Mend each fault, and check again."
    return found if nodes else f"{found} Add --nodes to try the fleet on each type of node."

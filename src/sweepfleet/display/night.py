"""The summary of a night, as `run` ends with it and `status` begins with it."""

from collections.abc import Iterable, Iterator, Sequence

from rich.text import Text

from sweepfleet.display.words import harmless
from sweepfleet.orchestrator.results.night import NightSummary, accuracy_lines

_VERDICT_STYLES = {"ok": "green", "failed": "red", "unfinished": "yellow", "running": "cyan"}
_LINE_STYLES = {"Losing": "yellow", "Scoring": "red"}


def verdict_view(night: NightSummary, problems: Iterable[str]) -> Iterator[Text]:
    yield Text(harmless(night.headline), f"bold {_VERDICT_STYLES[night.verdict]}")
    for problem in problems:
        yield Text(harmless(problem), "red")


def night_view(night: NightSummary, problems: Iterable[str]) -> Iterator[Text]:
    yield from verdict_view(night, problems)
    yield from labelled([*night.facts, *accuracy_lines(night.accuracy)])


def labelled(lines: Sequence[tuple[str, str]]) -> Iterator[Text]:
    width = max((len(label) for label, _ in lines), default=0)
    for label, words in lines:
        yield Text.assemble((f"  {label:{width}}  ", "bold"), harmless(words), style=_LINE_STYLES.get(label, ""))

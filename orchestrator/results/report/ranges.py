"""Where the winners lie in each parameter's range, and whether they crowd at an edge."""

import json
import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from sweepfleet.orchestrator.journal.attempts import Attempt
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.results.report.sweeps import SweepSummary

_BINS = 20
_EDGE = 0.1
_LETTERS_BELOW_THE_BARS = 36
# A crowd is so large a share of the winners, and so unlikely if they were spread evenly.
_CROWD = 1 / 3
_STANDARD_DEVIATIONS = 3
_FEWEST = 3


@dataclass(frozen=True)
class EdgeWinners:
    edge: Literal["low", "high"]
    bound: str
    winners: int


@dataclass(frozen=True)
class Spread:
    """A bar per bin. `ticks` name every bin, or else the two ends of the range."""

    name: str
    scale: str
    bins: list[str]
    counts: list[int]
    ticks: list[str]
    crowds: list[EdgeWinners]
    crowded_bins: list[int]


@dataclass(frozen=True)
class Ranges:
    spreads: list[Spread]
    winners: int
    from_other_spaces: int


def read_ranges(records: FleetRecords, sweeps: Sequence[SweepSummary]) -> Ranges:
    """Positions in unlike ranges cannot be compared, so this takes the space that gave the most winners."""
    won = [(each.winner, each.point) for each in sweeps if each.winner and each.point is not None]
    if not won:
        return Ranges([], 0, 0)
    won.sort(key=lambda entry: -entry[0].time)
    commonest = Counter(winner.parts["space"] for winner, _ in won).most_common(1)[0][0]
    alike = [(winner, point) for winner, point in won if winner.parts["space"] == commonest]
    start = Attempt(records.store, alike[0][0].sweep.attempt).start()
    spreads = (
        spread_of(name, described, [point[name] for _, point in alike if name in point])
        for name, described in (start.space if start else {}).items()
    )
    return Ranges([each for each in spreads if each], len(alike), len(won) - len(alike))


def spread_of(name: str, described: dict[str, Any], values: Sequence[Any]) -> Spread | None:
    """`described` is one entry of `Space.describe()`. A constant or a drawn parameter has no range."""
    if described["kind"] == "choice":
        listed = described["values"]
        ordered = all(type(each) in (int, float) for each in listed)
        return _listed(name, "choice", sorted(set(listed)) if ordered else listed, values, ordered=ordered)
    if described["kind"] not in ("int", "float") or described["low"] == described["high"]:
        return None
    low, high, step = described["low"], described["high"], described["step"] or int(described["kind"] == "int")
    # A user's searcher may suggest anything.
    numbers = [each for each in values if type(each) in (int, float) and low <= each <= high]
    if step and (steps := round((high - low) / step)) < _BINS:
        listed = [low + step * index for index in range(steps + 1)]
        snapped = [listed[round((each - low) / step)] for each in numbers]
        return _listed(name, f"steps of {_text(step)}", listed, snapped, ordered=True)
    return _binned(name, low, high, step, numbers, log=described["log"])


def _binned(name: str, low: float, high: float, step: float, values: Sequence[float], *, log: bool) -> Spread:
    """With a step, each bin holds a whole number of steps, so that no bin is empty for want of a value."""
    if log:
        starts = [low * (high / low) ** (index / _BINS) for index in range(_BINS)]
        starts = sorted({low + step * round((each - low) / step) for each in starts}) if step else starts
    elif step:
        count = round((high - low) / step) + 1
        starts = [low + step * index for index in range(0, count, math.ceil(count / _BINS))]
    else:
        starts = [low + (high - low) * index / _BINS for index in range(_BINS)]
    found = Counter(bisect_right(starts, value + step / 2) - 1 for value in values)
    counts = [found[index] for index in range(len(starts))]
    # A narrow range far from zero needs more digits to tell its bins apart.
    digits = 6 if step else 3 + max(0, int(math.log10(max(abs(low), abs(high)) / (high - low))))
    ends = zip(starts, [*(each - step for each in starts[1:]), high], strict=True)
    bins = [" to ".join(dict.fromkeys(_text(each, digits) for each in pair)) for pair in ends]
    ticks = [_text(low), _text(high)]
    crowds, crowded = _crowds(counts, math.ceil(len(bins) * _EDGE), *ticks)
    return Spread(name, "log scale" if log else "linear", bins, counts, ticks, crowds, crowded)


def _listed(name: str, scale: str, listed: Sequence[Any], values: Sequence[Any], *, ordered: bool) -> Spread:
    # As JSON, True differs from 1.
    found = Counter(json.dumps(value) for value in values)
    counts, bins = [found[json.dumps(each)] for each in listed], [_text(each) for each in listed]
    fits = len(bins) * (1 + max(map(len, bins))) <= _LETTERS_BELOW_THE_BARS
    ticks = bins if fits or len(bins) < 3 else [bins[0], bins[-1]]
    # Of two values, each is an edge.
    has_edges = ordered and len(listed) > 2
    crowds, crowded = _crowds(counts, 1, bins[0], bins[-1]) if has_edges else ([], [])
    return Spread(name, scale, bins, counts, ticks, crowds, crowded)


def _crowds(counts: list[int], width: int, low: str, high: str) -> tuple[list[EdgeWinners], list[int]]:
    total, chance = sum(counts), width / len(counts)
    by_chance = total * chance + _STANDARD_DEVIATIONS * math.sqrt(total * chance * (1 - chance))
    ends = {
        EdgeWinners("low", low, sum(counts[:width])): range(width),
        EdgeWinners("high", high, sum(counts[-width:])): range(len(counts))[-width:],
    }
    crowds = [end for end in ends if end.winners >= max(_FEWEST, total * _CROWD, by_chance)]
    return crowds, [index for crowd in crowds for index in ends[crowd]]


def _text(value: Any, digits: int = 6) -> str:
    return f"{float(f'{value:.{digits}g}'):.15g}" if isinstance(value, float) else str(value)

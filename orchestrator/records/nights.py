"""The policy for nights: when a subset is due for a sweep, and when its refit has got so bad that it needs one."""

import statistics
from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from typing import TypeVar

from sweepfleet.orchestrator.records.models import Mode, Night, WinnerRecord, badness

NIGHTS_KEPT = 28

_NIGHTS_COMPARED = 7
_NIGHTS_TO_SETTLE = 7
# A holiday makes most of a fleet worse at once, and no sweep would mend that.
_SHARE_SWEPT_WHEN_WORSE = 0.1

K = TypeVar("K")


def next_sweep(subset: str, swept_on: date, days: int) -> date:
    """Each subset has its own day in the period, from its id, so that each night sweeps a like share of the fleet."""
    return swept_on + timedelta((int(subset[:12], 16) - swept_on.toordinal() - 1) % days + 1)


def worsening(nights: Sequence[Night], score: float, mode: Mode, limit: float) -> float | None:
    """Say by what fraction a subset has got worse, if tonight's refit should be followed by a sweep for that.

    A sweep that left the score worse than it used to be chose its config on rows that were changing. Another one would
    do no better tomorrow, so it waits until the rows have settled. That one is judged by the new level of scores.
    """
    swept = max((at for at, night in enumerate(nights) if night.work == "sweep"), default=0)
    if swept and (unmended := _worse_than_usual(nights[:swept], nights[swept].score, mode)) > limit:
        return unmended if len(nights) - swept >= _NIGHTS_TO_SETTLE else None
    return worse if (worse := _worse_than_usual(nights, score, mode)) > limit else None


def worst_refits(worse: Mapping[K, float], batch_size: int) -> list[K]:
    """Choose which of a batch's worsened subsets are swept."""
    return sorted(worse, key=lambda subset: -worse[subset])[: max(1, int(batch_size * _SHARE_SWEPT_WHEN_WORSE))]


def nights_after(nights: Sequence[Night], earlier: WinnerRecord | None, winner: WinnerRecord) -> tuple[Night, ...]:
    """Add a new winner's score. One of another metric starts afresh."""
    if earlier is None or (earlier.metric, earlier.mode) != (winner.metric, winner.mode):
        return (winner.night,)
    # A final fit adds no night, and the first release kept none.
    kept = [night for night in nights or [earlier.night] if night != winner.night]
    return (*kept, winner.night)[-NIGHTS_KEPT:]


def _worse_than_usual(nights: Sequence[Night], score: float, mode: Mode) -> float:
    usual = statistics.median(night.score for night in nights[-_NIGHTS_COMPARED:])
    gap = badness(score, mode) - badness(usual, mode)
    return gap / abs(usual) if usual else float("inf") if gap > 0 else 0

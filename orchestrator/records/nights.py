"""The policy for nights: when a subset is due for a sweep, and when its refit has got so bad that it needs one."""

import statistics
from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from typing import TypeVar

from sweepfleet.orchestrator.records.models import Mode, Night, WinnerRecord, badness

NIGHTS_KEPT = 28

_NIGHTS_COMPARED = 7
# A holiday makes most of a fleet worse at once, and no sweep would mend that.
_SHARE_SWEPT_WHEN_WORSE = 0.1

K = TypeVar("K")


def next_sweep(subset: str, swept_on: date, days: int) -> date:
    """Each subset has its own day in the period, from its id, so that each night sweeps a like share of the fleet."""
    return swept_on + timedelta((int(subset[:12], 16) - swept_on.toordinal() - 1) % days + 1)


def worsening(nights: Sequence[Night], score: float, mode: Mode) -> float:
    """Say by what fraction a score is worse than the subset's recent ones."""
    if not nights:
        return 0
    usual = statistics.median(night.score for night in nights[-_NIGHTS_COMPARED:])
    gap = badness(score, mode) - badness(usual, mode)
    return gap / abs(usual) if usual else float("inf") if gap > 0 else 0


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

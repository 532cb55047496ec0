"""The policy for nights: which are past, when a subset is due for a sweep, and when a bad refit calls for one."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta

from sweepfleet.orchestrator.journal.models import Mode, Night, SubsetOutcome, WinnerRecord, worse_than

NIGHTS_KEPT = 28

_NIGHTS_COMPARED = 7
_NIGHTS_TO_SETTLE = 7
# A score this many times the limit worse than the month's median is an upheaval, in which a stale config costs most.
_UPHEAVAL = 3
# A holiday makes most of a fleet worse at once, and no sweep would mend that.
_SHARE_SWEPT_WHEN_WORSE = 0.1


@dataclass(frozen=True)
class BatchDate:
    """A batch's `run_date`, and the calendar's date as it runs."""

    day: date
    today: date

    def is_ahead(self, day: date) -> bool:
        """Tomorrow is not ahead, since somewhere it has begun."""
        return day > self.today + timedelta(1)

    def is_void(self, day: date) -> bool:
        """Work that is dated in the future must not turn every night until then into a backfill."""
        return self.is_ahead(day) and not self.is_ahead(self.day)

    def is_backfill(self, outcome: SubsetOutcome | None) -> bool:
        """Say whether the subset has had a model for a later date."""
        if outcome is None or (serving := outcome.serving) is None:
            return False
        days = (outcome.run_date, serving.model.day, outcome.winner.day if outcome.winner else None)
        return any(day and day > self.day and not self.is_void(day) for day in days)


def next_sweep(subset: str, swept_on: date, days: int) -> date:
    """Each subset has its own day in the period, from its id, so that each night sweeps a like share of the fleet."""
    return swept_on + timedelta((int(subset[:12], 16) - swept_on.toordinal() - 1) % days + 1)


def worsening(nights: Sequence[Night], score: float, mode: Mode, limit: float) -> float | None:
    """Say by what fraction a subset has got worse, if tonight's refit should be followed by a sweep for that.

    A sweep that left the score worse than it used to be chose its config on rows that were changing. Another one would
    do no better tomorrow, so it waits until the rows have settled, and is spared if the score has recovered by then.
    Only in an upheaval is the wait a single night.
    """
    worse = worse_than(statistics.median(night.score for night in nights), score, mode)
    if worse > _UPHEAVAL * limit and nights[-1].work != "sweep":
        return worse
    swept = max((at for at, night in enumerate(nights) if night.work == "sweep"), default=0)
    if swept and _worse_than_usual(nights[:swept], nights[swept].score, mode) > limit:
        if (waited := len(nights) - swept) < _NIGHTS_TO_SETTLE:
            return None
        if waited < 2 * _NIGHTS_TO_SETTLE:
            nights = nights[:swept]
    # A subset that has had such nights before, and has recovered, is likely to recover again.
    if any(worse_than(night.score, score, mode) <= limit / 2 for night in nights[:-_NIGHTS_COMPARED]):
        return None
    return worse if (worse := _worse_than_usual(nights, score, mode)) > limit else None


def sweeps_when_worse(batch_size: int) -> int:
    """Say how many of a batch's subsets may be swept because their refits got worse. The worst go first."""
    return max(1, int(batch_size * _SHARE_SWEPT_WHEN_WORSE))


def nights_after(nights: Sequence[Night], earlier: WinnerRecord | None, winner: WinnerRecord) -> tuple[Night, ...]:
    """Add a new winner's score. One of another metric starts afresh."""
    if earlier is None or (earlier.metric, earlier.mode) != (winner.metric, winner.mode):
        return (winner.night,)
    # A final fit adds no night.
    kept = [night for night in nights if night != winner.night]
    return (*kept, winner.night)[-NIGHTS_KEPT:]


def _worse_than_usual(nights: Sequence[Night], score: float, mode: Mode) -> float:
    return worse_than(statistics.median(night.score for night in nights[-_NIGHTS_COMPARED:]), score, mode)

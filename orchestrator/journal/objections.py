"""What a check has to say against a batch."""

from collections.abc import Sequence
from typing import Literal

from sweepfleet.base.record import Record
from sweepfleet.base.values import Scalar

CheckName = Literal["rows", "coverage", "late", "forecast", "custom", "prepare"]

_EXAMPLES = 3


class Objection(Record, frozen=True):
    """The check "prepare" stands for a forecast that was not made because `prepare` raised `Skip`."""

    check: CheckName
    message: str
    subsets: list[dict[str, Scalar]]

    @property
    def stops_the_batch(self) -> bool:
        return self.check in ("rows", "coverage")

    def headline(self, fleet: str) -> str:
        return f'The check "{self.check}" objects to "{fleet}". {self.message}'


def examples(texts: Sequence[str]) -> str:
    more = f"; and {len(texts) - _EXAMPLES:,} more" if len(texts) > _EXAMPLES else ""
    return "; ".join(texts[:_EXAMPLES]) + more


def figure(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e15 else f"{value:.3g}"

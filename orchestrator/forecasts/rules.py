"""Whether a forecast replaces the rows that a target has for its labels. Nothing here does I/O."""

import uuid
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from typing import Literal, NamedTuple

Decision = Literal["replace", "another fleet's", "a normal batch's", "issued", "newer"]


class Stamp(NamedTuple):
    """Who wrote one forecast's rows, and how many. Release 0.2 left no stamps, so its rows get the defaults."""

    rows: int
    fleet: str | None = None
    batch: str | None = None
    no_promote: bool = False
    as_of: float = 0


@dataclass(frozen=True)
class Author:
    """The batch that writes. Its `id` lets it know its own rows, when it repeats a write whose answer was lost."""

    fleet: str
    no_promote: bool = False
    accept: bool = False
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])

    def stamp(self, rows: int, as_of: float) -> Stamp:
        return Stamp(rows, self.fleet, self.id, self.no_promote, as_of)

    def is_stranger_to(self, old: Stamp) -> bool:
        return old.rows > 0 and old.fleet not in (None, self.fleet)

    def heeds(self, old: Stamp) -> bool:
        """Say whether the date and time of these rows can hold this batch back."""
        return old.fleet in (None, self.fleet) and (self.no_promote or not old.no_promote)


def decide(author: Author, as_of: float, old: Stamp | None, *, is_past: bool) -> Decision:
    """Say "replace", or else why the old rows stay. `is_past` says that the fleet has rows for a later run date."""
    if old and author.is_stranger_to(old):
        return "another fleet's"
    if old is None or not author.heeds(old):
        return "replace"
    if old.rows and not author.accept and old.batch != author.id:
        if author.no_promote and not old.no_promote:
            return "a normal batch's"
        if is_past:
            return "issued"
    return "newer" if old.as_of > as_of else "replace"


def date_of(day: str, today: date) -> date | None:
    """Read a run date as a target spells it. One that lies over a day ahead is a slip, and orders nothing."""
    try:
        found = datetime.fromisoformat(day).date()
    except ValueError:
        return None
    return found if found <= today + timedelta(days=1) else None


def why_kept(decision: Decision, target: str, day: str) -> str:
    rows = f"The forecasts {f'for {day} ' if day else ''}in {target} were kept"
    return {
        "a normal batch's": f"{rows}, since a batch without --no-promote wrote them. "
        "Choose another target, or add --accept to replace them.",
        "issued": f"{rows}, since the fleet has issued later ones. Add --accept to replace them.",
        "newer": f"{rows}, since another batch made them from newer rows.",
    }[decision]

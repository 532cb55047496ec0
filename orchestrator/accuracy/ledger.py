"""What the store keeps of a fleet's accuracy, under fleets/<name>/accuracy/. docs/store.md gives the layout.

Files are replaced whole. The index names a run date as stale before anything that its sums rest on is replaced, so
whatever a kill leaves is summed again.
"""

from dataclasses import dataclass
from datetime import date
from typing import Any

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.record import Record
from sweepfleet.base.values import Scalar, key_of
from sweepfleet.cache.store import Store
from sweepfleet.cache.store.leases import Lease

STANDING_DAYS = 28


class Loser(Record, frozen=True):
    subset: dict[str, Scalar]
    skill: float | None
    """None if the baseline made no error at all."""


class Standing(Record, frozen=True):
    """How the forecasts of the last 28 scored days did. `losing` lost to the baseline, the worst first."""

    rows: int = 0
    mae: float | None = None
    baseline_mae: float | None = None
    skill: float | None = None
    until: date | None = None
    losing: tuple[Loser, ...] = ()
    error: str | None = None
    """Why the last scoring failed. The figures are then those of an earlier one."""

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


class Matching(Record, frozen=True):
    """How a forecast's row finds its actual. Names are in lower case."""

    series: tuple[str, ...]
    """The keys and the columns in `on`, but for the time."""
    time: str | None
    value: str


class IssuedDay(Record, frozen=True):
    """One run date's forecasts."""

    reaches: date | None
    """The last day that they forecast."""
    scored: int = 0
    is_stale: bool = True


class LedgerIndex(Record, frozen=True):
    matching: Matching
    forecast: str = ""
    quantiles: dict[str, float] = {}  # noqa: RUF012
    season: float = 0
    days: dict[date, IssuedDay] = {}  # noqa: RUF012
    read: dict[str, list[date]] = {}  # noqa: RUF012
    """The run dates that have been read from each target."""

    @property
    def folder(self) -> str:
        """Each way of matching has its own, so that a slip in `on` loses no history."""
        return key_of(self.matching.model_dump())[:12]

    @property
    def newest_scored(self) -> date | None:
        return max((day for day, each in self.days.items() if each.scored), default=None)


class Unread(Record, frozen=True):
    """A batch may have written forecasts for this date to this target, which the ledger has not read yet."""

    target: str
    day: date


@dataclass(frozen=True)
class Ledger:
    store: Store
    fleet: str

    @property
    def lease(self) -> Lease:
        return Lease(self.store, f"accuracy/{self.fleet}")

    def standing(self) -> Standing | None:
        return self.store.read_all([path := self._path("standing.json")], Standing, []).get(path)

    def save_standing(self, standing: Standing) -> None:
        self.store.replace(self._path("standing.json"), standing)

    def index(self) -> LedgerIndex | None:
        return self.store.read(self._path("index.json"), LedgerIndex)

    def required_index(self) -> LedgerIndex:
        if index := self.index():
            return index
        why = (standing := self.standing()) and standing.error
        raise SweepfleetError(
            f'"{self.fleet}" has not been scored. '
            + (why or "Give it actuals=sf.Actuals(...), and then give this command the fleet's file.")
        )

    def index_for(self, matching: Matching) -> LedgerIndex:
        """Make this the current way of matching, with whatever history it has had before."""
        current, wanted = self.index(), LedgerIndex(matching=matching)
        if current is None or current.matching == matching:
            return current or wanted
        self.store.replace(self._path(f"{current.folder}/index.json"), current)
        earlier = self.store.read(self._path(f"{wanted.folder}/index.json"), LedgerIndex)
        return wanted.model_copy(update={"days": earlier.days}) if earlier else wanted

    def save_index(self, index: LedgerIndex) -> None:
        self.store.replace(self._path("index.json"), index)

    def unread(self) -> dict[str, Unread]:
        """By batch."""
        paths = {self._unread_path(name): name for name in self.store.names(self._path("unread"))}
        return {paths[path]: each for path, each in self.store.read_all(list(paths), Unread, []).items()}

    def add_unread(self, batch: str, unread: Unread) -> None:
        self.store.replace(self._unread_path(batch), unread)

    def remove_unread(self, batch: str) -> None:
        self.store.delete(self._unread_path(batch))

    def actuals_path(self, index: LedgerIndex) -> str:
        return self._path(f"{index.folder}/actuals.parquet")

    def forecasts_path(self, index: LedgerIndex, day: date) -> str:
        return self._path(f"{index.folder}/forecasts/{day}.parquet")

    def sums_path(self, index: LedgerIndex, day: date) -> str:
        return self._path(f"{index.folder}/sums/{day:%Y-%m}.parquet")

    def _unread_path(self, batch: str) -> str:
        return self._path(f"unread/{batch}")

    def _path(self, name: str) -> str:
        return f"fleets/{self.fleet}/accuracy/{name}"


def quantile_column(name: str) -> str:
    """Keeps the user's names out of our SQL."""
    return f"q{key_of(name.lower())[:8]}"

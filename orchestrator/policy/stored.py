"""What the store holds of one subset on tonight's rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from sweepfleet.base.values import key_of
from sweepfleet.cache.rows.index import Snapshot
from sweepfleet.orchestrator.journal.models import AttemptResult, RefitBasis, Serving, SubsetOutcome, WinnerRecord

# The parts of a sweep's key whose change calls only for a refit.
NIGHTLY_PARTS = ("rows", "the query's params")
# A subset within both of these is small, and shares a block with others.
SMALL_BYTES = 32 * 2**20
SMALL_SECONDS = 5


@dataclass(frozen=True)
class ChosenRows:
    """A subset's snapshot and those of the fleet's `tables`, and the time at which they were known to be the newest."""

    snapshot: Snapshot
    as_of: float
    tables: Mapping[str, Snapshot] = field(default_factory=dict)

    @property
    def digest(self) -> str:
        tables = {name: table.digest for name, table in self.tables.items()}
        return key_of(self.snapshot.digest, tables) if tables else self.snapshot.digest

    @property
    def memory(self) -> int:
        return self.snapshot.memory + sum(table.memory for table in self.tables.values())


@dataclass(frozen=True)
class Attempts:
    """The attempts at one sweep, refit or final fit. `result` is the last one's."""

    folder: str
    count: int = 0
    result: AttemptResult | None = None

    @property
    def last(self) -> str:
        return f"{self.folder}/{self.count}"

    @property
    def has_failed(self) -> bool:
        return self.result is not None and not self.result.is_scored

    def to_run(self, first: int = 1) -> str:
        """Give the attempt that goes on, or a new one if the last has failed."""
        return f"{self.folder}/{max(self.count + self.has_failed, first)}"


@dataclass(frozen=True)
class StoredSubset:
    id: str
    rows: ChosenRows
    parts: Mapping[str, str]
    sweep: Attempts
    outcome: SubsetOutcome | None = None
    known: WinnerRecord | None = None
    """A model in its history that has these very rows and this code."""
    basis: RefitBasis | None = None
    """The sweep behind `known`, or the one whose config a refit takes."""
    refit: Attempts | None = None
    final: Attempts | None = None
    is_small: bool = False
    """Whether a refit is so quick that it needs no attempt in the store: after a kill it simply runs again."""
    held_elsewhere: bool = False

    @property
    def winner(self) -> WinnerRecord | None:
        return self.outcome.winner if self.outcome else None

    @property
    def serving(self) -> Serving | None:
        return self.outcome.serving if self.outcome else None


def changes(winner: WinnerRecord, parts: Mapping[str, str]) -> list[str]:
    """Name the parts that differ from the winner's."""
    names = (name for name in {**parts, **winner.parts} if name not in winner.unread_parts)
    return [name for name in names if parts.get(name) != winner.parts.get(name)]

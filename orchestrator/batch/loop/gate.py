"""Keeps every result from the store and the target until the batch's rows have passed the checks."""

from __future__ import annotations

from dataclasses import dataclass

from rpds import HashTrieMap

from sweepfleet.cache.rows.index import Snapshot
from sweepfleet.orchestrator.journal.objections import Objection
from sweepfleet.orchestrator.policy.row_checks import Seen


@dataclass(frozen=True)
class Gate:
    """It waits only for pulls, and never for a lane."""

    is_open: bool = False
    seen: tuple[HashTrieMap[str, Snapshot | None], ...] = ()
    """For each of the checks' queries, the rows that have come, by subset id."""
    is_final: bool = False
    """Whether the rows of every subset have been judged."""
    objections: tuple[Objection, ...] = ()

    @property
    def has_stopped_the_batch(self) -> bool:
        return any(each.stops_the_batch for each in self.objections)

    def rows(self) -> list[Seen]:
        return [dict(each.items()) for each in self.seen]

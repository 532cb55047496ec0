"""The fleet's list of subsets: how it has changed, and whether a subset with no rows is a mistyped key."""

import difflib
import threading
from collections.abc import Sequence
from functools import cached_property

from sweepfleet.base.values import spell
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.fleet.subsets import Subset, label_of
from sweepfleet.orchestrator.fleet.subsets_query import Ask
from sweepfleet.orchestrator.journal.batches import SomeSubsets
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.journal.models import Failure

# Comparing a key with every other takes long, so only so many get the nearest by their letters.
_SEARCHES = 20
_KEYS_KEPT = 1_000


def came_and_went(
    records: FleetRecords, before: Sequence[str] | None, subsets: Sequence[Subset]
) -> dict[str, SomeSubsets]:
    """`before` is what the store listed until this batch described its fleet. In a first list nothing has come."""
    if before is None:
        return {}
    earlier, listed = set(before), set(records.summary().listed or ())
    new, gone = listed - earlier, sorted(earlier - listed)
    came = [each.json for each in subsets if each.id in new][:_KEYS_KEPT]
    went = [outcome.subset for outcome in map(records.latest, gone[:_KEYS_KEPT]) if outcome]
    return {
        "came": SomeSubsets(count=len(new), subsets=tuple(came)),
        "went": SomeSubsets(count=len(gone), subsets=tuple(sorted(went, key=label_of))),
    }


class UnlistedSubsets:
    def __init__(self, spec: BatchSpec, ask: Ask) -> None:
        self._spec, self._ask, self._lock, self._searches = spec, ask, threading.Lock(), 0

    def objection(self, empty: Subset) -> Failure | None:
        """Object to a subset that has no rows, if someone asked for it and the fleet does not list it."""
        if self._spec.request.is_whole:
            return None
        with self._lock:
            if empty.id in self._listed:
                return None
            nearest = self._by_loose_key.get(key := _loosely(empty))
            if nearest is None and self._searches < _SEARCHES:
                self._searches += 1
                close = difflib.get_close_matches(key, self._by_loose_key, n=1, cutoff=0.3)
                nearest = self._by_loose_key[close[0]] if close else None
        fix = f"The nearest listed key is {nearest.label}." if nearest else "Check its key."
        return Failure.of("", f"{empty.label} is not listed by the fleet, and is empty. {fix}")

    @cached_property
    def _listed(self) -> dict[str, Subset]:
        return {subset.id: subset for subset in self._spec.listed_subsets(self._ask)}

    @cached_property
    def _by_loose_key(self) -> dict[str, Subset]:
        return {_loosely(subset): subset for subset in self._listed.values()}


def _loosely(subset: Subset) -> str:
    """Leave out what people and spreadsheets change: letter case, spaces at the ends and leading zeros."""
    return ",".join((spell(value) or "").strip().casefold().lstrip("0") for value in subset.values.values())

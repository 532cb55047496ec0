"""Finds the snapshots that a subset is trained on or predicted from: its own rows, and the fleet's `tables`."""

import time
from dataclasses import replace

from sweepfleet.cache.snapshots import RowsRequest, Snapshot, Snapshots
from sweepfleet.orchestrator.batch.decisions import ChosenRows
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.fleet.subsets import Subset


class RowsFinder:
    """With `predicts`, a subset's own rows are those of `predict_query`."""

    def __init__(self, spec: BatchSpec, snapshots: Snapshots, *, predicts: bool = False) -> None:
        self._spec, self._snapshots, self._predicts = spec, snapshots, predicts
        self._began = time.time()

    def at_hand(self, subset: Subset) -> ChosenRows | None:
        """Give fresh rows, if that takes no query."""
        now, tables = time.time(), dict[str, Snapshot]()
        if (snapshot := self._snapshots.fresh(self._need(subset))) is None:
            return None
        for name, need in self._tables(subset).items():
            if (table := self._snapshots.fresh(need)) is None:
                return None
            tables[name] = table
        return ChosenRows(snapshot, now, tables)

    def obtain(self, subset: Subset, *, again: bool = False) -> tuple[ChosenRows, bool]:
        """Give fresh rows, and whether any were pulled. `again` is for when a snapshot has turned out to be damaged."""

        def get(need: RowsRequest) -> tuple[Snapshot, bool]:
            return self._snapshots.obtain(replace(need, refresh=True) if again else need)

        snapshot, pulled = get(self._need(subset))
        found = {name: get(need) for name, need in self._tables(subset).items()}
        rows = ChosenRows(snapshot, time.time(), {name: table for name, (table, _) in found.items()})
        return rows, pulled or any(was_pulled for _, was_pulled in found.values())

    def _need(self, subset: Subset) -> RowsRequest:
        spec = self._spec
        if not self._predicts:
            return spec.need(subset)
        need = spec.need(subset, spec.fleet.predict_query)
        return self._once(need) if spec.request.trains and not spec.fleet.predict_query else need

    def _tables(self, subset: Subset) -> dict[str, RowsRequest]:
        tables = self._spec.fleet.tables or {}
        return {name: self._once(self._spec.need(subset, sql)) for name, sql in tables.items()}

    def _once(self, need: RowsRequest) -> RowsRequest:
        """Rows that a batch asks for many times need only have been fresh when it began."""
        return replace(need, refresh=False, max_age=time.time() - self._began + (0 if need.refresh else need.max_age))

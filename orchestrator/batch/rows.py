"""Finds the snapshots that a subset is trained on or predicted from: its own rows, and the fleet's `tables`."""

import threading
import time
from collections.abc import Sequence
from dataclasses import replace

from sweepfleet.cache.scan import Scan
from sweepfleet.cache.snapshots import RowsRequest, Snapshot, Snapshots
from sweepfleet.orchestrator.batch.decisions import ChosenRows
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.fleet.subsets import Subset


class RowsFinder:
    """With `predicts`, a subset's own rows are those of `predict_query`.

    `subsets` are those that a scan may pull, in the order in which they will be asked for. Without any, none is run.
    """

    def __init__(
        self, spec: BatchSpec, snapshots: Snapshots, subsets: Sequence[Subset] = (), *, predicts: bool = False
    ) -> None:
        self._spec, self._snapshots, self._subsets, self._predicts = spec, snapshots, subsets, predicts
        self._began, self._lock, self._mending = time.time(), threading.Lock(), threading.Lock()
        self._scan: Scan | None = None

    def at_hand(self, subset: Subset) -> ChosenRows | None:
        """Give fresh rows, if that takes no query."""
        now, need, tables = time.time(), self._need(subset), dict[str, Snapshot]()
        # The scan may have overtaken the look-ups, and its subsets must still count as pulled.
        if (snapshot := self._snapshots.fresh(need)) is None or (self._scan and self._scan.owes(need)):
            return None
        for name, need in self.tables(subset).items():
            if (table := self._snapshots.fresh(need)) is None:
                return None
            tables[name] = table
        return ChosenRows(snapshot, now, tables)

    def obtain(self, subset: Subset, *, damaged: ChosenRows | None = None) -> tuple[ChosenRows, bool]:
        """Give fresh rows, and whether any were pulled. `damaged` are rows of which some file could not be read."""
        snapshots, need = self._snapshots, self._need(subset)
        # The tables come first, so that one with a typo costs no scan.
        tables, pulled_a_table = dict[str, Snapshot](), False
        for name, its_need in self.tables(subset).items():
            tables[name], pulled = self._table(its_need, damaged.tables.get(name) if damaged else None)
            pulled_a_table |= pulled
        if damaged:
            snapshot, pulled = snapshots.obtain(replace(need, refresh=True))
        else:
            snapshot, pulled = (self._scanner() or snapshots).obtain(need)
        return ChosenRows(snapshot, time.time(), tables), pulled or pulled_a_table

    def tables(self, subset: Subset) -> dict[str, RowsRequest]:
        tables = self._spec.fleet.tables or {}
        return {name: self._once(self._spec.need(subset, sql)) for name, sql in tables.items()}

    def close(self) -> None:
        """Wait until a scan has ended, which it does soon after the snapshots' `cancel` is set."""
        if self._scan:
            self._scan.join()

    def _table(self, need: RowsRequest, suspect: Snapshot | None) -> tuple[Snapshot, bool]:
        """Of all the subsets that meet one damaged table, only the first pulls it again."""
        if (found := self._snapshots.fresh(need)) and found != suspect:
            return found, False
        if found is None:
            return self._snapshots.obtain(need)
        with self._mending:
            return self._snapshots.obtain(replace(need, refresh=self._snapshots.fresh(need) == suspect))

    def _scanner(self) -> Scan | None:
        name = "predict_scan" if self._predicts and self._spec.fleet.predict_query else "scan"
        with self._lock:
            if self._scan is None and self._subsets and (query := self._spec.scan(name)):
                needs = [(subset.values, self._need(subset)) for subset in self._subsets]
                self._scan = Scan(self._snapshots, query, needs, name=name)
        return self._scan

    def _need(self, subset: Subset) -> RowsRequest:
        spec = self._spec
        if not self._predicts:
            return spec.need(subset)
        need = spec.need(subset, spec.fleet.predict_query)
        return self._once(need) if spec.request.trains and not spec.fleet.predict_query else need

    def _once(self, need: RowsRequest) -> RowsRequest:
        """Rows that a batch asks for many times need only have been fresh when it began."""
        if need.refresh:
            need = replace(need, refresh=False, max_age=0, watermark=None)
        return replace(need, fresh_at=self._began)

"""What the checks have objected to on recent nights, answered or not, for the marks on the report's charts."""

from collections import defaultdict
from typing import Any

from sweepfleet.cache.store import DamagedRecordError
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.batches import BatchState
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.results.overlay import BatchStatus

BATCHES_READ = 200

_BATCHES_AT_ONCE = 16


class PastObjections:
    """`listed` is JSON for the scripts. `by_subset` gives places in it, but for objections to a whole batch."""

    def __init__(self, records: FleetRecords, damaged: list[DamagedRecordError]) -> None:
        self.listed: list[dict[str, Any]] = []
        self.by_subset: dict[str, list[int]] = defaultdict(list)
        paths = list(map(records.batch_path, records.batch_ids()[-BATCHES_READ:]))
        for start in range(0, len(paths), _BATCHES_AT_ONCE):
            for batch in records.store.read_all(paths[start : start + _BATCHES_AT_ONCE], BatchState, damaged).values():
                if batch.objections and not (batch.no_promote or BatchStatus.of(batch).is_ahead):
                    self._add(batch)

    def _add(self, batch: BatchState) -> None:
        for objection in batch.objections:
            is_of_all = objection.stops_the_batch or objection.check == "late"
            for subset in () if is_of_all else objection.subsets:
                self.by_subset[Subset(subset).id].append(len(self.listed))
            said = {"check": objection.check, "message": objection.message}
            self.listed.append({"day": batch.run_date, "all": is_of_all, **said})

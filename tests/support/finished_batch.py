"""Shows Prefect a batch that needs no Ray. As a program, it ends that batch when its input closes."""

import sys
import threading

from sweepfleet.base.processes import Process
from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.journal.batches import BatchState, SubsetState
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords


class FinishedBatch:
    """It has so many subsets in each state, from the moment that `ended` is set."""

    def __init__(self, folder, fleet, **counts):
        self.records, self.ended = FleetRecords(Store(str(folder)), fleet), threading.Event()
        states = [state for state, count in counts.items() for _ in range(count)]
        self._subsets = tuple(SubsetState(subset={"n": n}, state=state, score=1) for n, state in enumerate(states))
        self._state = BatchState(
            id="1", fleet=fleet, metric="loss", mode="min", trials=1, process=Process.current(), started=0, updated=0
        )

    @classmethod
    def stored(cls, records, batch):
        """A batch of the store, which has ended."""
        made = cls(records.store.url, records.fleet)
        made._state = records.batch(batch)
        made._subsets = made._state.subsets
        made.ended.set()
        return made

    def state(self):
        running = tuple(each.model_copy(update={"state": "running"}) for each in self._subsets)
        return self._state.model_copy(update={"subsets": self._subsets if self.ended.is_set() else running})

    def wait(self, timeout):
        return self.ended.wait(timeout)

    def stop(self):
        self.ended.set()

    def raise_if_broken(self):
        pass


if __name__ == "__main__":
    from sweepfleet.cli import _show_only_our_warnings
    from sweepfleet.flows import flow, server

    _show_only_our_warnings()
    flow._PATIENCE_SECONDS = float(sys.argv[2])
    server._ANSWER_SECONDS = 1
    batch = FinishedBatch(".", sys.argv[1], done=10)
    threading.Thread(target=lambda: (sys.stdin.read(), batch.ended.set()), daemon=True).start()
    print(len(flow.follow(batch).subsets))

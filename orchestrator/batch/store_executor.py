"""Carries out the commands that need only the store and the source."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from sweepfleet.orchestrator.batch import messages as m
from sweepfleet.orchestrator.batch.decisions import ChosenRows
from sweepfleet.orchestrator.batch.subset_reader import SubsetReader
from sweepfleet.orchestrator.batch.work import Work
from sweepfleet.orchestrator.records.models import Skipped

_THREADS = 8


class StoreExecutor:
    def __init__(self, batch: str, reader: SubsetReader, tell: m.Listener) -> None:
        self._batch, self._reader, self._spec, self._tell = batch, reader, reader.spec, tell
        # Each kind has threads of its own, so that a result does not queue behind pulls or thousands of look-ups.
        self._kinds: dict[type, tuple[ThreadPoolExecutor, Callable[[Work], m.Event]]] = {
            m.LookUp: (ThreadPoolExecutor(_THREADS, "sweepfleet-lookup"), self._look_up),
            m.PullRows: (ThreadPoolExecutor(self._spec.settings.limits.pulls, "sweepfleet-pull"), self._pull),
            m.Publish: (ThreadPoolExecutor(_THREADS, "sweepfleet-publish"), self._publish),
        }

    def execute(self, command: m.StoreCommand) -> None:
        threads, carry_out = self._kinds[type(command)]
        threads.submit(lambda: self._tell(m.answer(command, lambda: carry_out(command.work))))

    def close(self) -> None:
        for threads, _ in self._kinds.values():
            threads.shutdown(cancel_futures=True)

    def _look_up(self, work: Work) -> m.Event:
        rows = work.stored.rows if work.stored else self._reader.rows_at_hand(work.subset)
        return m.Found(work.position, self._reader.read(work.subset, rows) if rows else None)

    def _pull(self, work: Work) -> m.Event:
        need, began = self._spec.need(work.subset), time.monotonic()
        snapshot, pulled = self._reader.snapshots.obtain(replace(need, refresh=need.refresh or work.pulled_again))
        seconds = time.monotonic() - began if pulled else None
        return m.Found(work.position, self._reader.read(work.subset, ChosenRows(snapshot, time.time())), seconds)

    def _publish(self, work: Work) -> m.Event:
        records, finish, stored = self._spec.records, work.finish, work.stored
        assert finish is not None
        is_current = records.publish(
            work.subset,
            finish.status,
            self._batch,
            winner=finish.winner,
            error=finish.failure,
            skipped=Skipped(reason=finish.reason, parts=dict(stored.parts)) if stored and finish.reason else None,
            as_of=stored.rows.as_of if stored else None,
        )
        if stored:
            # Also when unchanged: a batch that died just after concluding left a pin, which would keep its rows.
            records.unpin(self._reader.pin_key(work.subset), stored.rows.snapshot)
        return m.Published(work.position, superseded=not is_current)

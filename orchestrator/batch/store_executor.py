"""Carries out the commands that need only the store and the source."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from sweepfleet.orchestrator.batch import messages as m
from sweepfleet.orchestrator.batch.decisions import ChosenRows
from sweepfleet.orchestrator.batch.sweep_store import SweepStore
from sweepfleet.orchestrator.batch.work import Work

_THREADS = 8


class StoreExecutor:
    def __init__(self, batch: str, sweeps: SweepStore, tell: m.Listener) -> None:
        self._batch, self._sweeps, self._spec, self._tell = batch, sweeps, sweeps.spec, tell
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
        rows = work.stored.rows if work.stored else self._sweeps.rows_at_hand(work.subset)
        return m.Found(work.position, self._sweeps.read(work.subset, rows) if rows else None)

    def _pull(self, work: Work) -> m.Event:
        need, began = self._spec.need(work.subset), time.monotonic()
        snapshot, pulled = self._sweeps.snapshots.obtain(replace(need, refresh=need.refresh or work.pulled_again))
        seconds = time.monotonic() - began if pulled else None
        return m.Found(work.position, self._sweeps.read(work.subset, ChosenRows(snapshot, time.time())), seconds)

    def _publish(self, work: Work) -> m.Event:
        records, as_of = self._spec.records, work.stored.rows.as_of if work.stored else None
        is_current = records.publish(
            work.subset,
            "done" if work.winner else "failed" if work.failure else "empty",
            self._batch,
            winner=work.winner,
            error=work.failure,
            as_of=as_of,
        )
        if work.stored:
            # Also when unchanged: a batch that died just after concluding left a pin, which would keep its rows.
            records.unpin(self._sweeps.pin_key(work.subset), work.stored.rows.snapshot)
        return m.Published(work.position, superseded=not is_current)

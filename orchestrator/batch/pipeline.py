"""The way of one subset: pull, decide, admit, stage, sweep, record."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from sweepfleet.base.errors import CancelledError
from sweepfleet.cache.snapshots import Snapshots
from sweepfleet.cache.sources import BadQueryError, LoginRefusedError, SourceError
from sweepfleet.orchestrator.batch.board import Board
from sweepfleet.orchestrator.batch.decisions import decide, pin_key, shape_for, snapshot_at_hand
from sweepfleet.orchestrator.batch.history import SweepHistory
from sweepfleet.orchestrator.batch.outcomes import Outcomes
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.batch.stay import Stays
from sweepfleet.orchestrator.batch.work import Waiting, Work
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.lanes.lane import Lane
from sweepfleet.orchestrator.records.attempts import Attempt
from sweepfleet.orchestrator.records.models import Failure

_LOOKUP_THREADS = 8


class Pipeline:
    """Each step hands the subset on to the next. The lane pool calls `sweep` once a lane is free for it."""

    def __init__(
        self, stays: Stays, halted: threading.Event, on_error: Callable[[BaseException], None], wake: Callable[[], None]
    ) -> None:
        self._stays, self._halted, self._on_error, self._wake = stays, halted, on_error, wake
        self._spec: BatchSpec = stays.spec
        self._snapshots: Snapshots = stays.snapshots
        self._board: Board = stays.board
        self._history: SweepHistory = stays.history
        self._outcomes: Outcomes = stays.outcomes
        # Subsets whose data is in the store must not queue behind pulls, so the two have threads of their own.
        self._lookups = ThreadPoolExecutor(_LOOKUP_THREADS, "sweepfleet-lookup")
        self._pulls = ThreadPoolExecutor(self._spec.settings.limits.pulls, "sweepfleet-pull")
        self._held_elsewhere: list[Work] = []
        self._upstream: set[object] = set()
        self._largest_peak = 0
        self.waiting = Waiting()

    @property
    def more_to_come(self) -> bool:
        return bool(self._upstream or self._held_elsewhere)

    def begin(self, subsets: Sequence[Subset]) -> None:
        winners = self._history.winners
        works = [Work(position, subset) for position, subset in enumerate(subsets)]
        # Those that were large last time are pulled first, since they are to start first.
        works.sort(key=lambda work: -winners[work.subset.id].data_bytes if work.subset.id in winners else 0)
        for work in works:
            self._submit(self._lookups, self._look, work)

    def _look(self, work: Work) -> None:
        if snapshot := snapshot_at_hand(self._spec, self._snapshots, work.subset):
            work.snapshot = snapshot
            self._decide(work)
        else:
            self._board.update_subset(work.position, reason="waiting for its turn to pull")
            self._submit(self._pulls, self._pull, work)

    def _pull(self, work: Work) -> None:
        self._board.update_subset(work.position, state="pulling", reason=None)
        need, began = self._spec.need(work.subset), time.monotonic()
        try:
            work.snapshot, pulled = self._snapshots.obtain(replace(need, refresh=need.refresh or work.pulled_again))
        except LoginRefusedError:
            raise
        except SourceError as error:
            self._outcomes.failed(work, Failure.of("", str(error)), "pull")
            if isinstance(error, BadQueryError) and self._outcomes.all_failed_alike("pull"):
                raise
            return
        if pulled:
            self._board.update_subset(work.position, pulled=True, pull_seconds=time.monotonic() - began)
        work.lease = None
        self._decide(work)

    def _decide(self, work: Work) -> None:
        self._outcomes.passed("pull")
        if not work.snapshot.rows:
            self._outcomes.empty(work)
        elif self._attempt_to_run(work):
            sweep = self._spec.identity.sweep_key(work.snapshot.digest)
            work.lease = work.lease or self._spec.records.sweep_lease(work.subset.id, sweep)
            if work.lease.is_free():
                self._queue(work)
            else:
                self._set_aside(work)

    def sweep(self, lane: Lane, work: Work) -> frozenset[str] | None:
        """Give the checksums of the snapshots on the lane's node, or None if the lane is of no further use."""
        assert work.lease is not None
        if not work.lease.try_acquire():
            self._set_aside(work)
            return frozenset()
        try:
            # Another batch may have run this sweep while it waited here.
            if (attempt := self._attempt_to_run(work)) is None:
                return frozenset()
            report, next_step = self._stays.run(lane, work, attempt)
        finally:
            work.lease.release()
        if next_step == "queue":
            self._queue(work)
        elif next_step == "pull":
            self._submit(self._pulls, self._pull, work)
        return None if report.driver_spent else report.cached

    def tend(self) -> None:
        """Look again at the sweeps that another batch held, and resize the waiting ones by what has been learnt."""
        for _ in range(len(self._held_elsewhere)):
            self._submit(self._lookups, self._decide, self._held_elsewhere.pop(0))
        if self._history.largest_peak > 1.2 * self._largest_peak:
            self._largest_peak = self._history.largest_peak
            for work in self.waiting.drain():
                self._queue(work)

    def close(self) -> None:
        for threads in (self._lookups, self._pulls):
            threads.shutdown(cancel_futures=True)

    def _attempt_to_run(self, work: Work) -> Attempt | None:
        decision = decide(self._spec, work)
        if decision.settled is None:
            return decision.attempt
        self._outcomes.won(work, decision.attempt, decision.settled, "unchanged")
        pin = pin_key(self._spec, self._snapshots, work.subset)
        # A batch that died just after concluding left its pin, which would keep these rows for ever.
        if self._spec.records.pinned(pin):
            self._spec.records.unpin(pin)
        return None

    def _queue(self, work: Work) -> None:
        peak = self._history.peak_memory(work.snapshot.memory)
        work.shape = shape_for(self._spec.fleet, self._stays.types, work, peak)
        self._board.update_subset(work.position, state="waiting", reason=None)
        self.waiting.add(work)

    def _set_aside(self, work: Work) -> None:
        self._board.update_subset(work.position, state="waiting", reason="another batch is running this sweep")
        self._held_elsewhere.append(work)

    def _submit(self, threads: ThreadPoolExecutor, step: Callable[[Work], None], work: Work) -> None:
        token = object()

        def run() -> None:
            try:
                if not self._halted.is_set():
                    step(work)
            except CancelledError:
                pass
            except BaseException as error:
                self._on_error(error)
            finally:
                self._upstream.discard(token)
                self._wake()

        if not self._halted.is_set():
            self._upstream.add(token)
            threads.submit(run)

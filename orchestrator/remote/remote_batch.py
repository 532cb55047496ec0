"""A batch that runs as a Ray job on another machine, and is watched through the store."""

import json
import threading
import time
from contextlib import suppress
from dataclasses import replace

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.cache.store import StoreError
from sweepfleet.orchestrator.batch.running import RunningBatch
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.journal.batches import SILENCE_SECONDS, BatchState, new_batch_id
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.remote import job
from sweepfleet.orchestrator.remote.job_request import (
    caller_lease,
    place_request,
    refuse_relative_target,
    remove_request,
)
from sweepfleet.orchestrator.remote.jobs_api import JobExit, JobsApi
from sweepfleet.orchestrator.remote.stored_project import store_for_the_head

_POLL_SECONDS = 0.5
_SUBSETS_READ_PER_SECOND = 2_000
_LOG_LINES = 15


class JobFailedError(SweepfleetError):
    """The job ended before its batch did, and not through bad input."""


class RemoteBatch(RunningBatch):
    def __init__(self, spec: BatchSpec, batch: str | None = None) -> None:
        refuse_relative_target(spec)
        self._id = batch or new_batch_id()
        self._job = f"sweepfleet-{spec.fleet.name}-{self._id}"
        self._saved: BatchState | None = None
        # A store that is away is only asked again at the next look, so that a cancel does not wait for it.
        self._impatient = FleetRecords(replace(spec.store, patience=0), spec.fleet.name)
        super().__init__(spec, self._id)

    def _run(self) -> None:
        try:
            self._submit_and_watch()
        except BaseException as error:
            self._error = error
        self._shown = self._shown.at_end(self._error, cancelled=self._cancelled.is_set())
        with suppress(StoreError):
            # A job that was killed has left a state that says it is running.
            if self._saved and self._saved.ended is None:
                self._impatient.save_batch(self._shown)
        self._ended.set()

    def _submit_and_watch(self) -> None:
        store, api = self._spec.store, JobsApi(self._spec.settings.cluster)
        place_request(store, self._id, store_for_the_head(self._spec), self._spec.request)
        try:
            with caller_lease(store, self._id).held(threading.Event()):
                if self._cancelled.is_set():
                    return
                api.submit(self._job, [job.__name__, json.dumps(job.versions()), store.url, self._id])
                ending = self._watch(api)
        finally:
            with suppress(StoreError):
                remove_request(self._impatient.store, self._id)
        if not self._cancelled.is_set():
            self._read(self.records)
            self._judge(ending, api)

    def _watch(self, api: JobsApi) -> JobExit | None:
        """Give None if the Jobs API cannot say how the job ended. A dropped tunnel does not stop a batch."""
        heard, told_to_stop = time.monotonic(), False
        while True:
            if self._cancelled.is_set() and not told_to_stop:
                if not api.stop(self._job):
                    # The job also stops when it finds the caller's lease released.
                    return None
                told_to_stop = True
            reachable, ending = api.ending(self._job)
            with suppress(StoreError):
                if self._read(self._impatient):
                    heard = time.monotonic()
            if reachable:
                heard = time.monotonic()
            if ending or (not reachable and self._shown.ended) or time.monotonic() - heard > SILENCE_SECONDS:
                return ending
            pause = max(_POLL_SECONDS, len(self._shown.subsets) / _SUBSETS_READ_PER_SECOND)
            time.sleep(_POLL_SECONDS / 2) if told_to_stop else self._cancelled.wait(pause)

    def _read(self, records: FleetRecords) -> bool:
        """Say whether the job has written anything new."""
        saved = records.batch(self._id)
        if saved is None or saved == self._saved:
            return False
        self._shown = self._saved = saved
        return True

    def _judge(self, ending: JobExit | None, api: JobsApi) -> None:
        state = self._shown
        if state.ended and not state.error and not state.cancelled:
            return
        again = "Finished trials are kept, and the same command goes on from them."
        if state.cancelled or (ending and ending.stopped):
            why = "on the cluster" if ending and ending.stopped else "since it no longer heard from this process"
            raise JobFailedError(f"The Ray job {self._job} was stopped {why}. {again}")
        if ending is None:
            raise JobFailedError(state.error or f"The Ray job {self._job} has fallen silent. Is the head up? {again}")
        lines = api.output(self._job, ending).strip().splitlines()
        if marked := [line for line in lines if line.startswith(job.ERROR_MARK)]:
            raise SweepfleetError(json.loads(marked[-1].removeprefix(job.ERROR_MARK)))
        tail = "\n".join(f"  {line}" for line in lines[-_LOG_LINES:])
        ending.raise_if_it_could_not_start(tail)
        status = "" if ending.exit_code is None else f" with status {ending.exit_code}"
        raise JobFailedError(f"The Ray job {self._job} failed{status}. {again} Its last output:\n{tail}")

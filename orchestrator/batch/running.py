"""What those who watch a batch may ask of it, wherever it runs."""

import threading
import time
from abc import ABC, abstractmethod

from sweepfleet.base.values import to_json
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.journal.batches import BatchState

_STOP_SECONDS = 13


class RunningBatch(ABC):
    def __init__(self, spec: BatchSpec, batch: str | None) -> None:
        self._spec, self.records = spec, spec.records
        params = {name: to_json(value) for name, value in spec.params.values.items()}
        flags = {"trains": spec.request.trains, "no_promote": spec.request.no_promote, "accepted": spec.request.accept}
        self._shown = BatchState.new(
            spec.fleet,
            batch,
            to=spec.target,
            params=params,
            is_whole=spec.request.is_whole,
            finish_by=spec.request.finish_by,
            **flags,
        )
        self._cancelled, self._ended = threading.Event(), threading.Event()
        self._error: BaseException | None = None
        self._deadline: float | None = None
        threading.Thread(target=self._run, name="sweepfleet-batch", daemon=True).start()

    def state(self) -> BatchState:
        """The batch as it is now. It has no subsets until they have been listed."""
        return self._shown

    def wait(self, timeout: float) -> bool:
        """Say whether the batch has ended, and has given back all that it held."""
        return self._ended.wait(timeout)

    def cancel(self) -> None:
        self._cancelled.set()

    def stop(self) -> None:
        """Each watcher calls this as it leaves, and together they wait only once for a batch that hangs."""
        self._deadline = self._deadline or time.monotonic() + _STOP_SECONDS
        self.cancel()
        self.wait(max(0, self._deadline - time.monotonic()))

    def raise_if_broken(self) -> None:
        """Raise what ended the batch as a whole, if anything did."""
        if self._error:
            raise self._error

    @abstractmethod
    def _run(self) -> None: ...

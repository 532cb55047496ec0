"""Carries out WriteForecast: one thread gives the target whatever forecasts have piled up since its last write."""

import queue
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import pyarrow as pa

from sweepfleet.cache.targets import Forecast, Target, open_target
from sweepfleet.orchestrator.batch import messages as m
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.fleet.subsets import Subset


class ForecastWriter:
    def __init__(self, spec: BatchSpec, target: Target, tell: m.Listener) -> None:
        self._spec, self._target, self._tell = spec, target, tell
        self._commands: queue.SimpleQueue[m.WriteForecast | None] = queue.SimpleQueue()
        self._broken: BaseException | None = None
        self._thread = threading.Thread(target=self._keep_writing, name="sweepfleet-forecasts", daemon=True)
        self._thread.start()

    @property
    def waiting_for(self) -> str | None:
        """What holds up the target just now, if anything does."""
        return None

    def execute(self, command: m.WriteForecast) -> None:
        self._commands.put(command)

    def close(self) -> None:
        self._commands.put(None)
        self._thread.join()

    def _keep_writing(self) -> None:
        while True:
            piled = [self._commands.get(), *(self._commands.get() for _ in range(self._commands.qsize()))]
            if commands := [each for each in piled if each]:
                self._write(commands)
            if len(commands) < len(piled):
                return

    def _write(self, commands: list[m.WriteForecast]) -> None:
        try:
            if self._broken:
                raise self._broken
            errors = self._target.replace([self._forecast(each) for each in commands])
        except BaseException as error:
            self._broken = error
            for command in commands:
                self._tell(m.CommandFailed(command, error))
        else:
            for command, cause in zip(commands, errors, strict=True):
                self._tell(m.ForecastWritten(command.work.position, cause))

    def _forecast(self, command: m.WriteForecast) -> Forecast:
        subset, rows = command.work.subset, command.rows
        return Forecast(
            subset.values, self._spec.params_of(subset), rows.model, pa.ipc.open_stream(rows.content).read_all()
        )


@contextmanager
def open_writer(
    spec: BatchSpec, subsets: Sequence[Subset], tell: m.Listener, cancel: threading.Event
) -> Iterator[ForecastWriter]:
    """Check that the batch's target takes these subsets' forecasts, and start writing. `cancel` ends any wait."""
    assert spec.target is not None
    with closing(open_target(spec.target, spec.source)) as target:
        target.check([{**subset.values, **spec.params_of(subset)} for subset in subsets])
        with closing(ForecastWriter(spec, target, tell)) as writer:
            yield writer

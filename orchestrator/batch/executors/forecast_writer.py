"""Carries out WriteForecast: one thread gives the target whatever forecasts have piled up since its last write."""

import queue
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress

import pyarrow as pa

from sweepfleet.cache.store import DamagedRecordError
from sweepfleet.orchestrator.batch.loop import messages as m
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.forecasts import Author, Forecast, Labels, Target, open_target
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords

# A write costs nearly the same for one forecast as for many. So a few wait for more, for a tenth of the time that the
# batch has taken so far and no longer than this many seconds.
_LONGEST_WAIT = 2
_ENOUGH, _ENOUGH_BYTES, _MOST = 64, 4 * 2**20, 1000
# The forecasts of one block come within this many seconds of each other.
_BURST_GAP = 0.01


class ForecastWriter:
    def __init__(self, spec: BatchSpec, target: Target, tell: m.Listener, expected: int) -> None:
        self._spec, self._target, self._tell, self._expected = spec, target, tell, expected
        self._commands: queue.SimpleQueue[m.WriteForecast | None] = queue.SimpleQueue()
        self._broken: BaseException | None = None
        self._began, self._is_closed = time.monotonic(), False
        self._thread = threading.Thread(target=self._keep_writing, name="sweepfleet-forecasts", daemon=True)
        self._thread.start()

    @property
    def waiting_for(self) -> str | None:
        """What holds up the target just now, if anything does."""
        return self._target.waiting_for

    def execute(self, command: m.WriteForecast) -> None:
        self._commands.put(command)

    def close(self) -> None:
        """Write what has been given."""
        self._commands.put(None)
        self._thread.join()

    def _keep_writing(self) -> None:
        while not self._is_closed:
            if commands := self._next_pile():
                self._write(commands)

    def _next_pile(self) -> list[m.WriteForecast]:
        pile, size, command = [], 0, self._commands.get()
        deadline = (now := time.monotonic()) + min(_LONGEST_WAIT, (now - self._began) / 10)
        while command:
            pile.append(command)
            size, self._expected = size + len(command.rows.content), self._expected - 1
            if len(pile) == _MOST:
                return pile
            is_enough = len(pile) >= _ENOUGH or size >= _ENOUGH_BYTES or self._expected <= 0
            left = max(0, deadline - time.monotonic())
            try:
                command = self._commands.get(timeout=min(left, _BURST_GAP) if is_enough else left)
            except queue.Empty:
                return pile
        self._is_closed = True
        return pile

    def _write(self, commands: list[m.WriteForecast]) -> None:
        try:
            if self._broken:
                raise self._broken
            outcomes = self._target.replace([self._forecast(each) for each in commands])
        except BaseException as error:
            self._broken = error
            for command in commands:
                self._tell(m.CommandFailed(command, error))
        else:
            for command, outcome in zip(commands, outcomes, strict=True):
                self._tell(m.ForecastWritten(command.work.position, outcome.error, outcome.kept))

    def _forecast(self, command: m.WriteForecast) -> Forecast:
        work, made = command.work, command.rows
        rows = pa.ipc.open_stream(made.content).read_all()
        return Forecast(work.subset.values, self._spec.params_of(work.subset), made.model, rows, work.rows.as_of)


@contextmanager
def open_writer(
    spec: BatchSpec, subsets: Sequence[Subset], tell: m.Listener, cancel: threading.Event
) -> Iterator[ForecastWriter]:
    """Check that the batch's target takes these subsets' forecasts, and start writing. `cancel` ends any wait."""
    assert spec.target is not None
    author = Author(spec.fleet.name, spec.request.no_promote, spec.request.accept)
    with closing(open_target(spec.target, author, spec.source, spec.store, cancel)) as target:
        labels = [{**subset.values, **spec.params_of(subset)} for subset in subsets]
        target.check(labels, lambda: _written_by_other_fleets(spec))
        with closing(ForecastWriter(spec, target, tell, len(subsets))) as writer:
            yield writer


def _written_by_other_fleets(spec: BatchSpec) -> Iterator[tuple[str, Labels]]:
    """Release 0.2 did not tell a target whose rows it had, so ask the store what each other fleet last wrote there."""
    for fleet in sorted(set(spec.store.names("fleets")) - {spec.fleet.name}):
        records = FleetRecords(spec.store, fleet)
        with suppress(DamagedRecordError):
            if (last := records.last_batch("forecasts")) and (batch := records.batch(last)) and batch.to == spec.target:
                written = (each for each in batch.subsets if each.forecast and each.forecast.rows)
                yield from ((fleet, {**batch.params, **each.subset}) for each in written)

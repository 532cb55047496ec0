"""Carries out Publish: one thread adds whatever results have piled up to the fleet's journal, in one commit."""

import queue
import threading
import time
from collections.abc import Sequence

from sweepfleet.orchestrator.batch.executors.subset_reader import SubsetReader
from sweepfleet.orchestrator.batch.loop import messages as m
from sweepfleet.orchestrator.batch.loop.work import Work
from sweepfleet.orchestrator.journal.batches import BatchState
from sweepfleet.orchestrator.journal.models import Skipped
from sweepfleet.orchestrator.journal.outcomes import ServingChangedError, SubsetUpdate, SupersededError

# The results of a block come in one burst, which takes the loop about this long to pass on.
_GATHERING_SECONDS = 0.02


class Publisher:
    def __init__(self, batch: BatchState, reader: SubsetReader, tell: m.Listener) -> None:
        self._batch, self._reader, self._spec, self._tell = batch, reader, reader.spec, tell
        self._commands: queue.SimpleQueue[m.Publish | None] = queue.SimpleQueue()
        self._paired: set[str] = set()
        self._thread = threading.Thread(target=self._keep_publishing, name="sweepfleet-publish", daemon=True)
        self._thread.start()

    def execute(self, command: m.Publish) -> None:
        self._commands.put(command)

    def close(self) -> None:
        self._commands.put(None)
        self._thread.join()

    def _keep_publishing(self) -> None:
        while first := self._commands.get():
            time.sleep(_GATHERING_SECONDS)
            piled = [first, *(self._commands.get() for _ in range(self._commands.qsize()))]
            commands = [each for each in piled if each]
            try:
                events = self.publish(commands)
            except BaseException as error:
                events = [m.CommandFailed(command, error) for command in commands]
            for event in events:
                self._tell(event)
            if len(commands) < len(piled):
                return

    def publish(self, commands: Sequence[m.Publish]) -> list[m.Event]:
        records, works = self._spec.records, [command.work for command in commands]
        has_rival = any(work.finish for work in works) and records.other_batch_is_training(self._batch.id)
        updates = {work.position: each for work in works if (each := self._update(work, has_rival))}
        # Publishing also reads what others have committed, even if there is nothing to publish.
        answers = dict(zip(updates, records.publish_all(list(updates.values())), strict=True))
        events: list[m.Event] = []
        for command, work in zip(commands, works, strict=True):
            match answers.get(work.position):
                case ServingChangedError():
                    events.append(m.Overtaken(work.position))
                case SupersededError():
                    events.append(m.Published(work.position, records.latest(work.subset.id), superseded=True))
                case Exception() as error:
                    events.append(m.CommandFailed(command, error))
                case outcome:
                    events.append(m.Published(work.position, outcome or records.latest(work.subset.id)))
                    if _ends_its_sweep(work) and not self._spec.request.no_promote:
                        self._reader.unfinished.end(work.subset.id)
        if self._spec.request.accept:
            self._pair(works, events)
        return events

    def _update(self, work: Work, has_rival: bool) -> SubsetUpdate | None:
        """A mistyped key leaves no trace."""
        request, finish, stored = self._spec.request, work.finish, work.training.stored if work.training else None
        if finish is None or (finish.status == "empty" and finish.failure):
            return None
        return SubsetUpdate(
            work.subset,
            finish.status,
            self._batch.id,
            winner=finish.winner,
            error=finish.failure,
            skipped=Skipped(reason=finish.reason, parts=dict(stored.parts)) if stored and finish.reason else None,
            as_of=stored.rows.as_of if stored else None,
            verdict=finish.verdict,
            replaces=stored.winner.id if stored and stored.winner else None,
            date=self._spec.date,
            began=self._batch.started,
            no_promote=request.no_promote,
            accepted=request.accept,
            has_rival=has_rival,
            deferred=finish.deferred if finish.winner or not work.training else work.training.deferred,
        )

    def _pair(self, works: Sequence[Work], events: Sequence[m.Event]) -> None:
        """With --accept, today's `predict` and `evaluate` are from now on given the models that the batch has met."""
        outcomes = (event.outcome for event in events if isinstance(event, m.Published))
        codes = {outcome.serving.model.code for outcome in outcomes if outcome and outcome.serving}
        codes |= {work.made.code for work in works if work.made and work.made.code}
        self._spec.pair(codes - self._paired)
        self._paired |= codes


def _ends_its_sweep(work: Work) -> bool:
    """The trials of a sweep that was cut short warm-start the next one, even if none of them has won."""
    return work.finish is not None and work.finish.status != "failed" and not work.finish.deferred

"""Carries out the commands that need only the store and the source."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from sweepfleet.orchestrator.batch import messages as m
from sweepfleet.orchestrator.batch.rows import RowsFinder
from sweepfleet.orchestrator.batch.subset_reader import SubsetReader
from sweepfleet.orchestrator.batch.work import ToForecast, Work
from sweepfleet.orchestrator.policy.stored import ChosenRows
from sweepfleet.orchestrator.records.models import Skipped
from sweepfleet.orchestrator.records.outcomes import News, ServingChangedError, SupersededError

_THREADS = 8


class StoreExecutor:
    def __init__(self, batch: str, reader: SubsetReader, forecast_rows: RowsFinder, tell: m.Listener) -> None:
        self._batch, self._reader, self._spec, self._tell = batch, reader, reader.spec, tell
        self._forecast_rows, self._began = forecast_rows, time.time()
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
        self._reader.rows.close()
        self._forecast_rows.close()

    def _look_up(self, work: Work) -> m.Event:
        at_hand = self._forecast_rows.at_hand if work.predicts else self._reader.rows.at_hand
        rows = work.rows if work.stored or work.to_forecast else at_hand(work.subset)
        return self._found(work, rows) if rows else m.Found(work.position, None)

    def _pull(self, work: Work) -> m.Event:
        finder, began = self._forecast_rows if work.predicts else self._reader.rows, time.monotonic()
        rows, pulled = finder.obtain(work.subset, damaged=work.rows if work.pulled_again else None)
        return self._found(work, rows, time.monotonic() - began if pulled else None)

    def _found(self, work: Work, rows: ChosenRows, pull_seconds: float | None = None) -> m.Event:
        if work.predicts:
            return m.Found(
                work.position, ToForecast(rows, self._spec.records.serving_model(work.subset.id)), pull_seconds
            )
        return m.Found(work.position, self._reader.read(work.subset, rows, among_worst=work.among_worst), pull_seconds)

    def _publish(self, work: Work) -> m.Event:
        spec, finish, stored = self._spec, work.finish, work.stored
        assert finish is not None
        if spec.request.no_promote and not finish.winner:
            return m.Published(work.position, spec.records.latest(work.subset.id))
        news = News(
            work.subset,
            finish.status,
            self._batch,
            winner=finish.winner,
            error=finish.failure,
            skipped=Skipped(reason=finish.reason, parts=dict(stored.parts)) if stored and finish.reason else None,
            as_of=stored.rows.as_of if stored else None,
            verdict=finish.verdict,
            date=spec.date,
            began=self._began,
            no_promote=spec.request.no_promote,
            accepted=spec.request.accept,
        )
        try:
            published = m.Published(work.position, spec.records.publish(news))
        except SupersededError:
            published = m.Published(work.position, spec.records.latest(work.subset.id), superseded=True)
        except ServingChangedError:
            self._reader.refresh(work.subset)
            return m.Overtaken(work.position)
        if finish.winner and not spec.request.no_promote:
            self._reader.unfinished.end(work.subset.id)
        self._reader.forget(work.subset)
        return published

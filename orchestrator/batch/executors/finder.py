"""Carries out LookUp and PullRows: settles on a subset's rows, and reads what the store has for them."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from sweepfleet.cache.rows.snapshots import Snapshots
from sweepfleet.cache.sources import LoginRefusedError, SourceError
from sweepfleet.orchestrator.batch.executors.rows import RowsFinder
from sweepfleet.orchestrator.batch.executors.subset_reader import SubsetReader
from sweepfleet.orchestrator.batch.executors.unlisted import UnlistedSubsets
from sweepfleet.orchestrator.batch.loop import messages as m
from sweepfleet.orchestrator.batch.loop.work import Work
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.models import Failure, Skipped
from sweepfleet.orchestrator.policy.forecasting import Past, ToForecast, needs_the_past
from sweepfleet.orchestrator.policy.stored import ChosenRows

_LOOK_UPS_AT_ONCE = 4


class _NotAtHandError(Exception):
    pass


class Finder:
    def __init__(self, reader: SubsetReader, snapshots: Snapshots, subsets: Sequence[Subset], tell: m.Listener) -> None:
        self._reader, self._subsets, self._tell = reader, subsets, tell
        self._spec = spec = reader.spec
        self._is_one_query = spec.request.trains and not spec.fleet.predict_query
        self._forecast_rows = reader.rows if self._is_one_query else RowsFinder(spec, snapshots, subsets, predicts=True)
        self._unlisted = UnlistedSubsets(spec, lambda query, rows: snapshots.query(query, max_rows=rows))
        self._pasts: dict[str, Past] = {}
        self._reading_pasts = threading.Lock()
        # A look-up must not queue behind a pull, which may take a quarter of an hour.
        self._threads = {
            m.LookUp: ThreadPoolExecutor(_LOOK_UPS_AT_ONCE, "sweepfleet-lookup"),
            m.PullRows: ThreadPoolExecutor(spec.settings.limits.pulls, "sweepfleet-pull"),
        }

    def execute(self, command: m.LookUp | m.PullRows) -> None:
        def find() -> m.Event:
            try:
                return self._find(command.work, may_pull=isinstance(command, m.PullRows))
            except _NotAtHandError:
                return m.NotAtHand(command.work.position)

        self._threads[type(command)].submit(lambda: self._tell(m.answer(command, find)))

    def close(self) -> None:
        for threads in self._threads.values():
            threads.shutdown(cancel_futures=True)
        self._reader.rows.close()
        self._forecast_rows.close()

    def _find(self, work: Work, *, may_pull: bool) -> m.Found:
        subset, began, pulled = work.subset, time.monotonic(), False

        def settle(finder: RowsFinder, known: ChosenRows | None) -> ChosenRows:
            nonlocal pulled
            is_damaged = may_pull and work.pulled_again
            if known and not is_damaged:
                return known
            if not may_pull:
                if (rows := finder.at_hand(subset)) is None:
                    raise _NotAtHandError
                return rows
            rows, is_new = finder.obtain(subset, damaged=known)
            pulled |= is_new
            return rows

        if may_pull and self._spec.target and not (self._is_one_query or work.to_forecast or work.forecast):
            # Otherwise the forecasts' query would be sent only once the training's had been split.
            self._forecast_rows.own(subset).begin(subset)
        own = settle(self._reader.rows, work.rows if work.training else None) if work.trains else None
        ahead = error = None
        if self._spec.target and work.forecast is None:
            known = work.to_forecast.rows if work.to_forecast else None
            try:
                ahead = own if own and self._is_one_query else settle(self._forecast_rows, known)
            except SourceError as fault:
                if not work.trains or isinstance(fault, LoginRefusedError):
                    raise
                error = Failure.of("", str(fault))
        seconds = time.monotonic() - began if pulled else None
        is_empty = not any(rows.snapshot.rows for rows in (own, ahead) if rows)
        return m.Found(
            work.position,
            self._reader.read_again(work, own) if own else None,
            self._to_forecast(subset, ahead) if ahead else None,
            seconds,
            error,
            self._unlisted.objection(subset) if is_empty and not work.trained else None,
        )

    def _to_forecast(self, subset: Subset, rows: ChosenRows) -> ToForecast:
        outcome = self._spec.records.latest(subset.id)
        serving = outcome.serving.model if outcome and outcome.serving else None
        past = self._past(subset) if needs_the_past(self._spec.policy, serving) else None
        return ToForecast(rows, serving, past, self._why_skipped(outcome.skipped, rows) if outcome else None)

    def _why_skipped(self, skipped: Skipped | None, rows: ChosenRows) -> str | None:
        """A batch that only predicts does not run `prepare`, so it goes by what that last said."""
        spec = self._spec
        if spec.request.trains or not skipped or skipped.parts.get("prepare") != spec.identity.parts["prepare"]:
            return None
        return skipped.reason if spec.fleet.predict_query or skipped.parts.get("rows") == rows.digest else None

    def _past(self, subset: Subset) -> Past:
        """A backfill needs the past of nearly every subset, and one walk through the journal gives them all."""
        with self._reading_pasts:
            if subset.id not in self._pasts:
                pasts = {each.id: Past(self._spec.date) for each in self._subsets}
                self._spec.records.newest_entries(list(pasts), lambda entry: pasts[Subset(entry.subset).id].take(entry))
                self._pasts = pasts
        return self._pasts[subset.id]

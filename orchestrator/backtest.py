"""Plays past nights in order, each as an ordinary batch, in a store of their own inside the project's."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from typing import Any

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.record import Record
from sweepfleet.base.values import key_of, spell
from sweepfleet.cache.sql import Query, parameters
from sweepfleet.cache.store import Store
from sweepfleet.cache.store.leases import Lease
from sweepfleet.orchestrator.accuracy.figures import Accuracy, accuracy_of, check_view, whole_days
from sweepfleet.orchestrator.accuracy.ledger import Ledger
from sweepfleet.orchestrator.batch.executors.scorer import require_actuals, score
from sweepfleet.orchestrator.batch.executors.warm_lanes import WarmLanes
from sweepfleet.orchestrator.batch.params import as_date
from sweepfleet.orchestrator.batch.running import RunningBatch
from sweepfleet.orchestrator.batch.spec import BatchSpec, Request
from sweepfleet.orchestrator.fleet.identity import fleet_digest
from sweepfleet.orchestrator.fleet.param_reads import RUN_DATE
from sweepfleet.orchestrator.fleet.project import Project
from sweepfleet.orchestrator.journal.garbage import find_garbage, remove
from sweepfleet.orchestrator.launch import launched
from sweepfleet.orchestrator.results.summary import SubsetsFailedError, summarise

MAX_NIGHTS = 3660

logger = logging.getLogger(__name__)

# It gets a night's batch, its run date, and how many nights remain after it. It is left once the batch has ended.
Watcher = Callable[[RunningBatch, date, int], AbstractContextManager[None]]


class BacktestFailedError(SweepfleetError):
    """Raised once all nights are played. `result` scores the forecasts that they did write."""

    def __init__(self, message: str, result: Accuracy) -> None:
        super().__init__(message)
        self.result = result


@dataclass(frozen=True)
class BacktestRequest:
    start: date | str
    end: date | str
    every: str | timedelta = "1d"
    params: Mapping[str, Any] = field(default_factory=dict)
    by: str = "subset"
    force: bool = False
    accept: bool = False

    def days(self) -> list[date]:
        first, last, step = as_date(self.start), as_date(self.end), whole_days(self.every, "every").days
        if first is None or last is None:
            raise SweepfleetError(f"{self.end if first else self.start!r} is no date. Write it like 2026-01-31.")
        if first > last:
            raise SweepfleetError(f"The backtest would begin on {first}, after its end on {last}. Swap the dates.")
        if (count := (last - first).days // step + 1) > MAX_NIGHTS:
            raise SweepfleetError(f"That is {count:,} nights, and a backtest takes {MAX_NIGHTS:,}. Check the dates.")
        return [first + timedelta(step * night) for night in range(count)]


class _Played(Record, frozen=True):
    """How far one fleet's backtest has come."""

    plan: str
    """A digest of the fleet and its params."""
    source: str | None
    """What the source said of its tables before the first night, if it could say."""
    days: tuple[date, ...]
    nights: int = 0
    failures: tuple[str, ...] = ()


def backtest_store(project: Project) -> Store:
    return Store(project.settings.open_store().locate("backtests"))


def backtest(loaders: Sequence[Callable[[], Project]], request: BacktestRequest, watch: Watcher) -> Accuracy:
    """The first fleet is compared with the others. Each is loaded for its turn, since a load unloads the last."""
    days, first = request.days(), loaders[0]()
    check_view(request.by, None)
    if RUN_DATE in request.params:
        raise SweepfleetError("A backtest sets run_date itself. Give its first and last date instead.")
    store = backtest_store(first)
    # What would refuse a rival does so before any night is played.
    names = [_Replay(load(), store, request, days).name for load in loaders]
    if len(set(names)) < len(names):
        raise SweepfleetError(f"The fleets are named {', '.join(names)}. Give each a name of its own.")
    first.settings.open_store().initialise()
    store.initialise()
    warnings, failures = [], list[str]()
    with ExitStack() as connection, ExitStack() as leases:
        for name in sorted(names):
            if not (lease := Lease(store, f"backtests/{name}")).is_free():
                logger.warning('Another backtest of "%s" may be running, so this one waits for it.', name)
            leases.enter_context(lease.held(threading.Event()))
        for place, load in enumerate(loaders):
            replay = _Replay(load(), store, request, days)
            failures += replay.play(connection, watch, later=len(days) * (len(loaders) - 1 - place))
            warnings += replay.warnings
        connection.close()
        own, *rivals = (Ledger(store, name) for name in names)
        found = accuracy_of(own, by=request.by, against=rivals)
    # No later night will want these rows again.
    remove(store, find_garbage(store, older_than=0))
    found = replace(found, warnings=[*warnings, *failures, *found.warnings])
    if failures:
        raise BacktestFailedError(f"{len(failures)} of the backtest's nights had failures. {failures[0]}", found)
    return found


class _Replay:
    """One fleet's nights. Making it checks that they can be played."""

    def __init__(self, project: Project, store: Store, request: BacktestRequest, days: Sequence[date]) -> None:
        self._project = replace(project, settings=project.settings.model_copy(update={"store": store.url}))
        self._store, self._request, self._days, fleet = store, request, tuple(days), project.fleet
        self.name, self.warnings = fleet.name, list[str]()
        # Such a query gives each night other actuals. Any other need only be asked at the end.
        self._scores_nightly = RUN_DATE in parameters(require_actuals(fleet).query)
        self._last = last = self._spec(days[-1])
        if last.doubt:
            raise SweepfleetError(f"The backtest would end on {days[-1]}, which is in the future. Correct the date.")
        self._access = last.snapshots_here(read_only=True)
        self._subsets = last.list_subsets(lambda query, max_rows: self._access.query(query, max_rows=max_rows))
        if RUN_DATE not in parameters(fleet.query):
            is_bound = any(RUN_DATE in parameters(sql) for sql in (fleet.tables or {}).values())
            if not (is_bound or last.identity.reads.run_date):
                raise SweepfleetError(
                    f'"{fleet.name}" cannot see run_date, so each night would train on the rows that it is then '
                    'scored on. Bind it in the query, as in "where day < :run_date".'
                )
            self.warnings.append(
                f'The query of "{fleet.name}" has no :run_date, so each night gets later rows too. '
                "The figures hold only if your code leaves those out."
            )

    def play(self, connection: ExitStack, watch: Watcher, *, later: int) -> tuple[str, ...]:
        """Give a line for each night that had failures."""
        played = self._resumed()
        if played.nights < len(self._days):
            # A mistake in the actuals should not take all of the nights to show.
            self._score(self._days[played.nights])
        with WarmLanes(connection) as warm:
            for number, day in list(enumerate(self._days, start=1))[played.nights :]:
                failures = self._night(day, warm, watch, len(self._days) - number + later)
                played = played.model_copy(update={"nights": number, "failures": played.failures + failures})
                self._store.replace(self._path, played)
        self._score(self._days[-1])
        reached = [each.reaches for each in Ledger(self._store, self.name).required_index().days.values()]
        if self._scores_nightly and (last := max(filter(None, reached), default=None)):
            self._score(min(last, date.max - timedelta(1)) + timedelta(1))
        return played.failures

    def _night(self, day: date, warm: WarmLanes, watch: Watcher, left: int) -> tuple[str, ...]:
        if (spec := self._spec(day)).identity.code != self._last.identity.code:
            raise SweepfleetError(f'The code of "{self.name}" has changed during its backtest. Run it again.')
        with launched(spec.project, spec.request, warm=warm) as batch, watch(batch, day, left):
            while not batch.wait(0.1):
                pass
        batch.raise_if_broken()
        if not (state := batch.state()).has_failures:
            return ()
        return (f"On {day}: {SubsetsFailedError(summarise(state, self._store))}",)

    def _resumed(self) -> _Played:
        """Go on with a backtest that was cut short, or build on a sound one of the same tables. Else begin anew."""
        project, last = self._project, self._last
        params = {name: spell(value) for name, value in last.params.own.items() if name != RUN_DATE}
        code = fleet_digest(project.fleet, project.root, project.import_paths)
        parts = self._spec(self._days[0]).identity.parts
        new = _Played(plan=key_of(code, parts, params, last.source.identity()), source=self._tables(), days=self._days)
        old = self._store.read_all([self._path], _Played, []).get(self._path)
        if old and old.plan == new.plan and not self._request.force:
            if old.days == new.days and old.nights < len(old.days):
                return old
            is_current = new.source is not None and old.source == new.source and not old.failures
            # The night after the last played may have begun.
            if is_current and old.days[: old.nights + 1] == new.days[: min(old.nights + 1, len(old.days))]:
                self._store.replace(self._path, new := new.model_copy(update={"nights": old.nights}))
                return new
        self._store.delete(self._path)
        for folder in ("fleets", "forecasts"):
            self._store.delete_tree(f"{folder}/{self.name}")
        self._store.replace(self._path, new)
        return new

    def _tables(self) -> str | None:
        fleet, source, values = self._project.fleet, self._last.source, self._last.params.values
        texts = (fleet.query, fleet.subsets, fleet.predict_query, *(fleet.tables or {}).values())
        statements, keys = [sql for sql in texts if isinstance(sql, str)], [each.values for each in self._subsets]
        changes = source.last_changes(statements, {"fleet": self.name}, self._access.cancel)
        stamps = [sorted(set(map(str, source.stamps(Query(sql, values), keys)))) for sql in statements]
        return None if None in changes else key_of(changes, stamps)

    def _score(self, day: date) -> None:
        spec = self._spec(day)
        if error := score(spec, spec.snapshots_here(), self._subsets).error:
            raise SweepfleetError(error)

    def _spec(self, day: date) -> BatchSpec:
        params, target = {**self._request.params, RUN_DATE: day}, self._store.locate(f"forecasts/{self.name}")
        request = Request(params=params, predict_to=target, accept=self._request.accept, scores=self._scores_nightly)
        return BatchSpec(self._project, request)

    @property
    def _path(self) -> str:
        return f"played/{self.name}.json"

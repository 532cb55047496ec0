"""A fleet made ready to run: all that can be checked without a cluster or a query is checked here."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.values import Value, key_of
from sweepfleet.cache.rows.index import Snapshot
from sweepfleet.cache.rows.snapshots import Snapshots
from sweepfleet.cache.sql import Query, parameters
from sweepfleet.orchestrator import search
from sweepfleet.orchestrator.batch.params import BatchParams
from sweepfleet.orchestrator.batch.queries import FleetQueries, require_values
from sweepfleet.orchestrator.fleet.definition import retune_days
from sweepfleet.orchestrator.fleet.identity import identify, model_users
from sweepfleet.orchestrator.fleet.project import Project
from sweepfleet.orchestrator.fleet.subsets import (
    Kinds,
    Subset,
    check_shape,
    kinds_of,
    make_subsets,
)
from sweepfleet.orchestrator.fleet.subsets_file import read_subsets_file
from sweepfleet.orchestrator.fleet.subsets_query import Ask, QueriedSubsets
from sweepfleet.orchestrator.forecasts import parse_target
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.journal.nights import BatchDate
from sweepfleet.orchestrator.policy.rules import Policy


@dataclass(frozen=True)
class Request:
    """What one batch is asked to do with a fleet."""

    subsets: Sequence[Mapping[str, Any]] | None = None
    subsets_file: Path | None = None
    params: Mapping[str, Any] = field(default_factory=dict)
    refresh: bool = False
    force: bool = False
    priority: int = 0
    scheduled_for: str | None = None
    """The UTC date of a scheduled run."""
    predict_to: str | None = None
    no_promote: bool = False
    trains: bool = True
    """False for a batch that only predicts."""
    accept: bool = False
    """Someone has looked at what would stop this batch, and says that it may go on."""
    scores: bool = True
    """False for the nights of a backtest that is scored only at its end."""
    finish_by: float | None = None
    """The deadline, in seconds since the epoch."""

    def __post_init__(self) -> None:
        if self.subsets is not None:
            check_shape(self.subsets)
        if not isinstance(self.params, Mapping):
            raise SweepfleetError(f'params is a dict, such as {{"as_of": "2026-01-31"}}, not {self.params!r:.80}.')
        if not isinstance(self.priority, int):
            raise SweepfleetError(f"priority is a whole number, not {self.priority!r:.80}.")
        if not isinstance(self.predict_to, str | None):
            raise SweepfleetError(
                f"A target is a folder, a URL or snowflake:DB.SCHEMA.TABLE, not {self.predict_to!r:.80}."
            )
        if not self.trains and self.predict_to is None:
            raise SweepfleetError("Say where the forecasts go: a folder, a URL or snowflake:DB.SCHEMA.TABLE.")

    @property
    def is_whole(self) -> bool:
        """Whether the batch is of all the subsets that the fleet lists."""
        return self.subsets is None and not self.subsets_file


class NoSubsetsError(SweepfleetError):
    """There are no subsets to run."""


class BatchSpec:
    def __init__(self, project: Project, request: Request) -> None:
        self.project, self.request = project, request
        self.fleet, self.settings = fleet, _ = project.fleet, project.settings
        self.store = self.settings.open_store()
        self.source = self.settings.open_source()
        self.records = FleetRecords(self.store, fleet.name)
        self.space = search.Space(fleet.space)
        self.warnings = search.check(
            self.space,
            search=fleet.search,
            scheduler=fleet.scheduler,
            stop=fleet.stop,
            trials=fleet.trials,
            parallel_trials=fleet.resources.parallel_trials,
            metric=fleet.metric,
            mode=fleet.mode,
        )
        self.warnings += search.never_stops(fleet.train, stop=fleet.stop, scheduler=fleet.scheduler)
        if not request.trains:
            self.warnings.clear()
        today = date.fromisoformat(request.scheduled_for) if request.scheduled_for else datetime.now(UTC).date()
        self.params = BatchParams(fleet, request.params, today)
        identity = identify(fleet, self.space.describe(), project.root, project.import_paths)
        self.identity = replace(identity, parts={**identity.parts, **self.params.parts(identity.reads)})
        self.date = BatchDate(self.params.run_date, max(today, datetime.now(UTC).date()))
        self.target = None if request.predict_to is None else parse_target(request.predict_to, Path.cwd())
        if self.target and fleet.predict is None:
            raise SweepfleetError(f'"{fleet.name}" has no `predict`. Add predict=, a function predict(model, data).')
        self.queries = FleetQueries(fleet, self.params, refresh=request.refresh, predicts=self.target is not None)

    @cached_property
    def policy(self) -> Policy:
        """Making it reads the store."""
        fleet, request, project = self.fleet, self.request, self.project
        return Policy.of(
            fleet,
            self.identity.code,
            self.date,
            force=request.force,
            no_promote=request.no_promote,
            accept=request.accept,
            query_binds_date="run_date" in parameters(fleet.query),
            model_users=model_users(fleet, project.root, project.import_paths),
            pairs=frozenset(self.records.summary().pairs),
        )

    @property
    def scores(self) -> bool:
        """Say whether the batch ends by scoring the fleet's forecasts."""
        return self.fleet.actuals is not None and self.request.scores and not self.request.no_promote

    @property
    def doubt(self) -> str | None:
        """Say why the batch needs --accept before it may begin."""
        if not self.date.is_ahead(self.date.day):
            return None
        return (
            f"run_date is {self.date.day}, which is more than a day after today, {self.date.today}. Correct it, or "
            "pass --accept if you mean it. The next batch with a date of its own time then replaces these models."
        )

    def list_subsets(self, ask: Ask) -> list[Subset]:
        """Give the batch's subsets. `ask(query, max_rows)` runs a query on the source."""
        subsets = self.listed_subsets(ask) if self.request.is_whole else self._chosen_subsets(ask)
        if not subsets:
            raise NoSubsetsError(
                f'There are no subsets of "{self.fleet.name}" to run. Check its `subsets`, or give one with --subset.'
            )
        self.warnings += self.queries.check(self.source, subsets[0], predicts=self.target is not None)
        return subsets

    def listed_subsets(self, ask: Ask) -> list[Subset]:
        """Give the subsets that the fleet lists."""
        if (own := self.fleet.subsets) is None:
            return [Subset({})]
        if not isinstance(own, str):
            return make_subsets(own, kinds_of(own))
        queried = self._query_subsets(own, ask, keys_only=False)
        return make_subsets(queried.rows, queried.kinds)

    def snapshots_here(self, *, read_only: bool = False) -> Snapshots:
        """Give snapshots whose queries run in this process, for commands that start no batch."""
        never = threading.Event()
        pulls = self.settings.limits.pulls
        return Snapshots(
            self.store, self.source, pulls=pulls, place=lambda work: work(never), cancel=never, read_only=read_only
        )

    def seed(self, subset: Subset, snapshot: Snapshot) -> int:
        """Sweeps that all began with the same random trials, night after night, would teach each other less."""
        return int(key_of(self.fleet.seed, subset.id, snapshot.digest)[:7], 16)

    def params_of(self, subset: Subset) -> dict[str, Value]:
        """A key named run_date takes the place of the built-in param."""
        return {name: value for name, value in self.params.values.items() if name not in subset.values}

    def describe_fleet(self, subsets: Sequence[Subset]) -> None:
        """Store what `status` and `gc` must know of the fleet, since they do not load its file."""
        request, facts = self.request, {"retune_days": retune_days(self.fleet), "keep": self.fleet.keep}
        if request.trains and not request.no_promote:
            last, listed = self.records.summary().listed_on, {}
            is_latest = last is None or last <= self.date.day or self.date.is_void(last)
            if is_latest and request.is_whole:
                listed = {"listed": sorted(subset.id for subset in subsets), "listed_on": self.date.day}
            self.records.update_summary(**facts, **listed)
        self.pair([self.identity.code])

    def pair(self, codes: Iterable[str]) -> None:
        """Record that today's `predict` and `evaluate` suit the models of this training code."""
        pairs = {pair for code in codes for pair in self.policy.pairs_with(code).values()}
        if not pairs <= self.policy.pairs and not self.request.no_promote:
            self.records.update_summary(pairs=pairs)

    def _chosen_subsets(self, ask: Ask) -> list[Subset]:
        request, own = self.request, self.fleet.subsets
        if own is None:
            if request.subsets_file or any(request.subsets or ()):
                raise SweepfleetError(f'"{self.fleet.name}" is one pooled model, so it has no subsets to choose from.')
            return [Subset({})]
        queried = self._query_subsets(own, ask, keys_only=True) if isinstance(own, str) else None
        kinds: Kinds = queried.kinds if queried else kinds_of(own)  # type: ignore[arg-type]
        kinds = kinds or kinds_of(request.subsets or []) or self._keys_in_query()
        in_file = read_subsets_file(request.subsets_file, kinds) if request.subsets_file else []
        subsets = make_subsets([*(request.subsets or ()), *in_file], kinds)
        return make_subsets(map(queried.as_queried, subsets), kinds) if queried else subsets

    def _query_subsets(self, sql: str, ask: Ask, *, keys_only: bool) -> QueriedSubsets:
        query, dialect = Query(sql, self.params.values, {"fleet": self.fleet.name}), self.source.dialect
        require_values(sql, "The subsets query", self.params.values, "is not in params")
        self.source.check(query)
        queried = QueriedSubsets(query.without_rows(dialect) if keys_only else query, dialect, ask)
        self.warnings.extend(queried.warnings)
        return queried

    def _keys_in_query(self) -> Kinds:
        return {name: None for name in parameters(self.fleet.query) if name not in self.params.own}

"""A fleet made ready to run: all that can be checked without a cluster or a query is checked here."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from sweepfleet.base.errors import SweepfleetError, did_you_mean
from sweepfleet.base.units import parse_duration
from sweepfleet.base.values import Kind, Value, as_value, key_of, kind_of
from sweepfleet.cache.snapshots import RowsRequest, Snapshots
from sweepfleet.cache.sql import Query, parameters
from sweepfleet.orchestrator import search
from sweepfleet.orchestrator.fleet.identity import identify
from sweepfleet.orchestrator.fleet.project import Project
from sweepfleet.orchestrator.fleet.subsets import (
    MAX_SUBSETS,
    Kinds,
    Subset,
    check_shape,
    conform,
    kinds_of,
    make_subsets,
)
from sweepfleet.orchestrator.fleet.subsets_file import read_subsets_file
from sweepfleet.orchestrator.records.fleet_records import FleetRecords

Ask = Callable[[Query, int], pa.Table]


@dataclass(frozen=True)
class Request:
    """What one batch is asked to do with a fleet."""

    subsets: Sequence[Mapping[str, Any]] | None = None
    subsets_file: Path | None = None
    params: Mapping[str, Any] = field(default_factory=dict)
    refresh: bool = False
    force: bool = False
    priority: int = 0

    def __post_init__(self) -> None:
        if self.subsets is not None:
            check_shape(self.subsets)
        if not isinstance(self.params, Mapping):
            raise SweepfleetError(f'params is a dict, such as {{"as_of": "2026-01-31"}}, not {self.params!r:.80}.')
        if not isinstance(self.priority, int):
            raise SweepfleetError(f"priority is a whole number, not {self.priority!r:.80}.")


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
        self.identity = identify(fleet, self.space.describe(), project.root, project.import_paths)
        self._params = self._resolve_params()

    def list_subsets(self, ask: Ask) -> list[Subset]:
        """Give the batch's subsets. `ask(query, max_rows)` runs a query on the source."""
        request = self.request
        rows, kinds = self._own_subsets(ask, keys_only=request.subsets is not None or bool(request.subsets_file))
        if request.subsets is not None or request.subsets_file:
            kinds = kinds or kinds_of(request.subsets or []) or self._keys_in_query()
            listed = read_subsets_file(request.subsets_file, kinds) if request.subsets_file else []
            rows = [*(request.subsets or ()), *listed]
        subsets = make_subsets(rows, kinds)
        if not subsets:
            raise SweepfleetError(
                f'There are no subsets of "{self.fleet.name}" to run. Check its `subsets`, or give one with --subset.'
            )
        self._check_queries(subsets[0])
        return subsets

    def need(self, subset: Subset) -> RowsRequest:
        fleet = self.fleet
        values, tag = {**self._params, **subset.values}, {"fleet": fleet.name, "subset": subset.label}
        return RowsRequest(
            Query(fleet.query, values, tag),
            max_age=parse_duration(fleet.max_age, "max_age"),
            watermark=Query(fleet.watermark, values, tag) if fleet.watermark else None,
            refresh=self.request.refresh,
        )

    def snapshots_here(self) -> Snapshots:
        """Give snapshots whose queries run in this process, for commands that start no batch."""
        never = threading.Event()
        pulls = self.settings.limits.pulls
        return Snapshots(self.store, self.source, pulls=pulls, place=lambda work: work(never), cancel=never)

    def seed(self, subset: Subset) -> int:
        """Sweeps that all began with the same random trials would teach each other less."""
        return int(key_of(self.fleet.seed, subset.id)[:7], 16)

    def _resolve_params(self) -> dict[str, Value]:
        fleet = self.fleet
        params = {name: as_value(value) for name, value in (fleet.params or {}).items()}
        statements = (fleet.query, fleet.watermark, fleet.subsets)
        used = {name for sql in statements if isinstance(sql, str) for name in parameters(sql)}
        for name, value in self.request.params.items():
            if name not in used:
                raise SweepfleetError(f'The fleet\'s SQL has no ":{name}" for that param.{did_you_mean(name, used)}')
            params[name] = conform(value, kind_of(params.get(name)), name)
        return params

    def _own_subsets(self, ask: Ask, *, keys_only: bool) -> tuple[Sequence[Mapping[str, Any]], Kinds]:
        sql = self.fleet.subsets
        if not isinstance(sql, str):
            return sql, kinds_of(sql)
        _require_values(sql, "The subsets query", self._params, "is not in params")
        self.source.check(Query(sql, self._params))
        if keys_only:
            sql = f"select * from (\n{sql.strip().rstrip(';')}\n) as subsets limit 0"
        table = ask(Query(sql, self._params, {"fleet": self.fleet.name}), MAX_SUBSETS)
        kinds = {column.name: _kind_of_column(column) for column in table.schema}
        # A query without ORDER BY gives its rows in any order, and a batch should read the same each time.
        return table.sort_by([(name, "ascending") for name in kinds]).to_pylist(), kinds

    def _keys_in_query(self) -> Kinds:
        return {name: None for name in parameters(self.fleet.query) if name not in self._params}

    def _check_queries(self, subset: Subset) -> None:
        if both := sorted(subset.values.keys() & self._params.keys()):
            raise SweepfleetError(f'"{both[0]}" is a subset key, so it cannot be a param. Choose it with --subset.')
        need = self.need(subset)
        for what, query in (("The query", need.query), ("The watermark", need.watermark)):
            if query:
                _require_values(query.sql, what, query.values, "is neither a subset key nor in params")
                self.source.check(query)
        if unused := [name for name in subset.values if name not in parameters(self.fleet.query)]:
            self.warnings.append(f"The query has no :{unused[0]}, so subsets that differ only in it get the same rows.")


def _require_values(sql: str, what: str, values: Mapping[str, Value], lack: str) -> None:
    for name in parameters(sql):
        if name not in values:
            fix = did_you_mean(name, values) or f' Add params={{"{name}": ...}} to the fleet, or --param {name}=VALUE.'
            raise SweepfleetError(f"{what} uses :{name}, which {lack}.{fix}")


def _kind_of_column(column: pa.Field) -> Kind | None:
    kinds: tuple[tuple[Callable[[pa.DataType], bool], Kind | None], ...] = (
        (pa.types.is_string, "text"),
        (pa.types.is_large_string, "text"),
        (pa.types.is_integer, "integer"),
        (pa.types.is_floating, "float"),
        (pa.types.is_decimal, "decimal"),
        (pa.types.is_boolean, "boolean"),
        (pa.types.is_date, "date"),
        (pa.types.is_timestamp, "timestamp"),
        (pa.types.is_null, None),
    )
    for matches, kind in kinds:
        if matches(column.type):
            return kind
    raise SweepfleetError(f'The key column "{column.name}" is of type {column.type}. Cast it to text in `subsets`.')

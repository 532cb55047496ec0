"""The source's lines. Of the fleet's queries, only the one for its subsets is asked for rows."""

import re
import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import pyarrow as pa
import ray

from sweepfleet.base.units import counted
from sweepfleet.cache import sources
from sweepfleet.cache.rows.grouping import bound_keys, grouped
from sweepfleet.cache.rows.request import RowsRequest
from sweepfleet.cache.rows.scan_query import ScanQuery, can_be_scanned
from sweepfleet.cache.sql import Query
from sweepfleet.cache.sql.ordering import ordering_of
from sweepfleet.orchestrator.batch.spec import BatchSpec
from sweepfleet.orchestrator.capacity import has_resource
from sweepfleet.orchestrator.checks.checklist import LINE_SECONDS, Checklist, Diagnosis
from sweepfleet.orchestrator.checks.lines import DECIMALS, LOADS, QUERIES, SIGN_IN, SOURCE, TIME_ZONE
from sweepfleet.orchestrator.cluster import ray_session
from sweepfleet.orchestrator.cluster.connection import PULL_RESOURCE, Cluster
from sweepfleet.orchestrator.fleet.subsets import Subset

T = TypeVar("T")

_COLUMNS_SHOWN = 12
_READS_THE_ZONE = re.compile(
    r"\b(current_(date|time|timestamp)|localtime(stamp)?|getdate|systimestamp|\w*timestamp_?ltz)\b", re.IGNORECASE
)
_SLOW = Diagnosis(
    "warning", "The queries took over {limit}, which a batch allows. To check without listing subsets, give --subset."
)


def check_source(checklist: Checklist, spec: BatchSpec | None, witness: str, *, joined: bool, nodes: bool) -> None:
    if not checklist.ready(SOURCE, [LOADS]) or spec is None:
        return
    settings = spec.settings
    # A batch pulls on a node for pulls, if its cluster has that type. Only --nodes allows one to be started.
    may_have_type = joined and settings.source.files is None and not ray_session.is_embedded(settings.cluster)
    is_up = may_have_type and PULL_RESOURCE in ray.cluster_resources()
    is_down = may_have_type and not is_up and has_resource(PULL_RESOURCE, settings.cluster.config, live=True)
    probes = _SourceProbes(spec, witness, on_pull_node=is_up or (is_down and nodes))
    node_wait = settings.limits.node_wait if is_down and nodes else 0
    checklist.attempt(SIGN_IN, probes.sign_in, seconds=LINE_SECONDS + node_wait)
    if is_down and not nodes:
        found = checklist.findings[SIGN_IN]
        note = "Batches pull on a node for pulls, and none is up: --nodes tries it there."
        checklist.record(SIGN_IN, Diagnosis(found.status, f"{found.message} {note}"))
    checklist.attempt(TIME_ZONE, probes.time_zone, needs=[SIGN_IN])
    checklist.attempt(QUERIES, probes.queries, needs=[SIGN_IN], if_silent=_SLOW)
    checklist.attempt(DECIMALS, probes.decimals, needs=[QUERIES])


class _SourceProbes:
    def __init__(self, spec: BatchSpec, witness: str, *, on_pull_node: bool) -> None:
        self._spec, self._witness, self._on_pull_node = spec, witness, on_pull_node
        self._schema: pa.Schema | None = None

    def sign_in(self, cancel: threading.Event) -> str:
        self._fetch(Query("select 1", {}, {"fleet": self._spec.fleet.name}), 1, cancel)
        if folder := self._spec.settings.source.files:
            return f"The folder {folder} needs none."
        who = ", ".join(f"{name} {value}" for name, value in self._spec.source.identity().items() if value)
        return f"Signed in to Snowflake{' from a node for pulls' if self._on_pull_node else ''}: {who}."

    def time_zone(self, cancel: threading.Event) -> str | Diagnosis:
        source, fleet = self._spec.source, self._spec.fleet
        zone = self._ask(source.time_zone, cancel)
        texts = [fleet.query, fleet.watermark, fleet.subsets, fleet.predict_query, fleet.scan, fleet.predict_scan]
        statements = [sql for sql in (*texts, *(fleet.tables or {}).values()) if isinstance(sql, str)]
        if zone in (source.declared_zone(), "UTC") or not (use := _READS_THE_ZONE.search("\n".join(statements))):
            return f"Queries run in {zone}."
        return Diagnosis(
            "warning",
            f"The fleet's SQL uses {use[0]}, and Snowflake runs it in {zone}, which is only the user's default. "
            'Choose the zone in the connection, with a line such as timezone = "UTC".',
        )

    def queries(self, cancel: threading.Event) -> Diagnosis:
        known = len(self._spec.warnings)
        subsets = self._spec.list_subsets(partial(self._fetch, cancel=cancel))
        queries, first = self._spec.queries, subsets[0]
        warnings = dict.fromkeys(
            [*self._spec.warnings[known:], *queries.check(self._spec.source, first, predicts=True)]
        )
        training, forecasts = queries.for_training, queries.for_forecasts
        self._schema = schema = self._columns_of(training.query_of(first), "The query", cancel)
        if training.watermark:
            self._columns_of(training.query_of(first, training.watermark), "The watermark", cancel)
        self._try_scan(training, first, cancel)
        if forecasts is not training:
            self._columns_of(forecasts.query_of(first), "predict_query", cancel)
            self._try_scan(forecasts, first, cancel)
        for name, request in queries.tables.items():
            self._columns_of(request.query_of(first), f'The table "{name}"', cancel)
        shown = ", ".join(f"{field.name} ({field.type})" for field in list(schema)[:_COLUMNS_SHOWN])
        more = f" and {rest:,} more" if (rest := len(schema) - _COLUMNS_SHOWN) > 0 else ""
        said = f"{counted(len(subsets), 'subset')}, with the columns {shown}{more}."
        return Diagnosis("warning" if warnings else "ok", " ".join([said, *warnings]))

    def decimals(self, _: threading.Event) -> str | Diagnosis:
        if self._schema is None:
            return Diagnosis("skipped", "The columns are not known.")
        names = [field.name for field in self._schema if pa.types.is_decimal(field.type)]
        if not names:
            return "No column is a decimal."
        return Diagnosis(
            "warning",
            f"Your code gets {', '.join(names)} as Decimal objects, which NumPy and torch do not compute with. "
            f"For a feature or a target, write {names[0]}::double as {names[0]} in the query.",
        )

    def _try_scan(self, request: RowsRequest, subset: Subset, cancel: threading.Event) -> None:
        """If a batch would use the scan, refuse what it would, as far as the columns show it."""
        query, dialect, name = request.query_of(subset), self._spec.source.dialect, request.scan_name
        if request.scan is None:
            return
        given, [group] = (
            self._columns_of(request.with_sql(request.scan), name, cancel),
            grouped(query, dialect, {"": subset}),
        )
        if not group.joined and can_be_scanned(query.sql, dialect):
            ordering = ordering_of(query, dialect)
            wanted = self._columns_of(ordering.query, request.title, cancel)
            ScanQuery(name, given, wanted, ordering, dialect).sql(bound_keys(query.sql, subset))

    def _columns_of(self, query: Query, what: str, cancel: threading.Event) -> pa.Schema:
        with sources.blaming(what):
            return self._ask(partial(sources.columns, self._spec.source, query), cancel)

    def _fetch(self, query: Query, max_rows: int, cancel: threading.Event) -> pa.Table:
        return self._ask(partial(sources.fetch, self._spec.source, query, max_rows=max_rows), cancel)

    def _ask(self, work: Callable[[threading.Event], T], cancel: threading.Event) -> T:
        if not self._on_pull_node:
            return work(cancel)
        with Cluster(self._spec.settings, self._witness, cancel) as cluster:
            cluster.connect()
            return cluster.at_source(work)

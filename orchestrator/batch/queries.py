"""A fleet's SQL: which rows a batch wants of each query, and what can be checked without running any."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace

from sweepfleet.base.errors import SweepfleetError, did_you_mean
from sweepfleet.base.units import parse_duration
from sweepfleet.base.values import Value
from sweepfleet.cache.rows.request import RowsRequest
from sweepfleet.cache.sources import Source, blaming
from sweepfleet.cache.sql import Query, parameters
from sweepfleet.orchestrator.batch.params import BatchParams
from sweepfleet.orchestrator.fleet.definition import Fleet
from sweepfleet.orchestrator.fleet.subsets import Subset


class FleetQueries:
    """`for_forecasts` is `for_training` if the fleet has no `predict_query`."""

    def __init__(self, fleet: Fleet, params: BatchParams, *, refresh: bool, predicts: bool) -> None:
        self._fleet, self._params, tables = fleet, params, fleet.tables or {}
        statements = [None if fleet.watermark else fleet.query, predicts and fleet.predict_query, *tables.values()]
        plain = RowsRequest(
            Query(fleet.query, params.values, {"fleet": fleet.name}),
            params.run_date,
            max_age=None if fleet.max_age is None else parse_duration(fleet.max_age, "max_age"),
            refresh=refresh,
            along_with=tuple(sql for sql in statements if sql),
        )
        self.for_training = self.for_forecasts = replace(plain, watermark=fleet.watermark, scan=fleet.scan)
        if sql := fleet.predict_query:
            self.for_forecasts = replace(
                plain, query=plain.with_sql(sql), title="`predict_query`", scan=fleet.predict_scan
            )
        self.tables = {
            name: replace(plain, query=plain.with_sql(sql), title=f'the table "{name}"') for name, sql in tables.items()
        }

    def check(self, source: Source, subset: Subset, *, predicts: bool) -> list[str]:
        """Raise what is wrong, and give warnings."""
        if both := sorted(subset.values.keys() & self._params.own.keys()):
            raise SweepfleetError(f'"{both[0]}" is a subset key, so it cannot be a param. Choose it with --subset.')
        fleet, request = self._fleet, self.for_training

        def check(query: Query, what: str, lack: str) -> None:
            require_values(query.sql, what, query.values, lack)
            with nullcontext() if query.sql == fleet.query else blaming(what):
                source.check(query)

        own = {"The query": fleet.query, "predict_query": fleet.predict_query if predicts else None}
        tables = {f'The table "{name}"': sql for name, sql in (fleet.tables or {}).items()}
        for what, sql in {**own, "The watermark": fleet.watermark, **tables}.items():
            if sql:
                check(request.query_of(subset, sql), what, "is neither a subset key nor in params")
        for name, sql in {"scan": fleet.scan, "predict_scan": fleet.predict_scan if predicts else None}.items():
            if sql:
                if keys := [key for key in parameters(sql) if key in subset.values]:
                    raise SweepfleetError(f"{name} uses :{keys[0]}, but it must give every subset. Select {keys[0]}.")
                check(request.with_sql(sql), name, "is not in params")
        return [
            f"{what} has no :{unused[0]}, so subsets that differ only in it get the same rows."
            for what, sql in own.items()
            if sql and (unused := [name for name in subset.values if name not in parameters(sql)])
        ]


def require_values(sql: str, what: str, values: Mapping[str, Value], lack: str) -> None:
    for name in parameters(sql):
        if name not in values:
            fix = did_you_mean(name, values) or f' Add params={{"{name}": ...}} to the fleet, or --param {name}=VALUE.'
            raise SweepfleetError(f"{what} uses :{name}, which {lack}.{fix}")

"""The rows that a batch wants."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import date
from typing import Protocol

from sweepfleet.base.values import Value
from sweepfleet.cache.sql import Query


class Keyed(Protocol):
    """A subset."""

    @property
    def values(self) -> Mapping[str, Value]: ...
    @property
    def label(self) -> str: ...


@dataclass(frozen=True)
class RowsRequest:
    """One of a fleet's queries, whose values are the batch's params, and how fresh its rows must be."""

    query: Query
    run_date: date
    title: str = "`query`"
    """What messages call it."""
    watermark: str | None = None
    scan: str | None = None
    max_age: float | None = None
    refresh: bool = False
    along_with: tuple[str, ...] = ()
    """The batch's other queries, so that one question to the source covers all of them."""

    @property
    def scan_name(self) -> str:
        return self.title.strip("`").replace("query", "scan")

    def query_of(self, subset: Keyed, sql: str | None = None) -> Query:
        query = self.query
        return Query(sql or query.sql, {**query.values, **subset.values}, {**query.tag, "subset": subset.label})

    def query_like(self, subset: Keyed) -> Query:
        """Give a subset's query as a model for many, without its name in the tag."""
        return replace(self.query_of(subset), tag=self.query.tag)

    def with_sql(self, sql: str) -> Query:
        return replace(self.query, sql=sql)

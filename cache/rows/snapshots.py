"""Snapshots: the rows of one query as Parquet in the store, pulled once however many ask."""

import threading
from collections.abc import Sequence

from sweepfleet.cache.rows.access import SourceAccess
from sweepfleet.cache.rows.query_rows import QueryRows
from sweepfleet.cache.rows.request import Keyed, RowsRequest


class Snapshots(SourceAccess):
    """One batch's view of one source. Training and forecasts that read the same query get the same rows."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._queries: dict[tuple[str | None, ...], QueryRows] = {}
        self._opening = threading.Lock()

    def of(self, request: RowsRequest, subsets: Sequence[Keyed], sizes: Sequence[int | None] = ()) -> QueryRows:
        with self._opening:
            if (key := (request.query.sql, request.watermark, request.scan)) not in self._queries:
                self._queries[key] = QueryRows(self, request, subsets, sizes)
            return self._queries[key]

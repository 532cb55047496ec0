"""A batch's state in the store. The subsets of a large batch go into a table, which `status` reads by columns."""

from functools import cached_property
from typing import Any

import pyarrow as pa

from sweepfleet.base.collector import collector_paused
from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.batches import BatchState, SubsetState
from sweepfleet.orchestrator.journal.damage import lost
from sweepfleet.orchestrator.journal.parquet_bytes import LazyTable, to_parquet

MOST_SUBSETS_INLINE = 100

_SCHEMA = pa.schema(
    {
        **dict.fromkeys(("subset", "state", "reason", "forecast", "forecast_reason"), pa.string()),
        "forecast_rows": pa.int64(),
        "forecast_failed": pa.bool_(),
        "has_error": pa.bool_(),
        "record": pa.binary(),
    }
)


class _BatchFile(BatchState, frozen=True):
    has_table: bool = False
    estimate: float | None = None
    """The seconds that are left, which only the subsets in the table could tell."""


class SavedBatch:
    """`heading` is for all but the subsets, which it may lack. `state` has them, and is slow for a large batch."""

    def __init__(self, heading: BatchState, table: LazyTable | None = None) -> None:
        self.heading, self._table = heading, table

    @classmethod
    def read(cls, store: Store, path: str) -> "SavedBatch | None":
        if (heading := store.read(path, _BatchFile)) is None or not heading.has_table:
            return cls(heading) if heading else None
        try:
            return cls(heading, LazyTable(store.read_bytes(_table_path(path)) or b""))
        except (pa.ArrowException, OSError) as error:
            raise lost(store, _table_path(path)) from error

    @cached_property
    @collector_paused()
    def state(self) -> BatchState:
        fields = {name: getattr(self.heading, name) for name in BatchState.model_fields}
        if self._table:
            fields["subsets"] = tuple(map(self.subset, range(len(self.columns))))
        return BatchState.model_construct(**fields)

    @cached_property
    def columns(self) -> pa.Table:
        return (self._table or LazyTable(_encoded(self.heading))).columns

    @property
    def seconds_left(self) -> float | None:
        return (
            self.heading.estimate if self._table and isinstance(self.heading, _BatchFile) else self.state.seconds_left()
        )

    def subset(self, row: int) -> SubsetState:
        return SubsetState.model_validate_json(self._table[row]) if self._table else self.heading.subsets[row]


def write_batch(store: Store, path: str, state: BatchState) -> None:
    """The table is written first and read last, so it is never older than its heading."""
    has_ended = state.ended is not None
    if len(state.subsets) > MOST_SUBSETS_INLINE:
        store.replace(_table_path(path), _encoded(state), durable=has_ended)
        facts: dict[str, Any] = {
            "subsets": (),
            "has_table": True,
            "estimate": None if has_ended else state.seconds_left(),
        }
        state = _BatchFile.model_construct(**dict(state) | facts)
    store.replace(path, state, durable=has_ended)


def _encoded(state: BatchState) -> bytes:
    def row(each: SubsetState) -> tuple[object, ...]:
        made = each.forecast
        forecast = (made.state, made.reason, made.rows, made.has_failed) if made else (None, None, 0, False)
        return Subset(each.subset).id, each.state, each.reason, *forecast, bool(each.error), each.model_dump_json()

    return to_parquet(_SCHEMA, map(row, state.subsets))


def _table_path(path: str) -> str:
    return f"{path.removesuffix('.json')}.parquet"

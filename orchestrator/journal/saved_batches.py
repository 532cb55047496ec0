"""A batch's state in the store. The subsets of a large batch go into a table, which `status` reads by columns."""

from collections.abc import Iterable
from datetime import date, timedelta
from functools import cached_property
from typing import Any

import pyarrow as pa

from sweepfleet.base.collector import collector_paused
from sweepfleet.base.record import Record
from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.batches import BatchState, SubsetState
from sweepfleet.orchestrator.journal.damage import lost
from sweepfleet.orchestrator.journal.parquet_bytes import LazyTable, to_parquet

MOST_SUBSETS_INLINE = 100
_BATCHES_OF_A_NIGHT = 10

_SCHEMA = pa.schema(
    {
        **dict.fromkeys(("subset", "state", "reason", "work"), pa.string()),
        **dict.fromkeys(("has_error", "pulled", "promoted", "held_back", "deferred"), pa.bool_()),
        "trials": pa.int64(),
        **dict.fromkeys(("gain", "cost"), pa.float64()),
        **dict.fromkeys(("forecast", "forecast_reason"), pa.string()),
        "forecast_rows": pa.int64(),
        "forecast_failed": pa.bool_(),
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
            fields["subsets"] = tuple(map(self.subset, range(len(self._table.columns))))
        return BatchState.model_construct(**fields)

    @cached_property
    def columns(self) -> pa.Table:
        """A table that lacks a column is read from its records."""
        schema = _SCHEMA.remove(len(_SCHEMA) - 1)
        if self._table and set(schema.names) <= set(self._table.columns.column_names):
            return self._table.columns
        rows = _rows(self.state)
        return pa.table(list(map(list, zip(*rows, strict=True))) or [[]] * len(schema), schema=schema)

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


class _NightBatches(Record, frozen=True):
    run_date: date
    batches: tuple[str, ...]


class LatestNights(Record, frozen=True):
    """By kind of batch, those of the latest run date. By these `status` finds last night behind a year's backfill."""

    kinds: dict[str, _NightBatches] = {}  # noqa: RUF012

    @property
    def batches(self) -> set[str]:
        return {batch for night in self.kinds.values() for batch in night.batches}


def latest_nights(store: Store, fleet_folder: str) -> LatestNights:
    return store.read_all([path := f"{fleet_folder}/last/nights.json"], LatestNights, []).get(path) or LatestNights()


def add_to_its_night(store: Store, fleet_folder: str, state: BatchState) -> None:
    """An id that is lost to a race is added again when its batch ends."""
    known = latest_nights(store, fleet_folder)
    night = known.kinds.get(kind := "training" if state.trains else "forecasts")
    if night and night.run_date == state.run_date:
        first, *later = sorted({*night.batches, state.id})
        night = _NightBatches(run_date=state.run_date, batches=(first, *later[1 - _BATCHES_OF_A_NIGHT :]))
    elif state.is_whole and not (night and state.run_date < night.run_date <= state.started_on + timedelta(1)):
        night = _NightBatches(run_date=state.run_date, batches=(state.id,))
    if night and night != known.kinds.get(kind):
        store.replace(
            f"{fleet_folder}/last/nights.json", LatestNights(kinds=known.kinds | {kind: night}), durable=False
        )


def _rows(state: BatchState) -> Iterable[tuple[object, ...]]:
    for each in state.subsets:
        made, gain = each.forecast, each.verdict.gain(state.mode) if each.verdict else None
        forecast = (made.state, made.reason, made.rows, made.has_failed) if made else (None, None, 0, False)
        numbers = each.trials, gain, each.cost
        flags = bool(each.error), each.pulled, each.promoted, bool(each.held_back), each.deferred
        yield Subset(each.subset).id, each.state, each.reason, each.work, *flags, *numbers, *forecast


def _encoded(state: BatchState) -> bytes:
    rows = zip(_rows(state), state.subsets, strict=True)
    return to_parquet(_SCHEMA, ((*row, each.model_dump_json()) for row, each in rows))


def _table_path(path: str) -> str:
    return f"{path.removesuffix('.json')}.parquet"

"""A few numbers that describe a table's values, so that one night's rows can be compared with another's."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

_ROWS_AT_ONCE = 65_536  # so that the values stay in the CPU's cache
_NEVER = np.iinfo(np.int64).min


@dataclass(frozen=True, slots=True)
class Profile:
    """Rows that were pulled before there were profiles have an empty one."""

    means: dict[str, float] = field(default_factory=dict)
    """Each numeric column's mean absolute value, over its finite values. It is 0 if there are none."""
    latest: dict[str, int] = field(default_factory=dict)
    """The latest value of each column of dates or timestamps, in that column's own unit."""


class Profiler:
    """Takes the profiles of one table or of several `parts`. A batch may have further columns after the schema's."""

    def __init__(self, schema: pa.Schema, parts: int = 1) -> None:
        kinds = schema.types
        self._names = schema.names
        self._numbers = [place for place, kind in enumerate(kinds) if is_numeric(kind)]
        self._times = [
            place for place, kind in enumerate(kinds) if pa.types.is_date(kind) or pa.types.is_timestamp(kind)
        ]
        self._sums, self._counts = np.zeros((2, len(self._numbers), parts))
        self._latest = np.full((len(self._times), parts), _NEVER)

    def update(self, batch: pa.RecordBatch, counts: Sequence[int] | None = None) -> None:
        """`counts` says how many of the batch's rows, in order, belong to each part."""
        ends = np.cumsum([batch.num_rows] if counts is None else counts)
        for start in range(0, batch.num_rows, _ROWS_AT_ONCE):
            rows = batch.slice(start, _ROWS_AT_ONCE)
            sizes = np.diff(np.clip(ends - start, 0, rows.num_rows), prepend=0)
            parts = np.flatnonzero(sizes)
            with np.errstate(over="ignore"):
                self._add(rows, parts, sizes[parts])

    def profiles(self) -> list[Profile]:
        means = np.minimum(self._sums / np.maximum(self._counts, 1), sys.float_info.max / 2)
        numbers, times = ([self._names[place] for place in places] for places in (self._numbers, self._times))
        return [
            Profile(
                # Further digits would depend on how the rows were cut into batches.
                {name: float(f"{mean:.6g}") for name, mean in zip(numbers, own_means, strict=True)},
                {name: time for name, time in zip(times, own_latest, strict=True) if time != _NEVER},
            )
            for own_means, own_latest in zip(means.T.tolist(), self._latest.T.tolist(), strict=True)
        ]

    def _add(self, rows: pa.RecordBatch, parts: npt.NDArray[np.intp], sizes: npt.NDArray[np.int64]) -> None:
        starts = sizes.cumsum() - sizes
        for index, place in enumerate(self._numbers):
            sums, counts = _totals(rows.column(place), starts, sizes)
            self._sums[index, parts] += sums
            self._counts[index, parts] += counts
        for index, place in enumerate(self._times):
            column = rows.column(place)
            times = column.view(pa.int32() if column.type.bit_width == 32 else pa.int64())
            times = times.cast(pa.int64()).fill_null(_NEVER) if times.null_count else times
            latest = np.maximum.reduceat(times.to_numpy(), starts)
            self._latest[index, parts] = np.maximum(self._latest[index, parts], latest)


def _totals(column: pa.Array, starts: npt.NDArray[np.int64], sizes: npt.NDArray[np.int64]) -> tuple[Any, Any]:
    """Give the sum and the count of the finite absolute values in each run of rows."""
    # Converting an array with nulls is slow, so its values are read without them, and those places set to 0.
    bare = pa.Array.from_buffers(column.type, len(column), [None, column.buffers()[1]], offset=column.offset)
    values, counts = np.abs(as_floats(bare), dtype=np.float64), sizes
    if column.null_count:
        bits = np.frombuffer(column.is_null().buffers()[1], np.uint8)
        nulls = np.flatnonzero(np.unpackbits(bits, count=len(column), bitorder="little").view(bool))
        values[nulls], counts = 0, counts - _count_by_run(nulls, starts, len(column))
    if not math.isfinite((sums := np.add.reduceat(values, starts)).sum()):
        others = np.flatnonzero(~np.isfinite(values))
        values[others], counts = 0, counts - _count_by_run(others, starts, len(column))
        sums = np.add.reduceat(values, starts)
    return sums, counts


def _count_by_run(places: npt.NDArray[np.intp], starts: npt.NDArray[np.int64], end: int) -> npt.NDArray[np.intp]:
    edges = places.searchsorted(np.append(starts, end))
    return edges[1:] - edges[:-1]


def is_numeric(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))


def as_floats(column: pa.Array | pa.ChunkedArray) -> npt.NDArray[np.float64]:
    """A null becomes NaN. Integers without nulls are left for numpy to convert, which spares a copy."""
    plain = column.cast(pa.float64(), safe=False) if pa.types.is_decimal(column.type) else column
    return np.asarray(plain.to_numpy(zero_copy_only=False))

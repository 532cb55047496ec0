"""Tells which subset each row of a scan belongs to, as `column = :key` would."""

from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime, time
from decimal import Decimal

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from sweepfleet.base.errors import SweepfleetError, did_you_mean
from sweepfleet.base.values import Kind, Value, kind_of, parse, spell

_EXACT_DIGITS = 15  # of a float
_NO_ROW = object()


class ScanMismatchError(SweepfleetError):
    """A scan cannot stand in for its query."""


def find_column(names: Sequence[str], wanted: str) -> str | None:
    """SQL ignores the case of a name, unless two differ in nothing else."""
    return wanted if wanted in names else next((name for name in names if name.lower() == wanted.lower()), None)


class Groups:
    """Numbers the sets of rows that the subsets stand for, in the subsets' order. "7" and "007" may share one.

    `of_subsets` has each subset's number, or -1 if no row can match it. `zone` is the time zone of queries.
    """

    def __init__(self, schema: pa.Schema, subsets: Sequence[Mapping[str, Value]], zone: str, name: str) -> None:
        self._columns = [_KeyColumn(schema, key, [each[key] for each in subsets], zone, name) for key in subsets[0]]
        # Column by column, a pair of the number so far and the next code gets a new number, so none can overflow.
        self._pairs: list[pa.Array] = []
        numbers = pa.repeat(0, len(subsets))
        for column in self._columns:
            pairs = column.paired(numbers, column.of_subsets)
            self._pairs.append(pairs.drop_null().unique())
            numbers = pc.index_in(pairs, self._pairs[-1])
        self.of_subsets: list[int] = numbers.fill_null(-1).to_pylist()
        self.count = len(self._pairs[-1])

    def of_rows(self, rows: pa.Table) -> npt.NDArray[np.int32]:
        """Give each row's number, or -1 if it belongs to none of the subsets."""
        numbers = pa.repeat(0, rows.num_rows)
        for column, pairs in zip(self._columns, self._pairs, strict=True):
            numbers = pc.index_in(column.paired(numbers, column.of_rows(rows)), pairs)
        return np.asarray(numbers.fill_null(-1), np.int32)


class _KeyColumn:
    """Gives one key's values codes, among the subsets and among the rows. Null stands for no match."""

    def __init__(self, schema: pa.Schema, key: str, values: Sequence[Value], zone: str, name: str) -> None:
        self._key, self._name, self._column = key, name, find_column(schema.names, key)
        if self._column is None:
            raise ScanMismatchError(
                f'`{name}` gives no column "{key}", so its rows cannot be split into subsets.'
                f"{did_you_mean(key, schema.names)} Select each key as a column of the same name."
            )
        self._given = schema.field(self._column).type
        self._type = _compared_as(self._given, values)
        typed = []
        for value in values:
            try:
                typed.append(_as_type(value, self._type, zone))
            except (ValueError, ArithmeticError):
                raise self._refusal(f'the subset with the {kind_of(value)} "{spell(value)}"') from None
        matchable = pa.array([each is not _NO_ROW for each in typed])
        array = self._comparable(pa.array([None if each is _NO_ROW else each for each in typed], self._type))
        self._values = array.filter(matchable).unique()
        self.of_subsets = pc.if_else(matchable, pc.index_in(array, self._values), None)

    def of_rows(self, rows: pa.Table) -> pa.ChunkedArray:
        try:
            return pc.index_in(self._comparable(rows[self._column].cast(self._type)), self._values)
        except pa.ArrowInvalid as error:
            raise self._refusal(f"keys of type {self._type} ({error})") from error

    def paired(self, numbers: pa.Array, codes: pa.Array) -> pa.Array:
        return pc.add(pc.multiply(numbers.cast(pa.int64()), len(self._values)), codes)

    def _comparable(self, values: pa.Array) -> pa.Array:
        # Arrow looks floats up by their bits, and adding zero turns -0.0 into 0.0.
        return pc.add(values, pa.scalar(0, self._type)) if pa.types.is_floating(self._type) else values

    def _refusal(self, what: str) -> ScanMismatchError:
        return ScanMismatchError(
            f'The column "{self._column}" of `{self._name}` is of type {self._given}, and cannot be matched for '
            f'certain with {what}. Give the key "{self._key}" and the column the same type, with a cast if need be.'
        )


def _compared_as(column: pa.DataType, values: Sequence[Value]) -> pa.DataType:
    """SQL compares text with another type by reading it as that type, so the text "007" equals 7."""
    if pa.types.is_dictionary(column):
        column = column.value_type
    kinds = {kind_of(value) for value in values} - {None}
    if _kind(column) == "text" and len(kinds) == 1:
        readings = {"integer": pa.int64(), "float": pa.float64(), "boolean": pa.bool_(), "date": pa.date32()}
        return readings.get(str(kinds.pop()), column)
    return column


def _kind(column: pa.DataType) -> Kind | None:
    tests: dict[Kind, bool] = {
        "text": column in (pa.string(), pa.large_string()),
        "integer": pa.types.is_integer(column),
        "float": pa.types.is_floating(column),
        "decimal": pa.types.is_decimal(column),
        "boolean": pa.types.is_boolean(column),
        "date": pa.types.is_date(column),
        "timestamp": pa.types.is_timestamp(column),
    }
    return next((kind for kind, holds in tests.items() if holds), None)


def _as_type(value: Value, column: pa.DataType, zone: str) -> object:
    """Give the value of the column that equals a key, or _NO_ROW. Raises ValueError where sources may disagree."""
    kind, is_text = _kind(column), isinstance(value, str)
    if kind is None:
        raise ValueError(column)
    if isinstance(value, str):
        value = parse(value, kind)
    if value is None or (kind in ("text", "boolean") and kind_of(value) == kind):
        return value
    if isinstance(value, date) and kind in ("date", "timestamp"):
        found = _as_moment(value, column, zone)
    elif kind_of(value) in ("integer", "float", "decimal") and kind in ("integer", "float", "decimal"):
        found = _as_number(value, column)
    else:
        raise ValueError(value)
    if found is not _NO_ROW:
        try:
            pa.scalar(found, column)
        except (pa.ArrowInvalid, OverflowError):
            found = _NO_ROW
    if found is _NO_ROW and is_text:
        # A source may round text to the column's type.
        raise ValueError(value)
    return found


def _as_number(value: Value, column: pa.DataType) -> object:
    number = Decimal(str(value))
    if pa.types.is_floating(column):
        return float(number)
    if isinstance(value, float) and (abs(value) >= 10**_EXACT_DIGITS or float(f"{value:.{_EXACT_DIGITS}g}") != value):
        # The column would be rounded to a float, and several of its values may then be equal to this one.
        raise ValueError(value)
    if pa.types.is_decimal(column):
        return number
    return int(number) if number == int(number) else _NO_ROW


def _as_moment(value: date, column: pa.DataType, zone: str) -> object:
    moment = value if isinstance(value, datetime) else datetime.combine(value, time())
    column_has_zone = pa.types.is_timestamp(column) and column.tz is not None
    if column_has_zone != (moment.tzinfo is not None):
        # Elsewhere, an hour of each year comes twice and another never, and sources differ over those.
        if zone not in ("UTC", "Etc/UTC"):
            raise ValueError(value)
        moment = moment.replace(tzinfo=UTC) if column_has_zone else moment.astimezone(UTC).replace(tzinfo=None)
    if pa.types.is_date(column):
        return moment.date() if moment.time() == time() else _NO_ROW
    return _NO_ROW if moment.microsecond % {"s": 10**6, "ms": 10**3}.get(column.unit, 1) else moment

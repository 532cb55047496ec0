"""A digest of a table's rows that ignores their chunking and, unless it is told otherwise, their order.

Each row is folded, column by column, into a 64-bit state, and the states are added up. A sum
forgets order but, unlike XOR, not how often a row occurs. It tells changed data from unchanged;
it is no defence against someone who crafts a collision. Stored digests depend on every constant here.
"""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from sweepfleet.base.values import key_of

Words: TypeAlias = npt.NDArray[np.uint64]

_ROWS_AT_ONCE = 32_768  # so that the states stay in the CPU's cache
_LONG_TEXT = 96  # bytes, beyond which a call per value costs less than a pass per word
_SEED = 0x9E3779B97F4A7C15
_MULTIPLIER = np.uint64(0xD6E8FEB86659FD93)
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


class RowDigest:
    """Takes record batches of one schema, in any order unless `by_position`. `order` is the clause that sorts them."""

    def __init__(self, schema: pa.Schema, order: tuple[object, ...] = (), *, by_position: bool = False) -> None:
        self._order, self._by_position = order, by_position
        self._columns = [(field.name, str(field.type)) for field in schema]
        self._sums = np.zeros(2, np.uint64)
        self.rows = 0

    def update(self, batch: pa.RecordBatch) -> None:
        positions = np.arange(self.rows, self.rows + batch.num_rows) if self._by_position else None
        for states in _states(batch, positions):
            self._sums += np.array([states.sum(), _mix(states, _SEED).sum()])
        self.rows += batch.num_rows

    def hexdigest(self) -> str:
        return key_of(self._columns, self.rows, self._sums.tolist(), *self._order)

    def of_parts(self, rows: pa.RecordBatch, counts: npt.NDArray[np.int64]) -> list[str]:
        """Give the digest that each run of `counts` rows would have by itself. One pass is far quicker than many."""
        ends = counts.cumsum()
        starts = ends - counts
        positions = np.arange(rows.num_rows) - np.repeat(starts, counts) if self._by_position else None
        states = np.concatenate([np.zeros(1, np.uint64), *_states(rows, positions)])
        running = np.column_stack([states.cumsum(), _mix(states, _SEED).cumsum()])
        sums = (running[ends] - running[starts]).tolist()
        return [key_of(self._columns, *each, *self._order) for each in zip(counts.tolist(), sums, strict=True)]


def _states(batch: pa.RecordBatch, positions: npt.NDArray[np.int64] | None) -> Iterator[Words]:
    for start in range(0, batch.num_rows, _ROWS_AT_ONCE):
        part = batch.slice(start, _ROWS_AT_ONCE)
        states = np.full(part.num_rows, _SEED, np.uint64)
        if positions is not None:
            states = _mix(states, positions[start : start + _ROWS_AT_ONCE].view(np.uint64))
        for column in part.columns:
            states = _fold(states, column)
        yield states


def _mix(states: Words, words: Words | int) -> Words:
    """Fold a word into each state, such that different words give different, unrelated states."""
    mixed: Words = np.bitwise_xor(states, words)
    for _ in range(2):
        mixed ^= mixed >> 32
        mixed *= _MULTIPLIER
    mixed ^= mixed >> 32
    return mixed


def _fold(states: Words, array: pa.Array) -> Words:
    """Fold each value of the array into the state beside it."""
    if isinstance(array, pa.ExtensionArray):
        return _fold(states, array.storage)
    if isinstance(array, pa.DictionaryArray):
        return _fold(states, array.dictionary_decode())
    if isinstance(array, pa.RunEndEncodedArray):
        return _fold(states, pc.run_end_decode(array))
    if array.null_count == len(array):
        return _fold_nulls(states)
    folded = _fold_values(states, array)
    if array.null_count:
        # What lies in the buffers under a null is arbitrary.
        nulls = np.flatnonzero(array.is_null().to_numpy(zero_copy_only=False))
        folded[nulls] = _fold_nulls(states[nulls])
    return folded


def _fold_nulls(states: Words) -> Words:
    # No word may stand for null, since a column could hold it. So the state itself is changed first.
    return _mix(states * _MULTIPLIER, _SEED)


def _fold_values(states: Words, array: pa.Array) -> Words:
    kind = array.type
    if pa.types.is_boolean(kind):
        return _fold_fixed(states, array.cast(pa.uint8()))
    if kind in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary(), pa.string_view(), pa.binary_view()):
        return _fold_bytes(states, array.cast(pa.large_binary()))
    if pa.types.is_struct(kind):
        states = _mix(states, 1)
        for member in array.flatten():
            states = _fold(states, member)
        return states
    if pa.types.is_union(kind):
        return _fold_union(states, array)
    if pa.types.is_map(kind):
        return _fold_lists(states, array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
    if pa.types.is_nested(kind):
        return _fold_lists(states, array)
    return _fold_fixed(states, array)


def _fold_fixed(states: Words, array: pa.Array) -> Words:
    width = array.type.byte_width
    word = next(size for size in (8, 4, 2, 1) if width % size == 0)
    words = np.frombuffer(array.buffers()[1], f"<u{word}", len(array) * width // word, array.offset * width)
    for column in words.reshape(len(array), -1).T:
        states = _mix(states, column)
    return states


def _fold_bytes(states: Words, array: pa.Array) -> Words:
    _, offset_buffer, data_buffer = array.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(array) + 1, array.offset * 8)
    data = np.frombuffer(data_buffer or b"", np.uint8)[offsets[0] : offsets[-1]]
    starts, lengths = offsets[:-1] - offsets[0], np.diff(offsets)
    states = _mix(states, lengths.view(np.uint64))

    long = np.flatnonzero(lengths > _LONG_TEXT)
    if long.size:
        view = data.data
        spans = zip(starts[long].tolist(), lengths[long].tolist(), strict=True)
        hashes = np.fromiter((xxhash.xxh3_64_intdigest(view[at : at + size]) for at, size in spans), np.uint64)
        states[long] = _mix(states[long], hashes)
        lengths[long] = 0

    # A word begins at every byte, so that one gather reads the next eight bytes of all the values.
    padded = np.concatenate([data, np.zeros(8, np.uint8)])
    word_at: Words = np.ndarray(len(data) + 1, "<u8", padded, strides=(1,))
    shortest = lengths.min()
    for done in range(0, lengths.max(), 8):
        rows = slice(None) if done < shortest else np.flatnonzero(lengths > done)
        words = word_at[starts[rows] + done]
        if done + 8 > shortest:
            words &= _FIRST_BYTES.take(lengths[rows] - done, mode="clip")
        states[rows] = _mix(states[rows], words)
    return states


def _fold_lists(states: Words, array: pa.Array) -> Words:
    lengths = pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64)
    ends = np.cumsum(lengths)
    starts = ends - lengths
    positions = np.arange(ends[-1]) - np.repeat(starts, lengths)
    items = _fold(_mix(positions.view(np.uint64), _SEED), array.flatten())
    running = np.concatenate([np.zeros(1, np.uint64), np.cumsum(items)])
    return _mix(_mix(states, lengths.view(np.uint64)), running[ends] - running[starts])


def _fold_union(states: Words, array: pa.Array) -> Words:
    codes = np.frombuffer(array.buffers()[1], np.uint8, len(array), array.offset)
    places = np.arange(len(array), dtype=np.int32)
    if array.type.mode == "dense":
        places = np.frombuffer(array.buffers()[2], np.int32, len(array), array.offset * 4)
    states = _mix(states, codes.astype(np.uint64))
    for index, code in enumerate(array.type.type_codes):
        rows = np.flatnonzero(codes == code)
        states[rows] = _fold(states[rows], array.field(index).take(places[rows]))
    return states

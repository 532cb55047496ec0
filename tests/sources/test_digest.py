from collections import Counter
from datetime import date

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from sweepfleet.cache.rows.digest import RowDigest

TEXTS = st.text(max_size=20) | st.text("a\0", max_size=18) | st.text("ab", min_size=90, max_size=110)
SMALL = st.none() | st.integers(-2, 2)
VALUES = {
    pa.null(): st.none(),
    pa.bool_(): st.booleans(),
    pa.int8(): st.integers(-128, 127),
    pa.int64(): st.integers(-(2**63), 2**63 - 1),
    pa.float32(): st.floats(width=32, allow_nan=False),
    pa.float64(): st.floats(allow_nan=False),
    pa.decimal128(38, 2): st.decimals(-(10**24), 10**24, places=2),
    pa.date32(): st.dates(),
    pa.timestamp("us"): st.datetimes(),
    pa.binary(3): st.binary(min_size=3, max_size=3),
    pa.string(): TEXTS,
    pa.string_view(): TEXTS,
    pa.large_binary(): st.binary(),
    pa.dictionary(pa.int32(), pa.string()): TEXTS,
    pa.list_(pa.list_(pa.int32())): st.lists(st.none() | st.lists(SMALL, max_size=3), max_size=3),
    pa.large_list(pa.string()): st.lists(st.none() | TEXTS, max_size=3),
    pa.list_view(pa.int32()): st.lists(SMALL, max_size=3),
    pa.list_(pa.int16(), 2): st.lists(SMALL, min_size=2, max_size=2),
    pa.struct({"a": pa.int8(), "b": pa.string()}): st.fixed_dictionaries({"a": SMALL, "b": st.none() | TEXTS}),
    pa.map_(pa.string(), pa.int8()): st.lists(st.tuples(TEXTS, SMALL), max_size=3),
}


def digest(*batches):
    running = RowDigest(batches[0].schema)
    for batch in batches:
        running.update(batch)
    return running.hexdigest()


def of(**columns):
    return digest(pa.record_batch(columns))


def batch_of(kinds, rows):
    return pa.record_batch({f"c{n}": pa.array([row[n] for row in rows], kind) for n, kind in enumerate(kinds)})


def row_of(kinds):
    return st.tuples(*(st.none() | VALUES[kind] for kind in kinds))


@st.composite
def tables(draw):
    kinds = draw(st.lists(st.sampled_from(list(VALUES)), min_size=1, max_size=5))
    return kinds, draw(st.lists(row_of(kinds), min_size=1, max_size=8))


@given(tables(), st.data())
def test_order_and_chunking_make_no_difference(table, data):
    kinds, rows = table
    shuffled = data.draw(st.permutations(rows))
    cut = data.draw(st.integers(0, len(rows)))
    whole = batch_of(kinds, shuffled)
    assert digest(batch_of(kinds, rows)) == digest(whole[cut:], whole[:cut])
    assert digest(batch_of(kinds, rows)) == digest(*(batch_of(kinds, [row]) for row in shuffled))


@pytest.mark.parametrize("kind", [kind for kind in VALUES if kind != pa.null()], ids=str)
@given(data=st.data())
def test_different_values_give_different_digests_wherever_they_lie_in_a_batch(kind, data):
    rows = data.draw(st.lists(row_of([kind]), min_size=2, max_size=5, unique_by=repr))
    batch = batch_of([kind], rows)
    alone = [digest(batch_of([kind], [row])) for row in rows]
    assert [digest(batch[n : n + 1]) for n in range(len(rows))] == alone
    assert len(set(alone)) == len({repr(value) for value in batch[0].to_pylist()})


@given(tables(), st.data())
def test_any_change_in_how_often_rows_occur_shows(table, data):
    kinds, rows = table
    # As many rows as before, so that the count alone cannot tell.
    other = data.draw(st.lists(st.sampled_from(rows), min_size=len(rows), max_size=len(rows)))
    before, after = batch_of(kinds, rows), batch_of(kinds, other)
    assert digest(before) != digest(before, before[:1])
    assume(Counter(map(repr, before.to_pylist())) != Counter(map(repr, after.to_pylist())))
    assert digest(before) != digest(after)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"a": [1, 2], "b": [3, 4]}, {"a": [1, 2], "b": [4, 3]}),
        ({"a": [1], "b": [2]}, {"a": [2], "b": [1]}),
        ({"a": [1, 1, 2, 2]}, {"a": [3, 3, 2, 2]}),
        ({"a": [1.0], "b": [1.0]}, {"a": [-1.0], "b": [-1.0]}),
        ({"a": ["ab"], "b": ["c"]}, {"a": ["a"], "b": ["bc"]}),
        ({"a": [[1, 2]]}, {"a": [[2, 1]]}),
        ({"a": [1]}, {"b": [1]}),
        ({"a": [1]}, {"a": pa.array([1], pa.uint64())}),
    ],
)
def test_rearranged_values_and_other_schemas_differ(one, other):
    assert of(**one) != of(**other)


def test_what_lies_under_a_null_is_ignored():
    mask = np.array([False, True])
    assert of(a=pa.array(np.array([1, 2]), mask=mask)) == of(a=pa.array(np.array([1, 3]), mask=mask))
    lists = [pa.ListArray.from_arrays([0, 1, 2], items, mask=pa.array(mask)) for items in ([1, 2], [1, 3])]
    assert of(a=lists[0]) == of(a=lists[1])


@pytest.mark.parametrize(
    "array",
    [
        pa.array([b"a" * 16, b"b" * 16, b"c" * 16], pa.uuid()),
        pa.RunEndEncodedArray.from_arrays([1, 2, 3], ["a", "b", None]),
        pa.UnionArray.from_sparse(pa.array([0, 1, 0], pa.int8()), [pa.array([1, 1, 2]), pa.array([5, 1, 5])]),
        pa.UnionArray.from_dense(
            pa.array([0, 1, 0], pa.int8()), pa.array([0, 0, 1], pa.int32()), [pa.array([1, 2]), pa.array(["a"])]
        ),
    ],
    ids=["extension", "run-end", "sparse union", "dense union"],
)
def test_encoded_columns_are_digested_by_value(array):
    rows = [pa.record_batch({"a": array})[n : n + 1] for n in range(3)]
    assert digest(*reversed(rows)) == of(a=array)
    assert len(set(map(digest, rows))) == 3


def test_a_change_deep_in_a_long_batch_shows():
    numbers = np.arange(100_000)
    assert of(a=numbers) == of(a=numbers[::-1].copy()) != of(a=np.where(numbers == 99_000, 0, numbers))


def test_digests_in_existing_stores_stay_valid():
    columns = {
        "n": [1, None],
        "x": [0.5, 2.0],
        "s": ["short", "long" * 30],
        "d": [date(2024, 1, 1), None],
        "l": [[1], []],
    }
    assert of(**columns) == "7ce060c1085f0d9951b194105fa2aa09"

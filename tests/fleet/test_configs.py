import json
import math
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from sweepfleet.orchestrator.fleet.configs import decode, encode

KEYS = st.none() | st.booleans() | st.integers() | st.text(max_size=3) | st.just("$type") | st.tuples(st.integers())
TIMES = st.datetimes().map(lambda time: time.replace(fold=0))
LEAVES = st.one_of(KEYS, st.floats(), st.decimals(), st.binary(), st.dates(), TIMES, st.timedeltas())
VALUES = st.recursive(LEAVES, lambda each: st.lists(each) | st.tuples(each, each) | st.dictionaries(KEYS, each))


def stored(config):
    return decode(json.loads(json.dumps(encode(config, lambda thing: thing.__name__), allow_nan=False)))


@settings(derandomize=True, max_examples=50)
@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_a_config_comes_back_as_train_was_given_it(config):
    assert repr(stored(config)) == repr(config)


def test_arrays_and_other_plain_values_keep_their_types():
    values = [np.float32(0.1), np.array([[1, math.inf]]), np.zeros((0, 2), "i2"), {1}, Path("a"), range(3), 1j]

    assert repr(stored({"x": values})) == repr({"x": values})


def test_code_comes_back_as_its_label():
    assert stored({"activation": (math.sin, 1)}) == {"activation": ("sin", 1)}

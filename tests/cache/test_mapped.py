import numpy as np
import psutil
import pyarrow as pa
import pytest
import torch

from sweepfleet.cache import mapped

GRID = np.arange(24.0).reshape(4, 6)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "value"


def stored(file, value):
    with file.open("wb") as stream:
        mapped.dump(value, stream)
    return mapped.load(file)


@pytest.mark.parametrize("array", [GRID, GRID.T, GRID[::2, 1::3], GRID[:0], np.array(["a", None], dtype=object)])
def test_arrays_come_back_equal(file, array):
    np.testing.assert_array_equal(stored(file, {"x": [array]})["x"][0], array, strict=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.int64])
def test_tensors_come_back_equal(file, dtype):
    whole = torch.tensor(GRID).to(dtype)
    tensors = [whole, whole.T, whole[1:, ::2], whole[0, 1], whole[:0], whole[:1, 2], whole[0].expand(3, 6)]

    torch.testing.assert_close(stored(file, tensors), tensors, rtol=0, atol=0)


def test_numpy_arrow_and_torch_are_mapped_and_not_copied(file):
    numbers = np.arange(1_000_000)
    array, table, tensor = stored(file, (numbers, pa.table({"n": numbers}), torch.from_numpy(numbers)))

    maps = [each.addr.split("-") for each in psutil.Process().memory_maps(grouped=False) if each.path == str(file)]
    for address in (array.ctypes.data, table["n"].chunk(0).buffers()[1].address, tensor.data_ptr()):
        assert any(int(start, 16) <= address < int(end, 16) for start, end in maps)


def test_what_one_trial_writes_no_other_sees(file):
    array, tensor = stored(file, (np.zeros(10), torch.zeros(10)))

    array += 1
    tensor += 1

    assert [float(each.sum()) for each in mapped.load(file)] == [0, 0]

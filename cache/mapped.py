"""A pickle file whose arrays are memory-mapped when it is loaded, so that the processes of a node share one copy.

The file holds the raw buffers, then the pickle with the buffers' places, then the offset of that pickle.
"""

import inspect
import io
import mmap
import pickle
import struct
import sys
from pathlib import Path
from typing import Any, BinaryIO

import cloudpickle
import numpy as np

_ALIGNMENT = 64
_OFFSET = struct.Struct("<Q")


def dump(value: object, file: BinaryIO) -> None:
    places = []

    def write_buffer(buffer: pickle.PickleBuffer) -> None:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        places.append((file.tell(), buffer.raw().nbytes))
        file.write(buffer.raw())

    skeleton = io.BytesIO()
    _OutOfBandPickler(skeleton, protocol=5, buffer_callback=write_buffer).dump(value)
    offset = file.tell()
    pickle.dump((places, skeleton.getvalue()), file, protocol=5)
    file.write(_OFFSET.pack(offset))


def private_view(path: Path) -> memoryview:
    """Map a file copy-on-write: its arrays are writable, and what one trial writes, no other sees."""
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))


def load(path: Path) -> Any:
    mapped = private_view(path)
    (offset,) = _OFFSET.unpack(mapped[-_OFFSET.size :])
    places, skeleton = pickle.loads(mapped[offset:])
    return pickle.loads(skeleton, buffers=[mapped[start : start + size] for start, size in places])


class _OutOfBandPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends out of band what pickle would copy: torch tensors, and arrays that are strided views."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and not (value.flags.forc or value.dtype.hasobject):
            return np.ascontiguousarray(value).__reduce_ex__(5)
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.Tensor and _is_plain(value, torch):
            # As bytes, since NumPy lacks some of torch's types, such as bfloat16.
            flat = value.resolve_conj().resolve_neg().contiguous().reshape(-1)
            return _tensor, (
                flat.as_strided((value.numel(),), (1,)).view(torch.uint8).numpy(),
                value.dtype,
                value.shape,
            )
        if (inspect.isfunction(value) or inspect.isclass(value)) and _named(value.__module__, value.__name__) is value:
            return _named_or_copy, (value.__module__, value.__name__, cloudpickle.dumps(value))
        return super().reducer_override(value)


def _named(module_name: str, name: str) -> Any:
    """Find a class or a function of the fleet's file, whose module on a host was made in memory."""
    module = sys.modules.get(module_name)
    found = getattr(module, name, None) if getattr(module, "__spec__", True) is None else None
    return found if inspect.isfunction(found) or inspect.isclass(found) else None


def _named_or_copy(module_name: str, name: str, copy: bytes) -> Any:
    """`train` could not pickle a copy into its model. Only a process that is no host, such as an actor, gets one."""
    return _named(module_name, name) or pickle.loads(copy)


def _is_plain(tensor: Any, torch: Any) -> bool:
    special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested
    return bool(tensor.is_cpu and tensor.layout == torch.strided and not special and tensor.numel())


def _tensor(raw: np.ndarray, dtype: Any, shape: tuple[int, ...]) -> Any:
    import torch

    return torch.from_numpy(raw).view(dtype).reshape(shape)

"""What a host finds out about its GPU through torch: whether it works, is left clean, and was used at all."""

import gc
import re
import sys
from contextlib import suppress
from typing import Any

from sweepfleet.base.errors import SweepfleetError

_MAX_LEFTOVER = 256 * 2**20
_OUT_OF_MEMORY = re.compile(
    r"CUDA (error: )?out of memory|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
    r"|CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_(ALLOC_FAILED|INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED)|CUFFT_ALLOC_FAILED"
)
_OTHER_GPU_LIBRARIES = (
    "catboost",
    "cudf",
    "cupy",
    "jax",
    "lightgbm",
    "numba.cuda",
    "onnxruntime",
    "tensorflow",
    "xgboost",
)


def is_out_of_gpu_memory(message: str) -> bool:
    return bool(_OUT_OF_MEMORY.search(message))


class HostGpu:
    """Made once the user's code is imported. `held` says whether Ray gave this process a GPU."""

    def __init__(self, *, held: bool) -> None:
        self._held = held
        self._baseline = self._allocations = 0
        if self._is_for_torch() and (torch := _torch()).version.cuda:
            self._warm_up(torch)

    def is_clean(self) -> bool:
        if not ((torch := _torch()) and torch.cuda.is_initialized()):
            return True
        gc.collect()
        try:
            # After a device-side assert, every CUDA call of this process raises.
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            _reset_figures(torch)
            return bool(torch.cuda.memory_allocated() <= self._baseline + _MAX_LEFTOVER)
        except RuntimeError:
            return False

    def begin_task(self) -> None:
        self._allocations = _allocations()

    def warnings(self) -> list[str]:
        """Speak of a trial that has ended well."""
        if not self._is_for_torch() or _allocations() > self._allocations:
            return []
        torch = _torch()
        if not torch.version.cuda:
            fix = f"The node's torch, {torch.__version__}, has no CUDA. Install a build that has"
        elif cause := _why_unusable(torch):
            fix = f"CUDA is unusable on its node: {cause}. Mend that"
        else:
            fix = "Choose the device inside `train`: the top of the fleet's file runs where the batch starts"
        return [f"A trial held a GPU and never used it. {fix}, or set gpu=0."]

    def _is_for_torch(self) -> bool:
        """Only torch is asked, so nothing is said of a GPU that another library may be using."""
        return self._held and "torch" in sys.modules and sys.modules.keys().isdisjoint(_OTHER_GPU_LIBRARIES)

    def _warm_up(self, torch: Any) -> None:
        if cause := _why_unusable(torch):
            raise SweepfleetError(
                f"The fleet asks for a GPU, but torch {torch.__version__} cannot use the node's: {cause}. "
                f"Give the nodes a driver for CUDA {torch.version.cuda}, or install a torch that suits theirs."
            )
        # The first matrix product makes cuBLAS take a workspace, which it keeps. A neighbour may have filled the GPU.
        with suppress(RuntimeError):
            ones = torch.ones(8, 8, device="cuda")
            (ones @ ones).sum().item()
        self._baseline = torch.cuda.memory_allocated()
        _reset_figures(torch)


def _torch() -> Any:
    return sys.modules.get("torch")


def _reset_figures(torch: Any) -> None:
    """A trial may report its peak memory, or choose its batch size by it."""
    for device in range(torch.cuda.device_count()):
        torch.cuda.reset_peak_memory_stats(device)
        torch.cuda.reset_accumulated_memory_stats(device)


def _allocations() -> int:
    torch = _torch()
    return (
        int(torch.cuda.memory_stats().get("allocation.all.allocated", 0))
        if torch and torch.cuda.is_initialized()
        else 0
    )


def _why_unusable(torch: Any) -> str | None:
    try:
        # A torch that has no kernels for this GPU fails only when it runs one.
        torch.ones(1, device="cuda").add(1).item()
    except RuntimeError as error:
        return None if is_out_of_gpu_memory(str(error)) else str(error).strip().partition("\n")[0].rstrip(".")
    return None

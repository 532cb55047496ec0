"""No GPU is needed: a stand-in gives torch's answers. tests/system/test_cuda.py has a real one."""

import sys
from unittest import mock

import pytest

from sweepfleet import SweepfleetError
from sweepfleet.orchestrator.lanes import gpus
from sweepfleet.orchestrator.lanes.environment import host_environment
from sweepfleet.orchestrator.lanes.faults import classify
from tests.capacity.helpers import shape

MIB = 2**20


@pytest.fixture
def torch(monkeypatch):
    torch = mock.MagicMock(__version__="2.13.0")
    torch.version.cuda = "13.0"
    torch.cuda.memory_stats.return_value = {"allocation.all.allocated": 3}
    torch.cuda.memory_allocated.return_value = 0
    torch.cuda.device_count.return_value = 1
    monkeypatch.setitem(sys.modules, "torch", torch)
    for name in gpus._OTHER_GPU_LIBRARIES:
        monkeypatch.delitem(sys.modules, name, raising=False)
    return torch


def test_unusable_cuda_is_refused_with_the_cause(torch):
    torch.ones.side_effect = RuntimeError("The NVIDIA driver on your system is too old (found version 12020).\nMore")

    gpus.HostGpu(held=False)
    with pytest.raises(SweepfleetError, match=r"too old \(found version 12020\)\. Give the nodes a driver for CUDA 13"):
        gpus.HostGpu(held=True)


def test_only_a_trial_that_allocates_nothing_gets_a_warning(torch, monkeypatch):
    gpu = gpus.HostGpu(held=True)

    gpu.begin_task()
    torch.cuda.memory_stats.return_value = {"allocation.all.allocated": 4}
    assert gpu.warnings() == []

    gpu.begin_task()
    assert "Choose the device inside `train`" in gpu.warnings()[0]

    monkeypatch.setitem(sys.modules, "xgboost", mock.Mock())
    assert gpu.warnings() == []


def test_the_workspace_of_cublas_is_no_leftover(torch):
    def multiply(_):
        torch.cuda.memory_allocated.return_value = 300 * MIB
        return mock.Mock()

    torch.ones.return_value.__matmul__.side_effect = multiply
    gpu = gpus.HostGpu(held=True)
    assert gpu.is_clean()

    torch.cuda.memory_allocated.return_value = 600 * MIB
    assert not gpu.is_clean()


def test_the_peak_of_the_warm_up_or_of_an_earlier_task_is_not_the_next_one_s(torch):
    gpu = gpus.HostGpu(held=True)
    torch.cuda.reset_peak_memory_stats.assert_called_once_with(0)

    assert gpu.is_clean()
    assert torch.cuda.reset_peak_memory_stats.call_count == 2


def test_a_host_with_a_gpu_is_ready_for_deterministic_mode_before_cublas_first_runs(monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    assert host_environment(shape(gpu=0.5))["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"

    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    assert host_environment(shape(gpu=0.5))["CUBLAS_WORKSPACE_CONFIG"] == ":16:8"


@pytest.mark.parametrize(
    ("message", "shortage"),
    [
        ("CUDA out of memory. Tried to allocate 2.00 GiB", "gpu"),
        ("CUDA error: out of memory", "gpu"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "gpu"),
        ("cuDNN error: CUDNN_STATUS_ALLOC_FAILED", "gpu"),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "gpu"),
        ("CUDA error: CUBLAS_STATUS_INVALID_VALUE when calling `cublasSgemm`", None),
    ],
)
def test_out_of_memory_is_known_in_each_library_s_words(message, shortage):
    assert getattr(classify(RuntimeError(message)), "shortage", None) == shortage

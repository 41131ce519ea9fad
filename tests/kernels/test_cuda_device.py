"""What `CudaDevice` asks of torch when it gives memory back or a capture fails."""

from unittest.mock import MagicMock

import pytest
import torch

from aioinfer.machine.device import CudaDevice


@pytest.fixture
def cuda(monkeypatch):
    cuda = MagicMock()
    cuda.get_device_capability.return_value = 8, 0
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(torch.backends.cuda, "enable_cudnn_sdp", cuda.enable_cudnn_sdp)
    for name in "_host_emptyCache", "_cuda_endAllocateToPool":
        monkeypatch.setattr(torch._C, name, getattr(cuda, name), raising=False)
    return cuda


def test_release_frees_pinned_memory_too(cuda):
    CudaDevice(0).release()
    cuda._host_emptyCache.assert_called_once()


def test_a_failed_capture_is_destroyed(cuda):
    with pytest.raises(ZeroDivisionError):
        CudaDevice(0).capture(lambda: 1 / 0)
    calls = [name for name, *_ in cuda.CUDAGraph.return_value.method_calls]
    assert calls == ["capture_begin", "capture_end", "reset"]

import pytest
import torch

from aioinfer.machine.device import CudaDevice


@pytest.fixture(autouse=True)
def device():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and torch finds none")
    return CudaDevice(0)

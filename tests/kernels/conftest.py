"""Numerics run on a GPU where there is one, and otherwise in Triton's interpreter."""

import pytest
import torch

from aioinfer.device import CudaDevice, Device
from aioinfer.kernels import reference, triton
from aioinfer.kernels.cases import Cases
from aioinfer.kernels.native import Native
from tests.kernels.driving import Tiny

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
HALF = torch.bfloat16 if ON_GPU else torch.float16  # the interpreter's bfloat16 is wrong


@pytest.fixture(params=["reference", "triton", "native"])
def kernels(request):
    if request.param != "native":
        return reference if request.param == "reference" else triton
    if ON_GPU or request.node.callspec.params.get("dtype", torch.float32) != torch.float32:
        pytest.skip("the C kernels are for float32 on a CPU")
    torch.set_num_threads(2)  # so that their loops are shared out
    request.addfinalizer(lambda: torch.set_num_threads(1))
    return Native()


@pytest.fixture(params=[torch.float32, HALF], ids=str)
def dtype(request):
    return request.param


@pytest.fixture
def cases(dtype):
    return Cases(DEVICE, dtype)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return Tiny.make(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def device():
    return CudaDevice(0) if ON_GPU else Device()

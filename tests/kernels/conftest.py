import pytest

from aioinfer.kernels.cases import Cases
from aioinfer.machine.device import CudaDevice, Device
from tests.kernels.backends import DEVICE, EVERY, ON_GPU, backend_fixture
from tests.kernels.driving import Tiny

backend = backend_fixture(*EVERY)


@pytest.fixture
def kernels(backend):
    with backend.active() as kernels:
        yield kernels


@pytest.fixture
def dtype(backend, kernels):
    return backend.dtype


@pytest.fixture
def cases(dtype):
    return Cases(DEVICE, dtype)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return Tiny.make(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def device():
    return CudaDevice(0) if ON_GPU else Device()

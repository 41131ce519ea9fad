import pytest

from tests.kernels.conftest import backend, dtype, kernels  # noqa: F401


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

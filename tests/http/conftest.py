import pytest

from tests.servers import Server


@pytest.fixture(scope="package")
def real(real_model):
    """The default model, with default flags."""
    with Server() as server:
        yield server.ready()


@pytest.fixture(scope="package")
def server(tiny):
    """Small enough for chunking and preemption to be everyday events."""
    flags = "--dtype float32 --max-num-batched-tokens 64 --kv-cache-memory-bytes 2M"
    with Server(tiny.folder, "--served-model-name", "tiny", "alias", *flags.split()) as server:
        yield server.ready()

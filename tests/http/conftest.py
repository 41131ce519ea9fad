import pytest

from tests.servers import Server


@pytest.fixture(scope="package")
def real(real_model):
    """The default model. Tests rely on its greedy replies, so it runs in float32: bfloat16's
    rounding differs between processors by enough to change a close choice."""
    with Server("--dtype", "float32") as server:
        yield server.ready()


@pytest.fixture(scope="package")
def server(tiny):
    """Small enough for chunking and preemption to be everyday events."""
    flags = "--dtype float32 --max-num-batched-tokens 64 --kv-cache-memory-bytes 2M"
    with Server(tiny.folder, "--served-model-name", "tiny", "alias", *flags.split()) as server:
        yield server.ready()

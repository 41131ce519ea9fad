import os
import threading

import psutil

from aioinfer.checkpoint.read_ahead import read_ahead
from aioinfer.config.server import Config

MIB = 1 << 20


def mib_read(model, stop=None):
    """As the kernel counts them."""
    before = psutil.Process().io_counters().read_chars
    read_ahead(Config(model=str(model)), stop or threading.Event())
    return (psutil.Process().io_counters().read_chars - before) // MIB


def test_only_the_weights_that_will_be_loaded_are_read(tmp_path):
    for name, size in ("model-1", 1), ("model-2", 2), ("consolidated", 4):
        (tmp_path / f"{name}.safetensors").write_bytes(bytes(size * MIB))
    (tmp_path / "model.safetensors.index.json").write_text("{}")
    os.mkfifo(tmp_path / "pipe.safetensors")  # opening it would hang
    assert mib_read(tmp_path) == 1 + 2
    assert mib_read(tmp_path / "missing") == 0
    (stop := threading.Event()).set()
    assert mib_read(tmp_path, stop) == 0

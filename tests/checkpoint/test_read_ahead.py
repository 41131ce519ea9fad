import os
import threading

from aioinfer.checkpoint.read_ahead import read_ahead
from aioinfer.config import Config


def test_only_the_weights_that_will_be_loaded_are_read(tmp_path, monkeypatch):
    for name in "model-1.safetensors", "model-2.safetensors", "consolidated.safetensors":
        (tmp_path / name).write_bytes(name.encode())
    (tmp_path / "model.safetensors.index.json").write_text("{}")
    os.mkfifo(tmp_path / "pipe.safetensors")
    sent, sendfile = [], os.sendfile
    monkeypatch.setattr(os, "sendfile", lambda *args: sent.append(sendfile(*args)) or sent[-1])
    for model in tmp_path, tmp_path / "missing":
        read_ahead(Config(model=str(model)), threading.Event())
    assert sent == [19, 0, 19, 0]

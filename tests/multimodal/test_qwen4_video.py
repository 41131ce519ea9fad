"""Qwen4's n-gram embeddings and sparse attention, with a video."""

import pytest

from tests.models.qwen4.making import FLASH_NEXT, NO_ROUTING, condition, require_qwen4
from tests.multimodal.making import SEEING, qwen
from tests.multimodal.test_video_and_audio import PHOTO, ask, clip, flags
from tests.multimodal.watching import WATCHING, WatchingModel, watching
from tests.servers import Server


@pytest.mark.slow
def test_a_video_chunked_and_cached(tmp_path, monkeypatch):
    """Every key and every expert is chosen, so that no near tie can decide the test."""
    require_qwen4()
    text = FLASH_NEXT | NO_ROUTING | {"indexer_budget": 256}
    how = qwen("Qwen4Exp", text, {"num_position_embeddings": 16})
    monkeypatch.setitem(SEEING, "qwen4", how)
    monkeypatch.setitem(WATCHING, "qwen4", watching("qwen4"))
    watcher = WatchingModel(tmp_path, "qwen4")
    embedding = watcher.model.model.language_model.layers[1].ple.ple_embedding
    watcher.model._init_weights(embedding)  # restores the hash's constants
    condition(watcher.model)
    watcher.model.save_pretrained(tmp_path)
    with Server(tmp_path, *flags("qwen4")) as server:
        assert ask(server.ready(), watcher, clip("qwen4"), PHOTO)[1] == 0
        assert ask(server, watcher, clip("qwen4"), PHOTO)[1] > 0

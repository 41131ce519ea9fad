import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from tests.reference import greedy, logprobs
from tests.servers import Server
from tests.tiny import BOS, make_checkpoint

LENGTH = 12


@dataclass
class Known:
    """A tiny checkpoint, and transformers' greedy reply to a prompt, which has no near tie."""

    folder: Path
    prompt: list[int]
    reply: list[int]
    model: object

    def check(self, server, name):
        assert server.tokens(self.prompt, model=name, max_tokens=LENGTH) == [self.reply]


def _known(folder, layers):
    model = make_checkpoint(folder, num_hidden_layers=layers, max_position_embeddings=4096)
    for first in range(256):
        prompt = [BOS, first, 101, 102]
        reply = greedy(model, prompt, LENGTH)
        best = logprobs(model, prompt + reply)[len(prompt) - 1 : -1].topk(2).values
        if (best[:, 0] - best[:, 1]).min() > 0.01:
            return Known(folder, prompt, reply, model)
    raise AssertionError("every prompt has a near tie")


@pytest.fixture(scope="session")
def known(tmp_path_factory):
    """Three checkpoints whose replies differ."""
    return [_known(tmp_path_factory.mktemp(f"layers{count}"), count) for count in (2, 3, 4)]


@pytest.fixture(scope="session")
def truncated(known, tmp_path_factory):
    """A checkpoint whose settings are sound, and whose weights are cut short."""
    folder = shutil.copytree(known[0].folder, tmp_path_factory.mktemp("truncated") / "model")
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000])
    return folder


def write_config(folder, models, **flags):
    """`models` maps each served name to a folder, or to a folder and the model's own flags."""
    entries = []
    for name, model in models.items():
        path, own = model if isinstance(model, tuple) else (model, {})
        entries.append({"model": str(path), "served-model-name": name, **own})
    file = folder / "models.yaml"
    file.write_text(yaml.safe_dump({"dtype": "float32", **flags, "models": entries}))
    return file


def serve(folder, models, env=None, **flags):
    flags = {"kv-cache-memory-bytes": 8 << 20, **flags}
    return Server("--config", write_config(folder, models, **flags), env=env)


def report(server, name, **options):
    return server.call(f"/health?model={name}", **options)[1]


def put(server, name, flags, **options):
    return server.call(f"/v1/models/{name}", flags, method="PUT", **options)


def delete(server, name, **options):
    return server.call(f"/v1/models/{name}", method="DELETE", **options)

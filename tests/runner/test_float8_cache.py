"""`--kv-cache-dtype`, against transformers with a cache that rounds the same way."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import DynamicCache

from tests import reference
from tests.models.test_parity import Rig, random_prompts
from tests.servers import Server
from tests.tiny import make_checkpoint


class RoundingCache(DynamicCache):
    def __init__(self, float8, scales):
        super().__init__()
        self._float8, self._scales = float8, scales

    def update(self, keys, values, *args, **more):
        pairs = zip((keys, values), self._scales, strict=True)
        rounded = ((x / scale).to(self._float8).float() * scale for x, scale in pairs)
        return super().update(*rounded, *args, **more)


@torch.inference_mode()
def rounded_logprobs(model, tokens, float8, scales=(1, 1)):
    logits = model(torch.tensor([tokens]), cache=RoundingCache(float8, scales)).logits
    return logits[0].log_softmax(-1)


def assert_rounded_alike(ours, rounded, exact, stored=None):
    """By the mean, since float32's noise may tip a rare value to its other neighbour.

    On float16's finer grid it tips one in a thousand, which makes a tenth of the rounding's error.
    """
    closer = 5 if stored is torch.float16 else 20
    assert (ours - rounded).abs().mean() < (exact - rounded).abs().mean() / closer


@pytest.mark.parametrize(
    ("flag", "float8", "kernels"),
    [
        ("fp8", torch.float8_e4m3fn, "auto"),
        ("fp8_e5m2", torch.float8_e5m2, "auto"),
        ("fp8_e4m3", torch.float8_e4m3fn, "triton"),
        ("bfloat16", torch.bfloat16, "auto"),
        ("float16", torch.float16, "triton"),
    ],
)
def test_chunked_and_cached(tiny, flag, float8, kernels):
    rig = Rig(tiny.folder, kv_cache_dtype=flag, kernels=kernels, max_num_batched_tokens=24)
    assert rig.runner.cache.dtype == float8
    prompts = random_prompts(3, 40)
    outputs = rig.run(prompts, 3) | rig.run(prompts[-1:], 3)
    assert list(outputs)[-1].cached_tokens == 32
    for sequence, ours in outputs.items():
        tokens, lines = list(sequence.tokens), slice(sequence.prompt_length - 1, -1)
        rounded = rounded_logprobs(tiny, tokens, float8)[lines]
        assert_rounded_alike(ours, rounded, reference.logprobs(tiny, tokens)[lines], float8)


def test_two_ranks_take_a_byte_for_each_value(tiny):
    size = 96 * 4 * 2 * 16  # tokens, layers, key and value, and one KV head for each rank
    flags = "--dtype", "float32", "--kv-cache-dtype", "fp8", "--kv-cache-memory-bytes", size
    [prompt] = random_prompts(60)
    with Server(tiny.folder, "-tp", 2, *flags) as server:
        [choice] = server.ready().complete(prompt, max_tokens=1, echo=True, logprobs=0)["choices"]
        assert "KV cache of 96 tokens in fp8" in server.log
    ours = torch.tensor(choice["logprobs"]["token_logprobs"][1:60])
    own = range(59), prompt[1:]
    rounded = rounded_logprobs(tiny, prompt, torch.float8_e4m3fn)[own]
    assert_rounded_alike(ours, rounded, reference.logprobs(tiny, prompt)[own])


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_stored_scales_keep_large_values_in_range(family, tmp_path):
    model = make_checkpoint(tmp_path, family)
    with torch.no_grad():
        for layer in model.model.layers:  # past e4m3's 448
            layer.self_attn.v_proj.weight *= 1024
            layer.self_attn.o_proj.weight /= 1024
    model.save_pretrained(tmp_path)
    tensors = load_file(path := tmp_path / "model.safetensors")
    for layer in range(2):
        tensors[f"model.layers.{layer}.self_attn.k_scale"] = torch.tensor(0.03)
        tensors[f"model.layers.{layer}.self_attn.v_proj.v_scale"] = torch.tensor(30.0)
    save_file({name: each.clone() for name, each in tensors.items()}, path)
    [(sequence, ours)] = Rig(tmp_path, kv_cache_dtype="fp8").run(random_prompts(40), 3).items()
    tokens = list(sequence.tokens)
    rounded = rounded_logprobs(model, tokens, torch.float8_e4m3fn, (1 / 32, 32))[39:-1]
    assert_rounded_alike(ours, rounded, reference.logprobs(model, tokens)[39:-1])

"""A whole tiny model through the runner, against transformers."""

import pytest
import torch

from tests.kernels.backends import on
from tests.kernels.driving import Tiny, generate, requests_of
from tests.quantization.models import make_quantized


def shortfalls(tiny, device, **settings):
    """How far each greedy token's logit is below transformers' best."""
    runner = tiny.start(device, **settings)
    runner.cache.fill_(torch.nan)
    requests = requests_of(5, 135, 1, 20)
    for request, reply in zip(requests, generate(runner, requests), strict=True):
        assert len(reply) == request.wanted
        logits = tiny.logits(request, reply)
        yield from (logits.amax(-1) - logits[range(len(reply)), reply]).tolist()


@on("sm_90-float32")
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_float32_gives_the_tokens_of_transformers(tmp_path, device, family):
    tiny = Tiny.make(tmp_path, family)
    assert max(shortfalls(tiny, device, kernels="torch")) == 0
    assert max(shortfalls(tiny, device, kernels="triton")) == 0


@pytest.mark.slow
@on("sm_90-float32")
@pytest.mark.parametrize(("format", "family"), [("awq", "llama"), ("fp8-block", "mixtral")])
def test_quantized_weights_give_the_tokens_of_transformers(tmp_path, device, format, family):
    tiny = Tiny.saved(tmp_path, make_quantized(tmp_path, format, family))
    assert max(shortfalls(tiny, device, kernels="triton")) == 0


@on("sm_90", "sm_90-float16")
def test_16_bits_give_tokens_that_are_nearly_the_best(llama, device, dtype):
    name = str(dtype).removeprefix("torch.")
    most = 64 * torch.finfo(dtype).eps  # a random token's is about 4
    assert max(shortfalls(llama, device, kernels="triton", dtype=name)) < most

"""Blocks behind a sliding window are freed, in real servers, against transformers."""

import pytest

from tests import reference
from tests.families import GEMMA3
from tests.models.test_parity import random_prompts
from tests.servers import Server
from tests.tiny import make_checkpoint

LAYERS = {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}
EVERY_KEY_AND_VALUE = 3000 * 6 * 2 * 2 * 16 * 4  # tokens, layers, K and V, heads, size, bytes


@pytest.mark.parametrize(
    ("stages", "flags"),
    [(1, []), (2, ["-sc", '{"method": "ngram", "prompt_lookup_min": 1}'])],
    ids=["plain", "stages-and-drafts"],
)
@pytest.mark.slow
def test_3000_tokens_in_half_of_their_bytes_and_then_from_the_cache(tmp_path, stages, flags):
    settings = GEMMA3 | LAYERS | {"sliding_window": 64, "max_position_embeddings": 4096}
    model, [prompt] = make_checkpoint(tmp_path, "gemma3_text", **settings), random_prompts(3000)
    right = reference.greedy(model, prompt, 4)
    sizes = "--kv-cache-memory-bytes", EVERY_KEY_AND_VALUE // 2 // stages, "-pp", stages
    with Server(
        tmp_path, "--dtype", "float32", "--max-num-batched-tokens", 256, *sizes, *flags
    ) as server:
        for cached in 0, 2992:
            reply = server.ready().complete(prompt, max_tokens=4, ignore_eos=True)
            assert reply["choices"][0]["token_ids"] == right
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
        server.await_idle()

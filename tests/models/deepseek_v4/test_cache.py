"""The bytes of DeepSeek V4's cache, at V4-Flash's real sizes."""

import pytest
from transformers import CONFIG_MAPPING

from aioinfer.base.units import GIB
from aioinfer.config.server import Config
from aioinfer.loader.fit import Fit
from aioinfer.loader.memory import wanted_limits
from aioinfer.loader.model_config import read_spec
from aioinfer.models.registry import manifest_of
from aioinfer.specs.cache_layout import CacheLayout, group_caches, pages_needed
from aioinfer.specs.parallel import ParallelState
from tests.models.deepseek_v4.making import SWITCHES

pytestmark = pytest.mark.skipif("deepseek_v4" not in CONFIG_MAPPING, reason="needs DeepSeek V4")

FLASH = SWITCHES | {
    "vocab_size": 129_280,
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "sliding_window": 128,
    "num_attention_heads": 64,
    "head_dim": 512,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "moe_intermediate_size": 2048,
}
MILLION = 1 << 20


@pytest.mark.parametrize(("block_size", "heavy_ratio"), [(16, 16), (256, 128)])
def test_a_long_context_takes_the_bytes_of_its_compressed_entries(block_size, heavy_ratio):
    """An entry of 128 tokens has room in each of its blocks. Keeping every token takes 43 KiB."""
    spec, config = read_spec(FLASH, "config.json"), Config(block_size=block_size)
    per_token = 21 * (1024 + 256) // 4 + 20 * 1024 // heavy_ratio
    caches = manifest_of(spec, dtype="bfloat16").caches
    limits = group_caches([caches], wanted_limits(config, spec, on_gpu=True))
    layout = CacheLayout(caches, limits)
    budget = Fit(config, spec, [800 * GIB], on_gpu=True)._budget(ParallelState(), [800 * GIB])

    def allocated(tokens):
        return pages_needed(limits, tokens) * layout.page_bytes

    for bytes_for in budget.cache_bytes, allocated:
        growth = (bytes_for(MILLION) - bytes_for(MILLION // 2)) / (MILLION // 2)
        assert 0.99 * per_token < growth < 1.06 * per_token
        assert bytes_for(MILLION) < 9 * GIB
    assert layout.max_pages * layout.page_bytes > 256 * GIB  # slots of 32 bits reach that far

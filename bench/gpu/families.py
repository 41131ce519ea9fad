"""One stream from the newer families, as a share of what the memory's bandwidth allows."""

import tempfile
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING

from aioinfer.loader.model_config import read_spec, with_quantization
from aioinfer.models.network import ModelSpec
from aioinfer.models.registry import manifest_of
from bench.gpu.ceilings import measure_ceilings
from bench.gpu.formats import one_stream
from bench.gpu.parts import Options
from bench.models import TOY, save_checkpoint
from bench.report import Row

_QWEN = {
    "vocab_size": 248_320,
    "max_position_embeddings": 262_144,
    "dtype": "bfloat16",
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
CONFIGS: dict[str, dict[str, Any]] = {
    "Qwen3.5-27B": _QWEN
    | {"model_type": "qwen3_5_text", "num_hidden_layers": 64, "hidden_size": 5120}
    | {"num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48}
    | {"intermediate_size": 17_408},
    "Qwen3.6-35B-A3B": _QWEN
    | {"model_type": "qwen3_5_moe_text", "num_hidden_layers": 40, "hidden_size": 2048}
    | {"num_attention_heads": 16, "num_key_value_heads": 2, "linear_num_value_heads": 32}
    | {"num_experts": 256, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    # With 64 of its 512 experts and a small table of n-grams, so that it fits one card. A token
    # reads as many bytes as in the whole model.
    "Qwen3.8-Flash-Next": _QWEN
    | {"model_type": "qwen4_exp_text", "num_hidden_layers": 48, "hidden_size": 2560}
    | {"num_attention_heads": 24, "num_key_value_heads": 2, "linear_num_value_heads": 48}
    | {"num_experts": 64, "num_experts_per_tok": 10, "output_gate_type": "sigmoid"}
    | {"moe_intermediate_size": 640, "shared_expert_intermediate_size": 640}
    | {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128}
    | {"indexer_budget": 2048, "indexer_compress_ratio": 4}
    | {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.25}}
    | {"ple_layer_ids": [2], "ngram_vocab_size_base": 100_000, "eos_token_id": 0},
    # transformers' defaults are the published sizes. Fewer layers and experts fit one card.
    "GLM-5.3-Flash": {"model_type": "glm5_next", "num_hidden_layers": 20, "hidden_size": 4096}
    | {"vocab_size": 154_880, "dtype": "bfloat16", "num_attention_heads": 64, "index_kpool": 4}
    | {"n_routed_experts": 16, "num_experts_per_tok": 8, "intermediate_size": 12_288},
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "hidden_size": 2880}
    | {"vocab_size": 201_088, "dtype": "bfloat16", "sliding_window": 128}
    | {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64}
    | {"num_local_experts": 32, "num_experts_per_tok": 4, "intermediate_size": 2880}
    | {"quantization_config": {"quant_method": "mxfp4"}},
    # The first 8 of its 43 layers, which fit one card.
    "DeepSeek-V4-Flash": {"model_type": "deepseek_v4", "num_hidden_layers": 8, "hidden_size": 4096}
    | {"vocab_size": 129_280, "dtype": "bfloat16", "compress_ratios": [0, 0, *[4, 128] * 3]}
    | {"num_attention_heads": 64, "head_dim": 512, "sliding_window": 128}
    | {"q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024}
    | {"n_routed_experts": 256, "num_experts_per_tok": 6, "moe_intermediate_size": 2048}
    | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
}
_TOY_SIZES: dict[str, Any] = {
    "vocab_size": TOY.vocab_size,
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_head_dim": 8,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "n_routed_experts": 16,
    "o_lora_rank": 16,
    "dtype": "float32",
}


def run(options: Options) -> Iterator[Row]:
    rows = {}
    for name, config in known_configs().items():
        config = config | _TOY_SIZES if options.toy else config
        with tempfile.TemporaryDirectory() as folder:
            save_checkpoint(Path(folder), config)
            row = one_stream(options, name, folder, config["vocab_size"])
        rows[name] = row, bytes_for_a_token(config)
    ceiling = measure_ceilings(options).bytes_per_s  # last, since it takes the card's memory
    for row, size in rows.values():
        if not row.problem:
            seconds = row.figures["per_token_p50_ms"] / 1000
            row.figures.update(read_gb=size / 1e9, ceiling_percent=100 * size / ceiling / seconds)
        yield row


def known_configs() -> dict[str, dict[str, Any]]:
    """`CONFIGS`, without the families that the installed transformers lacks."""
    return {name: each for name, each in CONFIGS.items() if each["model_type"] in CONFIG_MAPPING}


def spec_of(config: dict[str, Any]) -> ModelSpec:
    return with_quantization(read_spec(config, "The config"), config, None, "The config")


def bytes_for_a_token(config: dict[str, Any]) -> int:
    """The weights' bytes, without the embeddings and the experts that the token does not choose."""
    total, chosen = 0.0, config.get("num_experts_per_tok", 0)
    for name, tensor in manifest_of(spec_of(config)).tensors.items():
        shape = tensor.shapes[0]
        size = prod(shape) * (1 if tensor.dtypes[0] in ("U8", "F8_E4M3") else 2)
        if ".experts." in name:  # expert 0 stands for each, unless they are stacked
            total += size * chosen / (1 if ".experts.0." in name else shape[0])
        elif not any(table in name for table in ("embed_tokens", "ngram_embedding", "tid2eid")):
            total += size
    return round(total)

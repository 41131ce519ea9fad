"""Serves each of transformers' causal language models at a tiny size, through its own layers.

    python -m tests.models.survey [--dtype bfloat16] [MODEL_TYPE...]

Each is right, refused, or silently wrong, which fails the run. Windows and chunks are longer than
the prompts of the check at start, and shorter than those that are served here.
"""

import argparse
import logging
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils.logging import disable_progress_bar

from aioinfer.errors import ConfigError
from tests import reference
from tests.models.test_parity import Rig, random_prompts

LAYERS = 4
_SIZES = {
    64: "hidden_size n_embd d_model dim embed_dim emb_dim word_embed_proj_dim embedding_size",
    96: "intermediate_size ffn_dim n_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size d_ff "
    "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size q_lora_rank kv_lora_rank moe_shared_expert_intermediate_size",
    16: "head_dim kv_channels v_head_dim global_head_dim swa_head_dim hidden_size_per_layer_input",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim num_experts num_local_experts "
    "n_routed_experts moe_num_experts zero_expert_num",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads "
    "encoder_attention_heads num_hidden_layers n_layer n_layers num_layers decoder_layers "
    "encoder_layers",
    2: "num_key_value_heads num_kv_heads num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group n_shared_experts first_k_dense_replace",
    0: "num_kv_shared_layers",
    300: "vocab_size vocab_size_per_layer_input",
    512: "max_position_embeddings n_positions max_seq_len",
}
_NEVER_NONE = "head_dim num_key_value_heads num_experts_per_tok n_routed_experts n_shared_experts"
_DERIVED = ("moe_layers", "qk_head_dim", "per_layer_config", "d_head")
_REACHES = "sliding_window attention_chunk_size floor_scale index_topk window_size"


def shrunk(settings, reach):
    """A config.json with small sizes and the same switches."""
    sizes = {name: size for size, names in _SIZES.items() for name in names.split()}
    sizes |= dict.fromkeys(_REACHES.split(), reach)
    layers = settings.get("num_hidden_layers")
    small = {}
    for name, value in settings.items():
        if name in _DERIVED:
            continue
        if isinstance(value, dict) and name.endswith("_config"):
            value = shrunk(value, reach)
        elif isinstance(value, list) and len(value) == layers:  # keep each kind of layer
            kinds = [each for index, each in enumerate(value) if each not in value[:index]]
            value = [sizes.get(name, each) for each in (kinds * LAYERS)[:LAYERS]]
        elif name.endswith(("token_id", "token_index")) and value is not None:
            value = 299
        elif (type(value) is int and value > 0) or name in _NEVER_NONE.split():
            value = sizes.get(name, value)
        small[name] = value
    if "kv_lora_rank" in small:
        small["num_key_value_heads"] = small["num_attention_heads"]
        small |= {"head_dim": 8} if "head_dim" in small else {}
    return small


def make(folder, settings, kind=AutoModelForCausalLM):
    config = CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    with torch.device("meta"):
        if (size := kind.from_config(config).num_parameters()) > 30e6:
            raise MemoryError(f"{size:,} parameters")
    torch.manual_seed(0)
    model = kind.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape)
            weight.copy_(1 + 0.3 * noise if "norm" in name.lower() else 0.15 * noise)
    model.save_pretrained(folder)
    return model


def verdict(folder, model, dtype="float32"):
    """In 16 bits, it says only whether the check at start refuses."""
    flags = {"block_size": 16, "max_num_batched_tokens": 50, "kernels": "torch", "dtype": dtype}
    try:
        rig = Rig(folder, model_impl="transformers", kv_cache_memory_bytes=1 << 23, **flags)
    except ConfigError as error:
        return "refused", str(error).partition("transformers")[2].partition(": ")[2]
    if dtype != "float32":
        return "accepted", ""
    errors = []
    for sequence, found in rig.run(random_prompts(110, 3, 45), 3).items():
        wanted = reference.logprobs(model, list(sequence.tokens))[sequence.prompt_length - 1 : -1]
        errors.append(((found - wanted).norm(dim=1) / (wanted.std(1) * 300**0.5)).max())
    return ("right" if max(errors) < 1e-4 else "WRONG"), f"{max(errors):.1e}"


def survey(model_type, dtype):
    with tempfile.TemporaryDirectory() as folder:
        try:
            settings = shrunk(CONFIG_MAPPING[model_type]().to_dict(), reach=40)
            settings |= {"is_decoder": True} if "is_decoder" in settings else {}
            model = make(folder, settings)
            reference.logprobs(model, [*range(120)])
        except Exception as error:
            return "not built", f"{type(error).__name__}: {error}"
        try:
            return verdict(Path(folder), model, dtype)
        except Exception as error:
            return "CRASHED", f"{type(error).__name__}: {error}"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("types", nargs="*", default=MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    options, counts = parser.parse_args(), Counter()
    warnings.simplefilter("ignore")
    disable_progress_bar()
    logging.disable(logging.WARNING)
    for model_type in options.types:
        outcome, detail = survey(model_type, options.dtype)
        counts[outcome] += 1
        print(f"{model_type:28}{outcome:10}{' '.join(detail.split())[:170]}", flush=True)
    print(dict(counts))
    raise SystemExit(bool(counts["WRONG"] or counts["CRASHED"]))


if __name__ == "__main__":
    main()

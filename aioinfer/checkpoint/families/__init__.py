"""The architectures that are served. Most are a row that says how they differ from Llama."""

from aioinfer.checkpoint.families.bert import Bert
from aioinfer.checkpoint.families.family import Family, Head, UnsupportedError
from aioinfer.checkpoint.families.gemma import Gemma, Gemma3WithVision
from aioinfer.checkpoint.families.gpt2 import Gpt2
from aioinfer.checkpoint.families.llama import Experts, Llama
from aioinfer.checkpoint.spec import Naming

__all__ = ["BACKBONE_PREFIXES", "FAMILIES", "Family", "Head", "UnsupportedError", "without_prefix"]

_MIXTRAL = {"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_PHI = dict.fromkeys(["q_proj", "k_proj", "v_proj"], "qkv_proj")
_PHI |= dict.fromkeys(["gate_proj", "up_proj"], "gate_up_proj")

FAMILIES: tuple[Family, ...] = (
    Llama("Llama", "llama", attention_bias="attention_bias", mlp_bias="mlp_bias"),
    Llama("Mistral", "mistral", sliding_window=True),
    Llama("Qwen2", "qwen2", qkv_bias=True, sliding_window=True),
    Llama("Qwen3", "qwen3", attention_bias="attention_bias", qk_norm=True, sliding_window=True),
    Llama("Phi3", "phi3", sliding_window=True, partial_rope=True, naming=Naming(_PHI)),
    Llama(
        "SmolLM3",
        "smollm3",
        attention_bias="attention_bias",
        mlp_bias="mlp_bias",
        sliding_window=True,
        rope_layers="no_rope_layers",  # which, despite its name, has a 1 for a layer with RoPE
    ),
    Llama(
        "Mixtral",
        "mixtral",
        sliding_window=True,
        experts=Experts("num_local_experts", size="intermediate_size", renormalize=True),
        naming=Naming(_MIXTRAL),
    ),
    Llama(
        "Qwen2Moe",
        "qwen2_moe",
        qkv_bias="qkv_bias",
        sliding_window=True,
        experts=Experts(shared_size="shared_expert_intermediate_size", interleaved=True),
    ),
    Llama(
        "Qwen3Moe",
        "qwen3_moe",
        attention_bias="attention_bias",
        qk_norm=True,
        sliding_window=True,
        experts=Experts(interleaved=True),
    ),
    Gemma("Gemma2", "gemma2", soft_cap="attn_logit_softcapping"),
    Gemma("Gemma3Text", "gemma3_text", generator="Gemma3ForCausalLM", qk_norm=True),
    Gemma3WithVision("Gemma3", "gemma3", generator="Gemma3ForConditionalGeneration", qk_norm=True),
    Gpt2("GPT2", "gpt2", generator="GPT2LMHeadModel"),
    Bert("Bert", "bert"),
    Bert("Roberta", "roberta", counts_from_padding=True),
    Bert("XLMRoberta", "xlm-roberta", counts_from_padding=True),
)

BACKBONE_PREFIXES = (
    "model.language_model.",
    "language_model.model.",
    "language_model.",
    "model.",
    "transformer.",
    "bert.",
    "roberta.",
)
"""What a model with a head or a vision tower puts before the names of its backbone's tensors."""


def without_prefix(key: str) -> str:
    return key.removeprefix(next(filter(key.startswith, BACKBONE_PREFIXES), ""))

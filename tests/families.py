"""One line for each family and each switch that it has: its model_type, and its settings."""

from transformers import CONFIG_MAPPING


def installed(table):
    """A table's lines whose model_type this version of transformers has."""
    return {name: line for name, line in table.items() if line[0] in CONFIG_MAPPING}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


SHORT = {"original_max_position_embeddings": 32}
WINDOW = {"sliding_window": 8}
UNPADDED = {"pad_token_id": None}
SPARSE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
GEMMA3 = WINDOW | {
    "query_pre_attn_scalar": 24,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 8.0},
    },
}
GEMMA4 = WINDOW | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 32,
    "final_logit_softcapping": 30.0,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 259,
}
DEEPSEEK_MOE = {
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
}
LATENT = DEEPSEEK_MOE | {
    "rms_norm_eps": 1e-6,  # which transformers gives the latents' norms whatever the config says
    "num_key_value_heads": 4,
    "head_dim": 8,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
}
DEEPSEEK = (
    LATENT
    | {"n_group": 4, "topk_group": 2}
    | rope("yarn", factor=16.0, mscale=1.0, mscale_all_dim=1.0, **SHORT)
)
# Enough heads that no key scores 0 with all of them: ties may be broken either way.
INDEXER = {"index_n_heads": 32, "index_head_dim": 16, "index_topk": 12}
LAGUNA = (
    SPARSE
    | WINDOW
    | {"shared_expert_intermediate_size": 40, "moe_routed_scaling_factor": 2.5}
    | {"num_hidden_layers": 3, "num_attention_heads_per_layer": [4, 6, 6], "gating": "per-head"}
    | {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"]}
    | {
        "rope_parameters": {
            "full_attention": {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 16.0}
            | {"attention_factor": 1.3, "partial_rotary_factor": 0.5, **SHORT},
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            **SHORT,
        }
    }
)
GEMMA4_UNIFIED = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
FAMILIES = {
    "llama2": ("llama", {"num_key_value_heads": 4}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": (
        "llama",
        {"tie_word_embeddings": True}
        | rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORT),
    ),
    "llama-linear": ("llama", rope("linear", factor=4.0)),
    "mistral": ("mistral", {"sliding_window": 8, "head_dim": 24}),
    "qwen2": ("qwen2", {"sliding_window": 8, "use_sliding_window": False}),
    "qwen2-window": (
        "qwen2",
        {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 1},
    ),
    "qwen2-yarn": ("qwen2", rope("yarn", factor=16.0, **SHORT)),
    "qwen3": ("qwen3", {"head_dim": 32, "num_key_value_heads": 1}),
    "phi3": ("phi3", WINDOW | UNPADDED),
    "phi4-partial": ("phi3", UNPADDED | {"partial_rotary_factor": 0.75}),
    "smollm3": ("smollm3", UNPADDED | {"no_rope_layers": [1, 0]}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "intermediate_size": 40}),
    "qwen2-moe": ("qwen2_moe", SPARSE | {"shared_expert_intermediate_size": 40}),
    "qwen3-moe": ("qwen3_moe", SPARSE | {"norm_topk_prob": True, "mlp_only_layers": [0]}),
    "gemma2": ("gemma2", WINDOW | {"query_pre_attn_scalar": 4, "attn_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", GEMMA3),
    "gpt-oss": (
        "gpt_oss",
        WINDOW
        | {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 40}
        | rope("yarn", factor=16.0, beta_fast=32.0, beta_slow=1.0, truncate=False, **SHORT),
    ),
    "ministral": ("ministral", WINDOW | {"layer_types": ["full_attention", "sliding_attention"]}),
    "ministral3": (
        "ministral3",
        rope(
            "yarn", factor=16.0, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.5, **SHORT
        ),
    ),
    "minimax": (
        "minimax_m2",
        {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 40}
        | rope("default", partial_rotary_factor=0.5),
    ),
    "gemma4-moe": (
        "gemma4_text",
        GEMMA4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 24},
    ),
    "gemma4-small": (
        "gemma4_text",
        GEMMA4
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 16},
    ),
    "gemma4-unified": ("gemma4_unified_text", GEMMA4_UNIFIED),
    "laguna": ("laguna", LAGUNA),
    "deepseek-v3": ("deepseek_v3", DEEPSEEK),
    "deepseek-v3.2": ("deepseek_v32", DEEPSEEK | INDEXER),
    "glm4.5": (
        "glm4_moe",
        DEEPSEEK_MOE
        | {"attention_bias": True, "use_qk_norm": True}
        | rope("default", partial_rotary_factor=0.5),
    ),
    "glm4.7-flash": ("glm4_moe_lite", LATENT),
    "glm5": (
        "glm_moe_dsa",
        LATENT
        | INDEXER
        | {"num_hidden_layers": 4, "indexer_types": ["full", "shared", "shared", "full"]},
    ),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
}
FAMILIES = installed(FAMILIES)

"""Tiny models with recurrent layers. They have the published switches, and states that last."""

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoint.folders import edit_json
from tests.families import installed
from tests.tiny import make_checkpoint

QWEN = {
    "num_hidden_layers": 4,  # of which only the last has attention
    "max_position_embeddings": 1024,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
ROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
QWEN3_5 = QWEN | {
    "attn_output_gate": True,
    "head_dim": 32,
    "rope_parameters": ROPE | {"mrope_interleaved": True, "mrope_section": [2, 1, 1]},
}
SPARSE = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
NEMOTRON = {
    "max_position_embeddings": 1024,
    "mamba_num_heads": 4,
    "mamba_head_dim": 8,
    "n_groups": 2,
    "ssm_state_size": 16,
    "chunk_size": 8,
    "use_conv_bias": True,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 48,
    "routed_scaling_factor": 2.5,
}
LFM2 = {
    "num_hidden_layers": 4,
    "max_position_embeddings": 1024,
    "pad_token_id": None,
    "layer_types": ["conv", "conv", "full_attention", "conv"],
}
LFM3 = LFM2 | {
    "layer_types": ["conv", "sliding_attention", "conv", "full_attention"],
    "sliding_window": 8,
}
HYBRIDS = {
    "qwen3.5": ("qwen3_5_text", QWEN3_5),
    "qwen3.8-moe": ("qwen3_5_moe_text", QWEN3_5 | SPARSE | {"output_gate_type": "swish"}),
    "qwen3-next": ("qwen3_next", QWEN | SPARSE | {"rope_parameters": ROPE, "norm_topk_prob": True}),
    "nemotron-3": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "MEM*E"}),
    "lfm2": ("lfm2", LFM2 | {"block_ff_dim": 130, "block_multiple_of": 32}),
    "lfm3": ("lfm3", LFM3),
}
ODD_HYBRIDS = {
    "qwen3.5-odd": (
        "qwen3_5_text",
        QWEN3_5
        | {"linear_num_key_heads": 3, "linear_num_value_heads": 9, "linear_conv_kernel_dim": 2}
        | {"attention_bias": True, "tie_word_embeddings": True},
    ),
    "qwen3-next-odd": (
        "qwen3_next",
        HYBRIDS["qwen3-next"][1]
        | {"linear_num_key_heads": 1, "linear_num_value_heads": 3}
        | {"mlp_only_layers": [1], "norm_topk_prob": False},
    ),
    "nemotron-odd": (
        "nemotron_h",
        NEMOTRON
        | {"hybrid_override_pattern": "M-*E", "mamba_num_heads": 6, "n_groups": 3}
        | {"use_bias": True, "mlp_bias": True, "use_conv_bias": False, "moe_latent_size": 24}
        | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2},
    ),
    "lfm2-moe": (
        "lfm2_moe",
        LFM2 | SPARSE | {"num_dense_layers": 1, "conv_bias": True, "routed_scaling_factor": 1.5},
    ),
    "lfm3-odd": ("lfm3", LFM3 | {"use_sandwich_norm": False, "use_attention_gate": False}),
}
"""The other switches, and heads that two ranks cannot share evenly."""
HYBRIDS = installed(HYBRIDS)
ODD_HYBRIDS = installed(ODD_HYBRIDS)

_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}
_WHOLE = ("embed", "lm_head", "in_proj_a", "in_proj_b", "gate.", "conv1d", "conv.conv")


def make_hybrid(folder, name, **overrides):
    family, settings = (HYBRIDS | ODD_HYBRIDS)[name]
    model = make_checkpoint(folder, family, **settings | overrides)
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            if key.endswith("A_log"):  # Heads remember from a few tokens to a few hundred.
                tensor -= torch.linspace(1, 6, len(tensor))
            if family.startswith("qwen") and "norm" in key and "linear_attn" not in key:
                tensor -= 1  # which the norm adds again
            if key.endswith(("e_score_correction_bias", "expert_bias")):
                tensor.copy_(torch.linspace(-0.2, 0.2, len(tensor)))
    model.save_pretrained(folder)
    return model


def make_multimodal(folder, name):
    """As Qwen publishes it: with a vision tower, an MTP head and stacked experts."""
    text = make_hybrid(folder, name)
    kind = type(text).__name__.removesuffix("ForCausalLM")
    config = getattr(transformers, f"{kind}Config")(text_config=text.config, vision_config=_VISION)
    model = getattr(transformers, f"{kind}ForConditionalGeneration")(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    save_file(
        model.state_dict() | {"mtp.fc.weight": torch.ones(2, 2)}, folder / "model.safetensors"
    )
    return model


def make_fp8(folder, name, block=16):
    """As Qwen publishes it, with smaller blocks. Return the model of its dequantized weights."""
    make_hybrid(folder, name)
    path, whole = folder / "model.safetensors", []
    dense = {key: tensor.clone() for key, tensor in load_file(path).items()}
    stored = dict(dense)
    for key, weight in dense.items():
        if weight.dim() == 1:
            continue
        if any(word in key for word in _WHOLE):
            whole.append(key.removesuffix(".weight"))
            continue
        peaks = torch.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]
        stored[f"{key}_scale_inv"] = scales = peaks / 448
        scales = torch.kron(scales, torch.ones(block, block))[: len(weight), : weight.shape[1]]
        stored[key] = (weight / scales).to(torch.float8_e4m3fn)
        weight.copy_(stored[key].float() * scales)
    (folder / "dense").mkdir()
    (folder / "dense/config.json").write_bytes((folder / "config.json").read_bytes())
    save_file(dense, folder / "dense/model.safetensors")
    save_file(stored, path)
    quantization = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [block, block],
        "modules_to_not_convert": whole,
    }
    edit_json(folder / "config.json", quantization_config=quantization)
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "dense")

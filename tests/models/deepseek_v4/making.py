"""A tiny DeepSeek V4 in the publisher's layout, and the same weights in transformers' model."""

import json
import re

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from tests.tiny import BOS, EOS, VOCAB_SIZE, byte_tokenizer

SWITCHES = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "torch_dtype": "bfloat16",
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "n_shared_experts": 1,
    "num_key_value_heads": 1,
    "num_nextn_predict_layers": 1,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
    "swiglu_limit": 10.0,
    "rope_theta": 10_000,
    "compress_rope_theta": 160_000,
}
TINY = SWITCHES | {
    "torch_dtype": "float32",
    "vocab_size": VOCAB_SIZE,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "num_hash_layers": 3,
    "compress_ratios": [0, 4, 128, 4, 0],
    "compress_rate_hca": 8,
    "sliding_window": 6,
    "num_attention_heads": 4,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 16,
    "index_n_heads": 32,  # so that no score is 0, at which all ReLUs would tie
    "index_head_dim": 16,
    "index_topk": 3,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "max_position_embeddings": 512,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 32},
}
_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [16, 16]}
_NVIDIA = {
    "quant_algo": "MIXED_PRECISION",
    "moe_quant_algo": "NVFP4",
    "ignore": ["*.attn.*", "*.ffn.shared_experts.*", "head", "mtp.*"],
    "quantized_layers": {
        f"layers.{index}.ffn.experts": {"quant_algo": "NVFP4", "group_size": 16}
        for index in range(4)
    },
}
QUANTIZED = {
    "fp4": {"expert_dtype": "fp4", "quantization_config": _FP8},
    "fp4-unstated": {"quantization_config": _FP8},
    "fp8": {"expert_dtype": "fp8", "quantization_config": _FP8},
    "nvfp4": {"expert_dtype": "fp4", "quantization_config": _FP8 | _NVIDIA},
}

# From transformers' names to the publisher's, in order.
_PUBLISHED = {
    "model.": "",
    "embed_tokens": "embed",
    "lm_head": "head",
    "hc_head.hc_": "hc_head_",
    "attn_hc.": "hc_attn_",
    "ffn_hc.": "hc_ffn_",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "compressor.indexer.scorer": "indexer",
    "compressor.indexer.q_b_proj": "indexer.wq_b",
    "compressor.indexer.weights_proj": "indexer.weights_proj",
    "compressor.indexer": "indexer.compressor",
    "compressor.kv_norm": "compressor.norm",
    "compressor.gate_proj": "compressor.wgate",
    "position_bias": "ape",
    "q_a_norm": "q_norm",
    "sinks": "attn_sink",
    **{f"{name}_proj": f"w{name}" for name in ("q_a", "q_b", "kv", "o_a", "o_b")},
    "self_attn": "attn",
    "mlp": "ffn",
    "e_score_correction_bias": "bias",
    "shared_experts.gate_proj": "shared_experts.w1",
    "shared_experts.down_proj": "shared_experts.w2",
    "shared_experts.up_proj": "shared_experts.w3",
}
_IN_FP8 = re.compile(r"(attn\.(wq_a|wkv|wo_[ab])|wq_b|\.w[123]|[eh]_proj)\.weight")
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@torch.no_grad()
def make(folder, quantized=None, **changes):
    """Return transformers' model, with the MTP module's reference as its `mtp_logits`."""
    if "deepseek_v4" not in CONFIG_MAPPING:
        pytest.skip("this transformers has no DeepSeek V4")
    settings = TINY | changes
    generator = torch.Generator().manual_seed(0)
    model = _random_model(settings, generator)
    mtp = _Mtp(model, settings, generator)
    tensors = _published(model) | mtp.tensors
    if quantized:
        for name in list(filter(_IN_FP8.search, tensors)):
            tensors |= _quantize_in_place(name, tensors[name], quantized, generator)
    folder.mkdir(parents=True, exist_ok=True)
    stored = {name: tensor.clone() for name, tensor in tensors.items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(settings | QUANTIZED.get(quantized, {})))
    byte_tokenizer().save_pretrained(folder)
    model.mtp_logits = mtp.logits
    return model


def _random_model(settings, generator):
    config = CONFIG_MAPPING["deepseek_v4"].from_dict(json.loads(json.dumps(settings)))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").float().eval()
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("tid2eid"):
            experts = torch.rand(len(tensor), config.n_routed_experts, generator=generator)
            tensor.copy_(experts.argsort(1)[:, : tensor.shape[1]])
        elif "norm" in name:
            tensor.copy_(1 + 0.3 * noise)
        elif tensor.ndim == 1 or name.endswith(("position_bias", "embed_tokens.weight")):
            tensor.copy_(noise)
        else:  # The MLPs' units are large enough to be clamped.
            gain = 6 if re.search(r"experts.*(gate|up)_proj", name) else 1
            tensor.copy_(noise * (0.05 if "down_proj" in name else gain) / tensor.shape[-1] ** 0.5)
    return model


def _published(model):
    """Views of the model's tensors, under the publisher's names."""
    tensors = {}
    for name, tensor in model.state_dict().items():
        for theirs, published in _PUBLISHED.items():
            name = name.replace(theirs, published)
        experts, _, stack = name.rpartition(".")
        if parts := {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}.get(stack):
            for expert, matrices in enumerate(tensor):
                for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                    tensors[f"{experts}.{expert}.{part}.weight"] = matrix
        else:
            tensors[name] = tensor
    return tensors


def _quantize_in_place(name, weight, quantized, generator):
    """Return a matrix's stored tensors, and give `weight` the values that they stand for."""
    module = name.removesuffix(".weight")
    if ".experts." not in name or quantized == "fp8":
        scales = (F.max_pool2d(weight.abs()[None], 16)[0] / 448).log2().ceil().exp2()
        each = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
        values = (weight / each).to(torch.float8_e4m3fn)
        weight.copy_(values.float() * each)
        stored = scales if quantized == "fp8" else scales.to(torch.float8_e8m0fnu)
        return {name: values, f"{module}.scale": stored}
    is_nvfp4 = quantized == "nvfp4" and not name.startswith("mtp")
    group = 16 if is_nvfp4 else 32
    unit = (weight.std() / 4).log2().round().exp2()
    codes = torch.randint(16, weight.shape, generator=generator)
    scales = 2.0 ** torch.randint(2, (len(weight), weight.shape[1] // group), generator=generator)
    weight.copy_(_E2M1[codes] * scales.repeat_interleave(group, 1) * unit)
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8)
    if not is_nvfp4:
        exponents = (scales * unit).to(torch.float8_e8m0fnu)
        return {name: packed.view(torch.int8), f"{module}.scale": exponents}
    return {
        name: packed,
        f"{module}.weight_scale": scales.to(torch.float8_e4m3fn),
        f"{module}.weight_scale_2": unit,
        f"{module}.input_scale": torch.tensor(0.01),
    }


class _Mtp:
    """transformers has no MTP module for V4, so this is a model of one layer with other inputs."""

    def __init__(self, target, settings, generator):
        one_layer = {"num_hidden_layers": 1, "num_hash_layers": 0, "compress_ratios": [0]}
        self._target = target
        self._model = _random_model(settings | one_layer, generator)
        self.tensors = {
            f"mtp.0.{name.removeprefix('layers.0.')}": tensor
            for name, tensor in _published(self._model).items()
            if name not in ("embed.weight", "head.weight")
        }
        size = settings["hidden_size"]
        for kind in "eh":
            noise = torch.randn(size + 1, size, generator=generator)
            self.tensors[f"mtp.0.{kind}norm.weight"] = 1 + 0.3 * noise[0]
            self.tensors[f"mtp.0.{kind}_proj.weight"] = noise[1:] * size**-0.5

    @torch.no_grad()
    def logits(self, tokens, drafts):
        streams, _ = _last_streams(self._target, tokens[:-1])
        for count in range(len(drafts)):
            ids = tokens[1:] + drafts[:count]
            embeddings = self._target.model.embed_tokens(torch.tensor([ids]))
            inputs = self._project("h", streams) + self._project("e", embeddings)[:, :, None]
            first_layer = self._model.model.layers[0]
            with first_layer.register_forward_pre_hook(lambda _, args, x=inputs: (x, *args[1:])):
                own, hidden = _last_streams(self._model, ids)
            streams = torch.cat([streams, own[:, -1:]], 1)
        return self._target.lm_head(hidden[0, -len(drafts) :])

    def _project(self, kind, x):
        normed = F.rms_norm(x, x.shape[-1:], self.tensors[f"mtp.0.{kind}norm.weight"], 1e-6)
        return F.linear(normed, self.tensors[f"mtp.0.{kind}_proj.weight"])


def _last_streams(model, tokens):
    """The streams after the last layer, and the final hidden states."""
    seen = []
    with model.model.hc_head.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        hidden = model.model(torch.tensor([tokens])).last_hidden_state
    return seen[0], hidden

"""A tiny GLM-5.3-Flash: the published config's keys and switches, and the publisher's names."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.multimodal.making import END, IMAGE, START, TEXT, TOKENS, template
from tests.tiny import byte_tokenizer

needs_glm5_next = pytest.mark.skipif(
    "glm5_next" not in transformers.CONFIG_MAPPING, reason="this transformers lacks glm5_next"
)

DEPTH = 4
LANGUAGE = TEXT | {
    "model_type": "glm5_next_text",
    "num_hidden_layers": DEPTH,
    "num_nextn_predict_layers": 1,
    "layer_types": ["linear_attention", "deepseek_sparse_attention"] * 2,
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    "indexer_types": ["full"] * DEPTH,
    "linear_attn_config": {
        "num_heads": 4,
        "head_dim": 16,
        "gate_lower_bound": -5.0,
        "short_conv_kernel_size": 4,
    },
    "num_key_value_heads": 4,
    "head_dim": 0,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 0,
    "v_head_dim": 16,
    "mla_use_nope": True,
    "index_n_heads": 32,  # so many that no two pools score 0, which would be a tie
    "index_head_dim": 16,
    "index_topk": 12,
    "index_kpool": 4,
    "index_kpool_compress": True,
    "index_kpool_always_select_tail": True,
    "mhc": True,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "swiglu_limit": 2.0,
}
CONFIG = {
    "architectures": ["Glm5NextForConditionalGeneration"],
    "model_type": "glm5_next",
    "text_config": LANGUAGE,
    "vision_config": {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_heads": 2,
        "patch_size": 4,
        "out_hidden_size": 64,
        "projection_intermediate_size": 48,
    },
    "image_token_id": IMAGE,
    "image_start_token_id": START,
    "image_end_token_id": END,
}
MTP = f"model.language_model.layers.{DEPTH}."


class TinyGlm:
    def __init__(self, folder):
        self.folder = folder
        config = transformers.Glm5NextConfig.from_dict(json.loads(json.dumps(CONFIG)))
        config._attn_implementation = "eager"
        self.model = transformers.Glm5NextForConditionalGeneration(config).eval()
        self.mtp = _Mtp(config.text_config).eval()
        generator = torch.Generator().manual_seed(0)
        for module in self.model, self.mtp:
            for key, weight in module.requires_grad_(False).state_dict().items():
                noise = torch.randn(weight.shape, generator=generator)
                weight.copy_(1 + 0.3 * noise if re.search("norm|scale", key) else 0.2 * noise)
                if key.endswith("dt_bias"):  # Channels remember from one token to hundreds.
                    weight.copy_(2 * noise - 4)
        folder.mkdir(exist_ok=True)
        self.save(self.tensors())

        self.processor = transformers.Glm5NextImageProcessorPil(
            patch_size=4, min_image_tokens=4, max_image_tokens=20
        )
        self.processor.save_pretrained(folder)
        tokenizer = byte_tokenizer()
        tokenizer.add_tokens(TOKENS, special_tokens=True)
        tokenizer.chat_template = template("<start><image><end>")
        tokenizer.save_pretrained(folder)

    def tensors(self):
        """Views of the weights, under the names that Z.ai stores them by."""
        stored = {}
        mtp = {MTP + key: tensor for key, tensor in self.mtp.state_dict().items()}
        for key, tensor in (self.model.state_dict() | mtp).items():
            key = re.sub(r"(attn|ffn)_hc\.", r"hc_\1_", key.replace("forget_gate.", ""))
            module, _, name = key.rpartition(".")
            if module.endswith(".conv1d"):
                for part, own in zip("qkv", tensor.chunk(3), strict=True):
                    stored[key.replace("conv1d", f"{part}_conv1d")] = own
            elif module.endswith(".experts"):
                parts = name.removesuffix("_proj").split("_")
                for expert, stacked in enumerate(tensor):
                    for part, own in zip(parts, stacked.chunk(len(parts)), strict=True):
                        stored[f"{module}.{expert}.{part}_proj.weight"] = own
            else:
                stored[key] = tensor
        return stored

    def save(self, tensors, **settings):
        copies = {key: tensor.clone() for key, tensor in tensors.items()}
        save_file(copies, self.folder / "model.safetensors", {"format": "pt"})
        (self.folder / "config.json").write_text(json.dumps(CONFIG | settings))

    def logprobs(self, tokens, images):
        inputs = self.processor(images, return_tensors="pt")
        return self.model(torch.tensor([tokens]), **inputs).logits[0].log_softmax(-1)

    def draft_logits(self, tokens, drafts):
        language_model = self.model.model.language_model
        hidden = language_model(torch.tensor([tokens[:-1]])).last_hidden_state
        for count in range(len(drafts)):
            embeddings = language_model.embed_tokens(torch.tensor([tokens[1:] + drafts[:count]]))
            hidden = torch.cat([hidden, self.mtp(embeddings, hidden)[:, -1:]], 1)
        return self.model.lm_head(hidden[0, -len(drafts) :])


class _Mtp(torch.nn.Module):
    """transformers has no MTP layer for this family. This one is vLLM's, of transformers' parts."""

    def __init__(self, config):
        super().__init__()
        modeling = transformers.models.glm5_next.modeling_glm5_next
        size = config.hidden_size
        for name in "enorm", "hnorm", "input_layernorm", "post_attention_layernorm":
            setattr(self, name, torch.nn.RMSNorm(size, config.rms_norm_eps))
        self.shared_head = torch.nn.ModuleDict(
            {"norm": torch.nn.RMSNorm(size, config.rms_norm_eps)}
        )
        self.eh_proj = torch.nn.Linear(2 * size, size, bias=False)
        self.self_attn = modeling.Glm5NextTextAttention(config, 1)
        self.mlp = modeling.Glm5NextTextMoE(config)

    def forward(self, embeddings, hidden):
        x = self.eh_proj(torch.cat([self.enorm(embeddings), self.hnorm(hidden)], -1))
        token_counts = torch.arange(x.shape[1] + 1)[None]
        x = x + self.self_attn(self.input_layernorm(x), token_counts)[0]
        return self.shared_head.norm(x + self.mlp(self.post_attention_layernorm(x)))

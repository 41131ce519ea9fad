"""Tiny MTP modules and EAGLE-3 drafters, under the names that their publishers use."""

import json
import re
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from tests.checkpoint.folders import edit_json
from tests.families import FAMILIES
from tests.models.hybrid.making import HYBRIDS, make_hybrid
from tests.tiny import make_checkpoint

MTP_FAMILIES = ["deepseek-v3", "deepseek-v3.2", "glm4.5", "glm5", "qwen3.5", "qwen3-next"]

STORED_EAGLES = Path(__file__).with_name("eagles")
EAGLES = ["llama", "original", "qwen3"]
EAGLE_PROMPT = list(range(3, 250, 13))
EAGLE_SIZES = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 8}

_NORMS = {
    False: ("enorm", "hnorm", "shared_head.norm"),
    True: ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"),
}


def make_mtp(folder, name):
    """Its layer is a donor's last, with the values rolled. Return the model's depth."""
    is_qwen = name in HYBRIDS
    if is_qwen:
        config = make_hybrid(folder, name).config
    else:
        config = make_checkpoint(folder, FAMILIES[name][0], **FAMILIES[name][1]).config
    depth, size, generator = config.num_hidden_layers, config.hidden_size, torch.Generator()
    tensors = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    donor = max(int(x[1]) for key in tensors if (x := re.search(r"(\d+)\.self_attn", key)))
    module = "mtp" if is_qwen else f"model.layers.{depth}"
    layer = "mtp.layers.0" if is_qwen else module
    for key in [key for key in tensors if key.startswith(f"model.layers.{donor}.")]:
        tensors[key.replace(f"model.layers.{donor}", layer)] = tensors[key].roll(1)
    for norm in _NORMS[is_qwen]:
        noise = 0.3 * torch.randn(size, generator=generator)
        tensors[f"{module}.{norm}.weight"] = noise + (not is_qwen)
    projection = 0.1 * torch.randn(size, 2 * size, generator=generator)
    tensors[f"{module}.{'fc' if is_qwen else 'eh_proj'}.weight"] = projection
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if not is_qwen:
        edit_json(folder / "config.json", num_nextn_predict_layers=1)
    return depth


class MtpReference:
    """transformers' module, read from the files by its own names, and run without a cache."""

    def __init__(self, folder):
        self.model = model = AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation="eager"
        )
        config = model.config
        config.num_mtp_layers, config.mtp_mlp_layer_types = 1, ["sparse"]
        kinds = getattr(config, "layer_types", None) or []
        config.mtp_layer_types = [kind for kind in kinds if kind != "linear_attention"][:1]
        depth = config.num_hidden_layers
        model._keys_to_ignore_on_load_unexpected = [r"^mtp.*", rf"model\.layers\.{depth}.*"]
        self.mtp = MtpModel.from_pretrained(model).eval()
        if config.model_type == "glm_moe_dsa":  # whose layers also return their indexer's choice
            self.mtp.layers[0].mtp_block.register_forward_hook(lambda *args: args[-1][0])

    @torch.no_grad()
    def logits(self, tokens, drafts):
        hidden = self.model.model(torch.tensor([tokens[:-1]])).last_hidden_state
        for count in range(len(drafts)):
            ids = torch.tensor([tokens[1:] + drafts[:count]])
            positions = torch.arange(1, ids.shape[1] + 1)[None]
            last = self.mtp.forward_layer(0, hidden, positions, None, input_ids=ids)[:, -1:]
            hidden = torch.cat([hidden, last], 1)
        return self.model.lm_head(hidden[0, -len(drafts) :])


def make_eagle_target(folder):
    return make_checkpoint(folder, num_hidden_layers=8, **EAGLE_SIZES)


def write_eagle(folder, name):
    """Return the logits of its three greedy drafts after the prompt and the target's token."""
    with safe_open(path := STORED_EAGLES / f"{name}.safetensors", "pt") as file:
        config, tensors = json.loads(file.metadata()["config"]), load_file(path)
    logits = tensors.pop("logits")
    if name == "original":
        config = config["transformer_layer_config"] | {"draft_vocab_size": len(tensors["d2t"])}
        tensors = {key.replace("layers.0", "midlayer"): x for key, x in tensors.items()}
        del tensors["embed_tokens.weight"]
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return logits

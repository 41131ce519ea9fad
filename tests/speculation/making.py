"""Tiny drafters of every kind, under the names that their publishers use."""

import copy
import json
import re
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from tests.checkpoint.folders import edit_json
from tests.families import FAMILIES
from tests.models.hybrid.making import HYBRIDS, make_hybrid
from tests.tiny import PAD, make_checkpoint

MTP_FAMILIES = ["deepseek-v3", "deepseek-v3.2", "glm4.5", "glm5", "qwen3.5", "qwen3-next"]

STORED_EAGLES = Path(__file__).with_name("eagles")
EAGLES = ["llama", "original", "qwen3"]
EAGLE_PROMPT = list(range(3, 250, 13))
EAGLE_SIZES = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 8}

STORED_BLOCKS = Path(__file__).with_name("blocks")
BLOCKS = ["dflash", "dflash2", "dspark", "dspark-gated", "dspark-rnn"]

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


def _read_stored(path):
    with safe_open(path, "pt") as file:
        config, tensors = json.loads(file.metadata()["config"]), load_file(path)
    return config, tensors, tensors.pop("logits")


def _write(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")


def write_eagle(folder, name):
    """Return the logits of its three greedy drafts after the prompt and the target's token."""
    config, tensors, logits = _read_stored(STORED_EAGLES / f"{name}.safetensors")
    if name == "original":
        config = config["transformer_layer_config"] | {"draft_vocab_size": len(tensors["d2t"])}
        tensors = {key.replace("layers.0", "midlayer"): x for key, x in tensors.items()}
        del tensors["embed_tokens.weight"]
    _write(folder, config, tensors)
    return logits


def write_block(folder, name, as_authors=False):
    """Return the logits of the greedy blocks after each of the target's first three tokens."""
    config, tensors, logits = _read_stored(STORED_BLOCKS / f"{name}.safetensors")
    if as_authors:
        own = ("mask_token_id", "markov_", "conv_", "selector_")
        nested = {key: value for key, value in config.items() if key.startswith(own)}
        nested["target_layer_ids"] = [x - 1 for x in config["aux_hidden_state_layer_ids"]]
        if config["sliding_window_non_causal"]:
            nested["causal"] = False
        config = config["transformer_layer_config"] | {
            "architectures": ["DSparkDraftModel" if "dspark" in name else "DFlashDraftModel"],
            "block_size": config["block_size"],
            "draft_vocab_size": config["draft_vocab_size"],
            "dflash_config": nested,
        }
    _write(folder, config, tensors)
    return logits


def _randomize(model):
    generator = torch.Generator().manual_seed(1)
    for name, weight in model.state_dict().items():
        if weight.is_floating_point():
            noise = torch.randn(weight.shape, generator=generator)
            weight.copy_(1 + 0.3 * noise if "norm" in name or "scalar" in name else 0.2 * noise)
        else:
            weight.copy_(torch.randperm(len(weight), generator=generator))
    return model.eval()


class WindowedBlocks:
    """transformers' DFlash drafter, with a window that the prompts outgrow, run without a cache."""

    def __init__(self, folder, target):
        config = AutoConfig.for_model(
            "muse_glimmer_assistant",
            hidden_size=target.config.get_text_config().hidden_size,
            intermediate_size=48,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=16,
            layer_types=["sliding_attention", "full_attention"],
            sliding_window=6,
            block_size=4,
            mask_token_id=PAD,
            target_layer_ids=[0, 2],
        )
        self._model = _randomize(AutoModel.from_config(config, attn_implementation="eager"))
        self._model.save_pretrained(folder)
        self._target = target

    @torch.no_grad()
    def logits(self, tokens, drafts):
        target = self._target
        states = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        positions = torch.arange(len(tokens) + 3)[None]
        is_near = (positions[0, -4:, None] - positions).abs() <= 6
        masks = {"sliding_attention": torch.where(is_near, 0, -torch.inf), "full_attention": None}
        hidden = self._model(
            noise_embeds=target.get_input_embeddings().weight[None, [tokens[-1], PAD, PAD, PAD]],
            context_hidden_states=torch.cat([states[1], states[3]], -1),
            position_ids=positions,
            attention_mask=masks,
            use_cache=False,
        ).last_hidden_state
        return target.lm_head(hidden[0, 1 : 1 + len(drafts)])


def make_gemma(folder, name):
    return make_checkpoint(folder, FAMILIES[name][0], **FAMILIES[name][1])


class Assistant:
    """transformers' Gemma 4 assistant, run as its own assisted generation runs it."""

    def __init__(self, folder, target, **settings):
        text = target.config.to_dict() | {
            "hidden_size": 24,
            "num_hidden_layers": 4,
            "num_kv_shared_layers": 4,
            "hidden_size_per_layer_input": 0,
            "vocab_size_per_layer_input": 0,
            "enable_moe_block": False,
            "use_double_wide_mlp": False,
        }
        config = AutoConfig.for_model(
            "gemma4_assistant",
            text_config=text,
            backbone_hidden_size=target.config.hidden_size,
            **settings,
        )
        model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        self._model = _randomize(model)
        self._model.save_pretrained(folder)
        self._target = target

    @torch.no_grad()
    def logits(self, tokens, drafts):
        target = self._target
        output = target.model(torch.tensor([tokens[:-1]]), return_shared_kv_states=True)
        shared = dict(output.shared_kv_states)
        window = target.config.sliding_window  # all that a decode's cache holds
        shared["sliding_attention"] = [x[:, :, -window:] for x in shared["sliding_attention"]]
        hidden, logits = output.last_hidden_state[:, -1:], []
        for token in [tokens[-1], *drafts[:-1]]:
            embedding = target.get_input_embeddings()(torch.tensor([[token]]))
            output = self._model(
                inputs_embeds=torch.cat([embedding, hidden], -1),
                position_ids=torch.tensor([[len(tokens) - 1]]),
                shared_kv_states=shared,
            )
            hidden = output.last_hidden_state
            logits.append(output.logits[0, 0])
        return torch.stack(logits)


class NemotronMtp:
    """transformers does not load the module, so its blocks are put together here."""

    def __init__(self, folder):
        self._model = model = make_hybrid(folder, "nemotron-3")
        size, eps = model.config.hidden_size, model.config.layer_norm_epsilon
        self._layers = attention, experts = copy.deepcopy(model.model.layers[-2:])
        attention.enorm, attention.hnorm, experts.final_layernorm = (
            torch.nn.RMSNorm(size, eps) for _ in range(3)
        )
        attention.eh_proj = torch.nn.Linear(2 * size, size, bias=False)
        _randomize(self._layers)
        tensors = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
        for key, weight in torch.nn.ModuleList([attention, experts]).state_dict().items():
            name, is_stacked, projection = key.partition("mixer.experts.")
            if not is_stacked:
                tensors[f"mtp.layers.{key}"] = weight
            for index, each in enumerate(weight if is_stacked else ()):
                tensors[f"mtp.layers.{name}{is_stacked}{index}.{projection}.weight"] = each.clone()
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        edit_json(
            folder / "config.json", num_nextn_predict_layers=1, mtp_hybrid_override_pattern="*E"
        )

    @torch.no_grad()
    def logits(self, tokens, drafts):
        attention, experts = self._layers
        hidden = self._model.model(torch.tensor([tokens[:-1]])).last_hidden_state
        for count in range(len(drafts)):
            embeddings = self._model.model.embeddings(torch.tensor([tokens[1:] + drafts[:count]]))
            x = torch.cat([attention.enorm(embeddings), attention.hnorm(hidden)], -1)
            causal = torch.full((1, 1, x.shape[1], x.shape[1]), -torch.inf).triu(1)
            x = experts(attention(attention.eh_proj(x), attention_mask=causal))
            hidden = torch.cat([hidden, experts.final_layernorm(x)[:, -1:]], 1)
        return self._model.lm_head(hidden[0, -len(drafts) :])

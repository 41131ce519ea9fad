"""Tiny Qwen4 models, in the publisher's layout.

Qwen3.8-Flash-Next has its published switches. No config of Qwen4 is at hand, so those two models
have transformers' defaults. A token attends to 8 tokens and its unfinished run.
"""

import pytest
import torch
import transformers

from tests.models.hybrid.making import QWEN3_5, SPARSE
from tests.tiny import make_checkpoint
from tests.weights.checkpoints import read, write


def require_qwen4():
    if "qwen4_moe" not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers has no Qwen4")


DENSE = {key: value for key, value in QWEN3_5.items() if key != "attn_output_gate"} | {
    "hc_count": 4,
    "hc_lowrank": 24,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 4,
}
NGRAMS = {
    "ple_layer_ids": [2],
    "ple_embed_dim": 64,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 200,
    "split_ngram_parts": 7,
}
FLASH_NEXT = DENSE | SPARSE | NGRAMS | {"output_gate_type": "sigmoid"}
QWEN4 = {
    "qwen4": ("qwen4_text", DENSE),
    "qwen4-moe": ("qwen4_moe_text", DENSE | SPARSE | NGRAMS),
    "flash-next": ("qwen4_exp_text", FLASH_NEXT),
    # The other switches, a table on the second stage, and two attention layers.
    "odd": (
        "qwen4_exp_text",
        FLASH_NEXT
        | {"hc_count": 3, "ngram_size": 4, "ple_conv_kernel_size": 3, "ple_embed_dim": 48}
        | {"ple_layer_ids": [1, 3], "full_attention_interval": 2, "indexer_compress_ratio": 2}
        | {"norm_topk_prob": False, "tie_word_embeddings": True, "attention_bias": True},
    ),
}
NO_ROUTING = {"num_experts_per_tok": 4}
"""For comparisons that cannot allow for a near tie between two experts: a token takes all four."""
TABLE = "model.layers.1.ple.ple_embedding.ngram_embedding"


@torch.no_grad()
def condition(model):
    """Make the states last, and keep the indexer's scores from tying at zero."""
    for key, tensor in model.state_dict().items():
        if key.endswith("A_log"):
            tensor -= torch.linspace(1, 6, len(tensor))
        if "norm" in key and "linear_attn" not in key and "visual" not in key:
            tensor -= 1  # which the norm adds again
        if key.endswith("index_qk_proj.weight"):  # One of two opposite heads always scores.
            tensor[16:32] = -tensor[:16]


def make_qwen4(folder, name="flash-next", **overrides):
    require_qwen4()
    model_type, settings = QWEN4[name]
    model = make_checkpoint(folder, model_type, **settings | overrides)
    condition(model)
    model.save_pretrained(folder)
    model.folder = folder
    return model


def quantize_table(model, format):
    """Store the n-gram table in `format`, and give the model the values that it then stands for."""
    tensors = read(model.folder)
    scale = torch.tensor(0.01)
    e2m1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    e2m1 = torch.cat([e2m1, -e2m1])
    rows = []
    for shard in range(model.config.split_ngram_parts):
        key = f"{TABLE}.shard_{shard}.weight"
        values = tensors[key] / scale
        if format == "float8":
            tensors[key] = values.to(torch.float8_e4m3fn)
            rows.append(tensors[key].float() * scale)
            continue
        groups = values.unflatten(1, (-1, 16))
        tensors[f"{key}_scale"] = (groups.abs().amax(2) / 6).to(torch.float8_e4m3fn)
        group_scales = tensors[f"{key}_scale"].float()[..., None]
        codes = ((groups / group_scales)[..., None] - e2m1).abs().argmin(-1)
        rows.append((e2m1[codes] * group_scales * scale).flatten(1))
        tensors[key] = (codes[..., ::2] | codes[..., 1::2] << 4).flatten(1).to(torch.uint8)
    if format == "float8":
        tensors[f"{TABLE}.weight_scale"] = scale[None]
    else:
        tensors[f"{TABLE}.weight_scale_2"] = scale
    write(model.folder, tensors)
    model.get_submodule(TABLE).weight.data.copy_(torch.cat(rows))


class Mtp(torch.nn.Module):
    """An MTP module made of transformers' layers, with the checkpoint's names."""

    def __init__(self, model):
        super().__init__()
        config, text = model.config, model.model
        size, streams = config.hidden_size, config.hc_count
        norm = type(text.layers[-1].self_attn.q_norm)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = norm(size), norm(streams * size)
        self.fc_embedding = torch.nn.Linear(size, size, bias=False)
        self.fc_hidden = torch.nn.Linear(size, size, bias=False)
        self.layers = torch.nn.ModuleList([type(text.layers[-1])(config, len(text.layers) - 1)])
        self.hyper_connection_mixer = type(text.hyper_connection_mixer)(config, use_combine=False)
        generator = torch.Generator().manual_seed(1)
        for name, weight in self.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            weight.data.copy_(1 + 0.3 * noise if "norm" in name else 0.2 * noise)
        condition(self)

    def save(self, folder):
        write(folder, read(folder) | {f"mtp.{key}": x for key, x in self.state_dict().items()})

    @torch.no_grad()
    def logits(self, model, tokens, drafts):
        """The logits that each draft was drawn from, computed without a cache."""
        text, found = model.model, {}
        layer = text.layers[-1]

        def run_target(ids):
            """Return its streams, and the mask and rotations that it gave its last layer."""
            note = lambda _, args, kwargs, output: found.update(kwargs=kwargs, streams=output)  # noqa: E731
            with layer.register_forward_hook(note, with_kwargs=True):
                text(torch.tensor([ids]), use_cache=False)
            return found["streams"], found["kwargs"]

        streams, _ = run_target(tokens[:-1])
        for count in range(len(drafts)):
            ids = tokens[1:] + drafts[:count]
            embeddings = self.pre_fc_norm_embedding(text.embed_tokens(torch.tensor([ids])))
            hidden = self.pre_fc_norm_hidden(streams).unflatten(-1, (model.config.hc_count, -1))
            x = self.fc_hidden(hidden) + self.fc_embedding(embeddings)[:, :, None]
            output = self.layers[0](x.flatten(2), **run_target(ids)[1])
            streams = torch.cat([streams, output[:, -1:]], 1)
        return model.lm_head(self.hyper_connection_mixer(streams[0, -len(drafts) :]))

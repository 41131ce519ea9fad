"""Writes blocks/: tiny block drafters as the speculators library saves them, with its logits.

That library needs an environment of its own: pip install speculators==0.9.0, and then
python -m tests.speculation.make_blocks
"""

import tempfile
from itertools import count
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from speculators import SpeculatorsConfig, VerifierConfig
from speculators.models.dflash import DFlashDraftModel
from speculators.models.dflash2 import DFlash2DraftModel
from speculators.models.dspark import DSparkDraftModel
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import AutoConfig

from tests.speculation.making import EAGLE_PROMPT, EAGLE_SIZES, STORED_BLOCKS, make_eagle_target
from tests.tiny import PAD, VOCAB_SIZE

NUM_ANCHORS = 3
MIN_MARGIN = 0.01  # between two logits whose order decides anything
WINDOW = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 64}
MARKOV = {"markov_rank": 4, "block_size": 4}
VARIANTS = {
    "dflash": (
        DFlashDraftModel,
        {"model_type": "llama", "num_hidden_layers": 2, "attention_bias": True} | WINDOW,
        {"draft_vocab_size": 200, "block_size": 5, "aux_hidden_state_layer_ids": [1, 4, 8]},
    ),
    "dflash2": (
        DFlash2DraftModel,
        {"num_hidden_layers": 2, "use_sliding_window": True} | WINDOW,
        {"block_size": 4, "conv_kernel_size": 3, "conv_group_size": 8}
        | {"selector_rank": 4, "selector_top_k": 5},
    ),
    "dspark": (DSparkDraftModel, {}, MARKOV),
    "dspark-gated": (
        DSparkDraftModel,
        {},
        MARKOV | {"markov_head_type": "gated", "sample_from_anchor": False},
    ),
    "dspark-rnn": (
        DSparkDraftModel,
        {},
        MARKOV | {"markov_head_type": "rnn", "draft_vocab_size": 200},
    ),
}


def make_drafter(target, kind, layer, settings):
    sizes = {"vocab_size": VOCAB_SIZE, "num_attention_heads": 4, "num_key_value_heads": 2}
    layer = {"model_type": "qwen3", "num_hidden_layers": 1} | sizes | EAGLE_SIZES | layer
    how = SpeculatorsConfig(
        algorithm="dflash",
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path=None, architectures=["LlamaForCausalLM"]),
    )
    config = kind.config_class(
        transformer_layer_config=AutoConfig.for_model(**layer, attn_implementation="eager"),
        speculators_config=how,
        mask_token_id=PAD,
        **{"draft_vocab_size": VOCAB_SIZE, "aux_hidden_state_layer_ids": [2, 5]} | settings,
    )
    model = kind(config)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape)
        scale = 0.7 if "markov" in name or "codebook" in name or "base_kernel" in name else 0.2
        weight.copy_((1 + 0.3 * noise if "norm" in name else scale * noise).bfloat16())
    model.embed_tokens.weight.copy_(target.get_input_embeddings().weight)
    if model.d2t is None:
        model.lm_head.weight.copy_(target.lm_head.weight)
    else:
        ids = torch.randperm(VOCAB_SIZE)[: len(model.d2t)].sort().values
        model.d2t.copy_(ids - torch.arange(len(ids)))
        model.t2d[ids] = True
    return model.eval()


def margin(logits, rank=1):
    values = logits.topk(rank + 1).values
    return float(values[-2] - values[-1])


def greedy_drafts(drafter, target, tokens):
    """The logits of the block after `tokens`, and the narrowest margin of any choice in it."""
    size, config = drafter.block_size, drafter.config
    ids = torch.tensor([tokens + [0] * size])
    outputs = []
    hook = target.model.norm.register_forward_pre_hook(lambda _, args: outputs.append(args[0]))
    states = [*target(ids, output_hidden_states=True).hidden_states[:-1], *outputs]
    hook.remove()
    is_anchor = torch.arange(ids.shape[1])[None] == len(tokens) - 1
    aux = torch.cat([states[layer] for layer in drafter.target_layer_ids], -1)
    hidden, logits, *_ = drafter._backbone_forward(
        aux, ids, is_anchor, states[-1], torch.zeros_like(ids), max_anchors=1
    )
    first = 0 if config.sample_from_anchor else 1
    hidden, logits = hidden[:, first:], logits[:, first:]
    vocabulary = torch.arange(VOCAB_SIZE) if drafter.t2d is None else drafter.t2d.nonzero()[:, 0]
    previous, drafted, margins = tokens[-1:], [], []
    for index in range(size - first):
        own, own_ids = logits[0, index], vocabulary
        if markov := getattr(drafter, "markov_head", None):
            known = {"prev_token_ids": torch.tensor([previous])}
            own = own + markov.block_bias(**known, hidden_states=hidden[:, : index + 1])[0, -1]
        if selector := getattr(drafter, "candidate_selector", None):
            margins.append(margin(own, selector.top_k))
            own_ids, own = selector.select(own, hidden[0, index], torch.tensor(previous[-1]))
        drafted.append(torch.full((VOCAB_SIZE,), -torch.inf).index_copy_(0, own_ids, own))
        margins.append(margin(own))
        previous.append(int(drafted[-1].argmax()))
    return torch.stack(drafted), min(margins)


@torch.no_grad()
def main():
    STORED_BLOCKS.mkdir(exist_ok=True)
    for name, variant in VARIANTS.items():
        with tempfile.TemporaryDirectory() as folder:
            target, tokens = make_eagle_target(Path(folder)), list(EAGLE_PROMPT)
            for _ in range(NUM_ANCHORS):
                logits = target(torch.tensor([tokens])).logits[0, -1]
                assert margin(logits) > MIN_MARGIN
                tokens.append(int(logits.argmax()))
            ends = range(len(EAGLE_PROMPT) + 1, len(tokens) + 1)
            for seed in count():
                torch.manual_seed(seed)
                drafter = make_drafter(target, *variant)
                blocks = [greedy_drafts(drafter, target, tokens[:end]) for end in ends]
                if min(narrowest for _, narrowest in blocks) > MIN_MARGIN:
                    break
            drafter.save_pretrained(own := Path(folder, "drafter"))
            tensors = {
                key: x.bfloat16() if x.is_floating_point() else x
                for key, x in load_file(own / "model.safetensors").items()
            }
            tensors["logits"] = torch.stack([logits for logits, _ in blocks])
            config = {"config": (own / "config.json").read_text()}
            save_file(tensors, STORED_BLOCKS / f"{name}.safetensors", config)


if __name__ == "__main__":
    main()

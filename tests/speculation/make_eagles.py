"""Writes eagles/: tiny EAGLE-3 drafters as the speculators library saves them, with its logits.

That library needs an environment of its own: pip install speculators==0.9.0, and then
python -m tests.speculation.make_eagles
"""

import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from speculators import SpeculatorsConfig, VerifierConfig
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.models.utils import resolve_target_layer_ids
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import AutoConfig

from tests.speculation.making import EAGLE_PROMPT, EAGLE_SIZES, STORED_EAGLES, make_eagle_target
from tests.tiny import VOCAB_SIZE

NORMS = {"fc_norm": True, "norm_output": True}
VARIANTS = {
    "llama": (
        "llama",
        1,
        {"draft_vocab_size": 200, "norm_before_residual": True, "norm_before_fc": True},
    ),
    "original": ("llama", 1, {"draft_vocab_size": 200, "norm_before_residual": False}),
    "qwen3": (
        "qwen3",
        2,
        NORMS | {"draft_vocab_size": VOCAB_SIZE, "eagle_aux_hidden_state_layer_ids": [0, 7]},
    ),
}


def make_drafter(family, depth, settings):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "attn_implementation": "eager"}
    layer = AutoConfig.for_model(
        family, vocab_size=VOCAB_SIZE, num_hidden_layers=depth, **heads, **EAGLE_SIZES
    )
    how = SpeculatorsConfig(
        algorithm="eagle3",
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path=None, architectures=["LlamaForCausalLM"]),
    )
    model = Eagle3DraftModel(
        Eagle3SpeculatorConfig(transformer_layer_config=layer, speculators_config=how, **settings)
    )
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape)
        weight.copy_((1 + 0.3 * noise if "norm" in name else 0.2 * noise).bfloat16())
    if model.d2t is not None:
        ids = torch.randperm(VOCAB_SIZE)[: len(model.d2t)].sort().values
        model.d2t.copy_(ids - torch.arange(len(ids)))
        model.t2d[ids] = True
    return model.eval()


def greedy_drafts(drafter, target, taps):
    """The library feeds each step the true tokens, so the drafts are made true one by one."""
    output = target(torch.tensor([EAGLE_PROMPT]), output_hidden_states=True)
    tokens, drafted, steps = [*EAGLE_PROMPT[1:], int(output.logits[0, -1].argmax())], [], []
    states = torch.cat([output.hidden_states[layer] for layer in taps], -1)
    drafter.lm_head.register_forward_hook(lambda *args: steps.append(args[-1]))
    ids = torch.arange(VOCAB_SIZE) if drafter.t2d is None else drafter.t2d.nonzero()[:, 0]
    for count in range(3):
        padded = torch.nn.functional.pad(states, (0, 0, 0, count))
        one_text = torch.zeros((1, len(tokens)), dtype=torch.long)
        drafter(padded, torch.tensor([tokens]), one_text, ttt_steps=count + 1)
        logits = torch.full((VOCAB_SIZE,), -torch.inf)
        logits[ids] = steps[-1][0, len(EAGLE_PROMPT) - 1]
        drafted.append(logits)
        tokens.append(int(logits.argmax()))
    return torch.stack(drafted)


@torch.no_grad()
def main():
    torch.manual_seed(0)
    STORED_EAGLES.mkdir(exist_ok=True)
    for name, variant in VARIANTS.items():
        with tempfile.TemporaryDirectory() as folder:
            target, drafter = make_eagle_target(Path(folder)), make_drafter(*variant)
            if name == "original":  # which is saved without an embedding
                drafter.embed_tokens.weight.copy_(target.get_input_embeddings().weight)
            taps = resolve_target_layer_ids(drafter.target_layer_ids, folder)
            drafter.save_pretrained(own := Path(folder, "drafter"))
            tensors = {
                key: x.bfloat16() if x.is_floating_point() else x
                for key, x in load_file(own / "model.safetensors").items()
            }
            tensors["logits"] = greedy_drafts(drafter, target, taps)
            config = {"config": (own / "config.json").read_text()}
            save_file(tensors, STORED_EAGLES / f"{name}.safetensors", config)


if __name__ == "__main__":
    main()

"""Models served as users serve them: over HTTP, in bfloat16, through the kernels for an H100.

The kernels are emulated unless there is a real GPU. Rounding makes every bfloat16 model differ from
its float32 self, so the yardstick is how far transformers' own bfloat16 does.
"""

import os
import re
from contextlib import contextmanager

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.families import DEEPSEEK, FAMILIES
from tests.kernels.backends import ON_GPU
from tests.models.hybrid.making import QWEN3_5, make_hybrid
from tests.models.test_parity import random_prompts
from tests.quantization.exported import make_exported
from tests.servers import Server
from tests.tiny import make_checkpoint

pytestmark = pytest.mark.slow

MAX_ERROR_RATIO = 2
ALTERNATIVES = 20
NEW_TOKENS = 12
FLAGS = [
    *("--kernels", "triton", "--dtype", "bfloat16", "--max-model-len", 256),
    *("--max-num-batched-tokens", 128, "--max-num-seqs", 4, "--kv-cache-memory-bytes", "32M"),
]
EVERY_MODELS_KERNELS = {"_add_rms_norm", "_paged_attention", "_activate", "_slice_argmax"}


@contextmanager
def serving(folder):
    card = {"env": {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0")}}
    with Server(folder, *FLAGS, **card if ON_GPU else {"emulate": 90}) as server:
        yield server.ready()


def served_logprobs(folder, prompts, kernels):
    """For each prompt: all its tokens, and the likeliest followers of each, as {id: logprob}."""
    with serving(folder) as server:
        start_up = len(server.log)
        reply = server.complete(
            prompts,
            max_tokens=NEW_TOKENS,
            ignore_eos=True,
            echo=True,
            logprobs=ALTERNATIVES,
            return_tokens_as_token_ids=True,
        )
        assert not server.call("/health")[1].get("fallbacks")
        assert "SLOWER" not in server.log
        launched = set(re.findall(r"Emulated (\w+)", server.log[start_up:]))
        assert ON_GPU or launched >= EVERY_MODELS_KERNELS | kernels

    def id_of(name):
        return int(name.removeprefix("token_id:"))

    for choice in reply["choices"]:
        tokens = [id_of(name) for name in choice["logprobs"]["tokens"]]
        rows = choice["logprobs"]["top_logprobs"][1:]
        yield tokens, [{id_of(name): value for name, value in row.items()} for row in rows]


@torch.inference_mode()
def logprobs_of(model, tokens):
    return model(torch.tensor([tokens[:-1]])).logits[0].float().log_softmax(-1)


def check_accuracy(record_property, folder, prompts, kernels, dense_folder=None):
    """Prefill and decode run different code, so each is held to the bound by itself."""
    exact_model, rounded_model = (
        AutoModelForCausalLM.from_pretrained(dense_folder or folder, dtype=dtype)
        for dtype in (torch.float32, torch.bfloat16)
    )
    errors = {"prefill": [], "decode": []}
    for tokens, rows in served_logprobs(folder, prompts, kernels):
        exact, rounded = logprobs_of(exact_model, tokens), logprobs_of(rounded_model, tokens)
        assert len(rows) == len(exact)
        for position, row in enumerate(rows):
            both = torch.stack([torch.tensor([*row.values()]), rounded[position, [*row]]])
            phase = "decode" if position > len(rows) - NEW_TOKENS else "prefill"
            errors[phase].append((both - exact[position, [*row]]).abs().mean(1))

    means = {phase: torch.stack(each).mean(0).tolist() for phase, each in errors.items()}
    for phase, (ours, theirs) in means.items():
        record_property(phase, f"{ours:.4f}, and in transformers {theirs:.4f}")
    assert all(ours <= MAX_ERROR_RATIO * theirs for ours, theirs in means.values()), means


STORY = """The lighthouse stood on a rock two miles from the shore, and its keeper rowed to the \
village once a week for bread, oil and letters. In the winter of 1872 the storms kept him away for \
a month. He burned his chairs to stay warm, but he never let the lamp go out, and every ship that \
passed the reef in those weeks came safely into the harbour. When the sea was calm again, the \
fishermen brought him a new table, four chairs and a basket of apples. He thanked them, climbed \
the ninety steps, and began to polish the great lens as he did every morning. Years later, when an \
electric lamp took his place, he told his granddaughter that"""


def test_smollm2(real_model, real_tokenizer, record_property):
    texts = [STORY, "def fibonacci(n):\n    if n < 2:", "The capital of France is"]
    prompts = real_tokenizer(texts).input_ids
    check_accuracy(record_property, real_model, prompts, {"_rope_and_cache", "_merge_pieces"})


# Heads keep their published sizes, since those choose the tiles and the tensor-core instructions.


def qwen3_5(folder):
    heads = {"head_dim": 256, "num_attention_heads": 6, "num_key_value_heads": 1}
    linear = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    linear |= {"linear_num_key_heads": 1, "linear_num_value_heads": 3}
    rope = QWEN3_5["rope_parameters"] | {"mrope_section": [11, 11, 10]}
    return make_hybrid(folder, "qwen3.5", **heads, **linear, rope_parameters=rope)


def gemma4(folder):
    family, settings = FAMILIES["gemma4-moe"]
    heads = {"head_dim": 256, "global_head_dim": 512, "sliding_window": 48}
    heads |= {"num_attention_heads": 8, "num_key_value_heads": 4}
    model = make_checkpoint(folder, family, **settings | heads)
    for layer in model.model.layers:  # Gemma 4 leaves the scale of its scores to these weights
        layer.self_attn.k_norm.weight.data /= 16
    return model


def deepseek_v3_2(folder):
    heads = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "v_head_dim": 128}
    heads |= {"qk_rope_head_dim": 64, "head_dim": 64}
    heads |= {"num_attention_heads": 16, "num_key_value_heads": 16}
    indexer = {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 96}
    return make_checkpoint(folder, "deepseek_v32", **DEEPSEEK | heads | indexer)


@pytest.mark.parametrize(
    ("make", "kernels"),
    [
        (qwen3_5, {"_causal_conv1d", "_scan_tokens", "_scan_chunks"}),
        (gemma4, {"_route", "multiply_tiles"}),
        (deepseek_v3_2, {"_score_keys", "_pick_top_keys", "_route", "multiply_tiles"}),
    ],
    ids=["qwen3.5", "gemma4", "deepseek-v3.2"],
)
def test_a_shrunk_model(make, kernels, tmp_path, record_property):
    model = make(tmp_path)
    for module in model.modules():  # or a softmax would pick one key, and hide errors in the rest
        if isinstance(module, torch.nn.Linear):
            module.weight.data /= module.weight.std() * module.in_features**0.5
    model.bfloat16().save_pretrained(tmp_path)
    check_accuracy(record_property, tmp_path, random_prompts(150, 40, 9, 5), kernels)


def test_a_shrunk_gpt_oss_in_mxfp4(tmp_path, record_property):
    make_exported(tmp_path, "mxfp4")
    prompts, kernels = random_prompts(150, 40, 9, 5), {"_route", "multiply_tiles"}
    check_accuracy(record_property, tmp_path, prompts, kernels, tmp_path / "dense")

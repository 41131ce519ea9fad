"""With `--batch-invariant`, a served reply is the same bit for bit, however it was computed."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests import reference
from tests.families import FAMILIES
from tests.kernels.backends import ON_GPU
from tests.models.hybrid.making import make_hybrid
from tests.models.test_parity import random_prompts
from tests.servers import Server
from tests.tiny import make_checkpoint

FLAGS = [
    *("--dtype", "bfloat16", "--max-num-batched-tokens", 72, "--max-num-seqs", 6),
    *("--max-model-len", 320, "--kv-cache-memory-bytes", "4M"),
    *("--speculative-config", '{"method": "ngram", "prompt_lookup_min": 1}'),
]
MODE = {"VLLM_BATCH_INVARIANT": "1"}
REPLY_TOKENS = 12
# With few tokens to choose from, a random model repeats itself, and drafts are accepted.
SAMPLING = {"temperature": 1, "seed": 7, "allowed_token_ids": [65, 66], "ignore_eos": True}


def family(name):
    kind, settings = FAMILIES[name]
    return lambda folder: make_checkpoint(folder, kind, **settings)


def hybrid(folder):
    return make_hybrid(folder, "qwen3.5")


def check_invariance(server):
    """Return the tokens of a prompt and its reply, and the reply's log-probabilities."""
    prompt, *others = random_prompts(270, 3, 20, 45, 90)
    prompt += [65, 65, 66, 66, 65]

    def ask(salt):
        reply = server.complete(
            prompt, max_tokens=REPLY_TOKENS, logprobs=3, cache_salt=salt, **SAMPLING
        )
        [choice] = reply["choices"]
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return (choice["token_ids"], choice["logprobs"]), cached

    alone, _ = ask("alone")
    assert server.metric("vllm:spec_decode_num_draft_tokens_total")
    again, cached = ask("alone")
    assert cached >= 256
    assert again == alone, "bits differ"

    # In one request, the prompts share steps, and the others' lengths cut this one's chunks.
    for neighbours in others[:2], others:
        crowd = server.complete(
            [*neighbours, prompt], max_tokens=REPLY_TOKENS, logprobs=3, **SAMPLING,
            cache_salt=str(len(neighbours)),
        )["choices"][-1]  # fmt: skip
        assert (crowd["token_ids"], crowd["logprobs"]) == alone, "bits differ"
    with ThreadPoolExecutor() as pool:
        other = pool.submit(server.complete, others, max_tokens=8, temperature=0.7, top_p=0.9)
        assert ask("beside")[0] == alone, "bits differ"
        other.result()

    # A prefill of the whole reply, as a trainer would score it, has no decodes and no drafts.
    tokens, logprobs = alone
    scored = server.complete(prompt + tokens, max_tokens=1, echo=True, logprobs=0, cache_salt="x")
    scores = scored["choices"][0]["logprobs"]["token_logprobs"][len(prompt) : -1]
    assert scores == logprobs["token_logprobs"], "bits differ"
    return prompt + tokens, scores


def assert_near_transformers(model, tokens, scores):
    """The median passes over a token whose experts are at a near tie in bfloat16."""
    rows = reference.logprobs(model, tokens)[-REPLY_TOKENS - 1 : -1]
    wanted = rows[range(REPLY_TOKENS), tokens[-REPLY_TOKENS:]]
    assert (torch.tensor(scores) - wanted).abs().median() < 0.2


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [family("gemma2"), family("qwen2-moe"), hybrid], ids=["dense", "experts", "hybrid"]
)
def test_with_tritons_kernels(make, tmp_path):
    model = make(tmp_path)
    card = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0")}
    options = {"env": MODE | card} if ON_GPU else {"env": MODE, "emulate": 90}
    with Server(tmp_path, *FLAGS, "--kernels", "triton", **options) as server:
        assert_near_transformers(model, *check_invariance(server.ready()))


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="which steps differ depends on the card")
def test_the_usual_kernels_fail_this_check(tmp_path):
    family("gemma2")(tmp_path)
    server = Server(tmp_path, *FLAGS, "--kernels", "triton", emulate=90)
    with server, pytest.raises(AssertionError, match="bits differ"):
        check_invariance(server.ready())


@pytest.mark.parametrize(
    ("make", "ranks"),
    [(family("llama2"), 1), (hybrid, 1), pytest.param(family("llama2"), 4, marks=pytest.mark.slow)],
)
def test_with_the_cpus_kernels(make, ranks, tmp_path):
    model = make(tmp_path)
    with Server(tmp_path, *FLAGS, "-tp", ranks, env=MODE) as server:
        assert_near_transformers(model, *check_invariance(server.ready()))


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("deepseek-v3", "--kernels triton", "no batch-invariant kernel for plan_latent_attention"),
        ("qwen2-moe", "", "no batch-invariant kernel on a CPU for fused_moe"),
        ("llama2", "--dtype float32", "it needs --dtype bfloat16 or float16"),
        ("llama2", "--kernels torch", "torch's kernels choose their order"),
    ],
)
def test_what_cannot_keep_the_mode_refuses_it(name, flags, cause, tmp_path):
    family(name)(tmp_path)
    with Server(tmp_path, "--batch-invariant", "--dtype", "float16", *flags.split()) as server:
        assert server.wait() == os.EX_CONFIG
        assert cause in server.log

"""With drafts, every reply is the one that the plain server gives."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.servers import Server
from tests.speculation.making import (
    Assistant,
    make_eagle_target,
    make_gemma,
    make_mtp,
    write_block,
    write_eagle,
)
from tests.tiny import make_checkpoint

FEW = {"allowed_token_ids": [65, 66, 67]}  # so that a random model repeats itself
REQUESTS = [
    FEW,
    FEW | {"temperature": 0.7, "seed": 1, "n": 2, "top_p": 0.9},
    FEW | {"frequency_penalty": 0.05, "repetition_penalty": 1.1, "logprobs": 2, "echo": True},
    {"logit_bias": {65: 100, 66: 90}, "min_tokens": 21, "stop_token_ids": [65]},
    {"logit_bias": {65: 100}, "stop": "A" * 29},
    {"logit_bias": {65: 100}, "max_tokens": 17},
    {"temperature": 1, "seed": 2},
    {"structured_outputs": {"regex": "(ABC){20}[0-9]{9}"}, "ignore_eos": False},
]
# The noise that a drafter shares makes most of its drafts right. Otherwise it is soon given up.
HOT = [
    {"temperature": 20, "seed": 3, "max_tokens": 160},
    {"temperature": 20, "seed": 4, "structured_outputs": {"regex": "([^a-z]{9}[a-z]){20}"}},
    {"structured_outputs": {"regex": "(ABC){20}"}},
]


def replies(server, threads, requests=REQUESTS):
    """The choices, and apart from them their log-probabilities."""

    def ask(fields):
        return server.complete("ABCABCAAB" * 3, **{"max_tokens": 90, "ignore_eos": True} | fields)

    with ThreadPoolExecutor(threads) as pool:
        choices = [choice for reply in pool.map(ask, requests) for choice in reply["choices"]]
    scored = filter(None, [choice.pop("logprobs") for choice in choices])
    return choices, [value for each in scored for value in each["token_logprobs"][1:]]


def drafts_of(server):
    """How many were tried, and how many of those were right."""
    names = (f"vllm:spec_decode_num_{kind}_tokens_total" for kind in ("draft", "accepted"))
    return [server.metric(name) for name in names]


def check(folder, ranks, how, *pool):
    looks_up = how["method"] == "ngram"
    flags = f"{ranks} --dtype float32 --block-size 4 --max-num-batched-tokens 24"
    with Server(folder, *flags.split(), *pool, "-sc", json.dumps(how)) as drafting:
        with Server(folder, "--dtype", "float32") as plain:
            choices, logprobs = replies(plain.ready(), 1)
            hot, _ = replies(plain, 1, HOT)
        assert replies(drafting.ready(), 1, HOT[:1]) == (hot[:1], [])
        _, free = drafts_of(drafting)
        assert replies(drafting, 1, HOT[1:]) == (hot[1:], [])
        assert drafts_of(drafting)[1] > free + 5
        for threads in (1, 4) if looks_up else (4,):
            assert replies(drafting, threads) == (choices, pytest.approx(logprobs, abs=1e-3))
        tried, right = drafts_of(drafting)
        assert 50 < right < tried
        assert drafting.metric("vllm:num_preemptions_total") or not pool
        drafting.await_idle()


@pytest.mark.parametrize("ranks", ["", pytest.param("-tp 2 -pp 2", marks=pytest.mark.slow)])
def test_prompt_lookup_changes_no_reply(tiny, ranks):
    pool = "--kv-cache-memory-bytes", "48K" if ranks else "192K"
    check(tiny.folder, ranks, {"method": "ngram", "prompt_lookup_min": 1}, *pool)


@pytest.mark.parametrize(
    ("method", "ranks"),
    [
        ("draft_model", ""),
        pytest.param("draft_model", "-tp 2 -pp 2", marks=pytest.mark.slow),
        pytest.param("qwen3_next_mtp", "-tp 2 -pp 2", marks=pytest.mark.slow),
        pytest.param("eagle3", "-tp 2", marks=pytest.mark.slow),
        ("dspark", ""),
        pytest.param("gemma4_mtp", "-tp 2 -pp 2", marks=pytest.mark.slow),
    ],
)
def test_a_learned_drafter_changes_no_reply(tmp_path, method, ranks):
    target, how = tmp_path / "target", {"method": method, "model": str(tmp_path)}
    if method == "gemma4_mtp":
        Assistant(tmp_path, make_gemma(target, "gemma4-small"))
    elif method.endswith("mtp"):
        make_mtp(target, "qwen3.5")
        del how["model"]
    else:
        make_eagle_target(target)
    if method == "eagle3":
        write_eagle(tmp_path, "qwen3")  # which can draft every token
    if method == "dspark":
        write_block(tmp_path, "dspark", as_authors=True)
    if method == "draft_model":
        make_checkpoint(tmp_path, num_hidden_layers=1, hidden_size=8, intermediate_size=8)
    check(target, ranks, how)

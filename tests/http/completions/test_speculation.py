"""With drafts, every reply is the one that the plain server gives."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.servers import Server

FEW = {"allowed_token_ids": [65, 66, 67]}  # so that a random model repeats itself
REQUESTS = [
    FEW,
    FEW | {"temperature": 0.7, "seed": 1, "n": 2, "top_p": 0.9},
    FEW | {"frequency_penalty": 0.05, "repetition_penalty": 1.1, "logprobs": 2, "echo": True},
    {"logit_bias": {65: 100, 66: 90}, "min_tokens": 21, "stop_token_ids": [65]},
    {"logit_bias": {65: 100}, "stop": "A" * 29},
    {"logit_bias": {65: 100}, "max_tokens": 17},
    {"temperature": 1, "seed": 2},
]


def replies(server, threads):
    """The choices, and apart from them their log-probabilities."""

    def ask(fields):
        return server.complete("ABCABCAAB" * 3, **{"max_tokens": 90, "ignore_eos": True} | fields)

    with ThreadPoolExecutor(threads) as pool:
        choices = [choice for reply in pool.map(ask, REQUESTS) for choice in reply["choices"]]
    scored = filter(None, [choice.pop("logprobs") for choice in choices])
    return choices, [value for each in scored for value in each["token_logprobs"][1:]]


@pytest.mark.parametrize("ranks", ["", "-tp 2 -pp 2"])
def test_drafts_change_no_reply(server, tiny, ranks):
    choices, logprobs = replies(server, 1)
    flags = f"{ranks} --dtype float32 --block-size 4 --max-num-batched-tokens 24"
    pool = ["--kv-cache-memory-bytes", "48K" if ranks else "192K"]
    config = ["--speculative-config", '{"method": "ngram", "prompt_lookup_min": 1}']
    with Server(tiny.folder, *flags.split(), *pool, *config) as drafting:
        for threads in 1, 4:
            found = replies(drafting.ready(), threads)
            assert found == (choices, pytest.approx(logprobs, abs=1e-3))
        tried, right = (
            drafting.metric(f"vllm:spec_decode_num_{kind}_tokens_total")
            for kind in ("draft", "accepted")
        )
        assert 100 < right < tried and drafting.metric("vllm:num_preemptions_total")
        drafting.await_idle()

"""Each sampling option against transformers' own processors, or the formula in OpenAI's docs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from tests import reference
from tests.tiny import EOS, VOCAB_SIZE

PROMPT = [5, 9, 5, 200, 17]


def expected(model, prompt, count, **how):
    tokens = list(prompt)
    for made in range(count):
        with torch.no_grad():
            logits = model(torch.tensor([tokens])).logits[:, -1].clone()
        for token, bias in how.get("logit_bias", {}).items():
            logits[0, token] += bias
        if "repetition_penalty" in how:
            damp = RepetitionPenaltyLogitsProcessor(how["repetition_penalty"])
            logits = damp(torch.tensor([tokens]), logits)
        counts = torch.bincount(torch.tensor(tokens)[len(prompt) :], minlength=VOCAB_SIZE)
        logits = logits[0] - how.get("frequency_penalty", 0) * counts
        logits -= how.get("presence_penalty", 0) * (counts > 0)
        banned = how.get("stop_token_ids", []) if made < how.get("min_tokens", 0) else []
        allowed = set(how.get("allowed_token_ids", range(VOCAB_SIZE))) - set(banned)
        tokens.append(max(allowed, key=lambda token: logits[token]))
        if tokens[-1] in how.get("stop_token_ids", []):
            break
    return tokens[len(prompt) :]


OPTIONS = [
    {},
    {"repetition_penalty": 1.7},
    {"repetition_penalty": 0.5},
    {"frequency_penalty": -0.9},
    {"presence_penalty": -2.0},
    {"frequency_penalty": 0.8, "presence_penalty": 0.5, "logit_bias": {7: 6.0, 0: 5.0}},
    {"allowed_token_ids": [0, 8, 9, 255, 258]},
    {"logit_bias": {3: 100}, "stop_token_ids": [3], "min_tokens": 4},
    {"allowed_token_ids": [1, 2, 3], "frequency_penalty": 2.0, "repetition_penalty": 1.3},
]


def test_options_in_one_batch_each_keep_to_their_row(server, tiny):
    wanted = [expected(tiny, PROMPT, 24, **how) for how in OPTIONS]
    assert len(set(map(tuple, wanted))) == len(OPTIONS)
    with ThreadPoolExecutor(len(OPTIONS)) as pool:
        for _ in range(2):  # the second time, on rows that held other settings
            got = pool.map(lambda how: server.tokens(PROMPT, max_tokens=24, n=9, **how), OPTIONS)
            assert list(got) == [[each] * 9 for each in wanted]


def test_penalties_scores_and_seeds_survive_preemption(server):
    how = {
        "temperature": 1,
        "seed": 1,
        "frequency_penalty": 1,
        "max_tokens": 120,
        "min_tokens": 100,
    }
    how |= {"echo": True, "logprobs": 1, "ignore_eos": True}
    prompts = [[n] * 160 for n in range(12)]
    before = server.metric("vllm:num_preemptions_total")
    together = server.complete(prompts, **how)["choices"]
    assert server.metric("vllm:num_preemptions_total") > before
    for index in range(4, 12):
        [alone] = server.complete(prompts[index], **how)["choices"]
        assert together[index]["token_ids"] == alone["token_ids"]
        ours, theirs = (x["logprobs"]["token_logprobs"] for x in (together[index], alone))
        assert ours[1:] == pytest.approx(theirs[1:], abs=1e-3)


def test_sampled_tokens_follow_the_distribution(server, tiny):
    probabilities = (reference.logprobs(tiny, PROMPT)[-1] / 0.8).softmax(-1)
    drawn = [
        choice[0]
        for seed in range(16)
        for choice in server.tokens(PROMPT, temperature=0.8, max_tokens=1, n=128, seed=seed)
    ]
    shares = torch.bincount(torch.tensor(drawn), minlength=VOCAB_SIZE) / len(drawn)
    deviation = (probabilities * (1 - probabilities) / len(drawn)).sqrt()
    assert ((shares - probabilities).abs() < 4 * deviation + 2 / len(drawn)).all()


def test_stop_tokens(server):
    how = {"logit_bias": {65: 100}, "stop_token_ids": [65]}
    [choice] = server.complete("x", **how)["choices"]
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == ("", "stop", 65)
    assert server.complete("x", **how, include_stop_str_in_output=True)["choices"][0]["text"] == "A"


def test_min_tokens_holds_off_eos_and_stop_strings(server):
    [choice] = server.complete("x", logit_bias={EOS: 100}, min_tokens=3)["choices"]
    assert choice["token_ids"].index(EOS) == 3
    [choice] = server.complete("x", logit_bias={65: 100}, min_tokens=3, stop="A")["choices"]
    assert (choice["text"], choice["stop_reason"]) == ("AAA", "A")


def test_special_tokens_are_shown_on_request(server):
    how = {"logit_bias": {EOS: 100}, "ignore_eos": True, "max_tokens": 2}
    assert server.complete("x", **how)["choices"][0]["text"] == ""
    assert (
        server.complete("x", **how, skip_special_tokens=False)["choices"][0]["text"] == "</s></s>"
    )


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"stop": "is Pa"}, " Par"),
        ({"stop": "is Px", "max_tokens": 2}, " Paris Paris"),
        ({"stop": ["zz", "is Pa"], "include_stop_str_in_output": True}, " Paris Pa"),
    ],
)
def test_stop_strings_across_tokens(real, fields, text):
    body = {"prompt": "The capital", "logit_bias": {7042: 100}, **fields}
    reply = real.complete(**body)
    assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == (text, 2)
    assert "".join(chunk["choices"][0]["text"] for chunk in real.stream(**body)) == text


def test_truncation(server):
    def prompt_of(prompt, **fields):
        return server.complete(prompt, max_tokens=1, **fields)["choices"][0]["prompt_token_ids"]

    assert prompt_of([1, 2, 3, 4], truncate_prompt_tokens=2) == [3, 4]
    assert prompt_of([1, 2, 3, 4], truncate_prompt_tokens=2, truncation_side="right") == [1, 2]
    assert prompt_of("a" * 5_000_000 + "bc", truncate_prompt_tokens=3) == [256, *b"bc"]
    assert len(prompt_of("a" * 3000, truncate_prompt_tokens=-1)) == 2047


def test_a_salt_keeps_the_prefix_cache_apart(server):
    def cached(**fields):
        usage = server.complete([77] * 40, max_tokens=1, **fields)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    salts = ["a", "b", None, "a"]
    assert [cached(cache_salt=salt) for salt in salts] == [0, 0, 0, 32]


def test_a_seed_whose_hash_starts_with_a_token_id_does_not_repeat_that_token(server):
    [reply] = server.tokens(PROMPT, temperature=1, max_tokens=20, seed=2769647, ignore_eos=True)
    assert len(set(reply)) > 5


def test_a_tiny_repetition_penalty_lifts_no_token_over_a_mask(server):
    reply = server.complete("hi", repetition_penalty=1e-300, guided_choice=["ab"], max_tokens=5)
    assert reply["choices"][0]["text"] == "ab"

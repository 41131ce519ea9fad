import pytest

from tests import reference
from tests.tiny import EOS

AS_IDS = {"return_tokens_as_token_ids": True}
HELLO = [{"role": "user", "content": "hello"}]
# The penalty takes each out of the running once drawn, so these three bytes come in order.
EMOJI = {
    "logit_bias": {0xE2: 100, 0x9C: 85, 0xA8: 70},
    "repetition_penalty": 100,
    "temperature": 0,
    "max_tokens": 3,
}


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_as_an_evaluation_harness_uses_it(server, tiny, max_tokens):
    prompts = [[*range(30, 30 + length)] for length in (1, 2, 64, 65, 150)]
    server.tokens(prompts, max_tokens=1)  # so the prefix cache is warm
    how = {"echo": True, "logprobs": 1, "n": 2, "logit_bias": {EOS: 100}, **AS_IDS}
    choices = server.complete(prompts, max_tokens=max_tokens, **how)["choices"]
    assert [choice["index"] for choice in choices] == list(range(10))
    for choice in choices:
        tokens = prompts[choice["index"] // 2] + [EOS] * max_tokens
        logprobs, truth = choice["logprobs"], reference.logprobs(tiny, tokens)
        assert logprobs["tokens"] == [f"token_id:{token}" for token in tokens]
        assert {len(column) for column in logprobs.values()} == {len(tokens)}
        assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
        for at in range(1, len(tokens)):
            own, top = logprobs["token_logprobs"][at], logprobs["top_logprobs"][at]
            assert own == pytest.approx(truth[at - 1, tokens[at]].item(), abs=1e-3)
            assert own == top[logprobs["tokens"][at]]
            assert max(top, key=top.get) == f"token_id:{truth[at - 1].argmax()}"


def test_a_greedy_token_equals_the_best_alternative_exactly(server):
    logprobs = server.complete("abc", logprobs=3, ignore_eos=True)["choices"][0]["logprobs"]
    assert logprobs["token_logprobs"] == [max(top.values()) for top in logprobs["top_logprobs"]]
    assert {len(top) for top in logprobs["top_logprobs"]} == {3}


def test_prompt_logprobs_in_vllms_shape(server, tiny):
    _, reply = server.call(
        "/v1/chat/completions",
        {"messages": HELLO, "max_tokens": 1, "prompt_logprobs": 2, "return_token_ids": True},
    )
    tokens, entries = reply["prompt_token_ids"], reply["prompt_logprobs"]
    assert entries[0] is None
    for token, entry, truth in zip(
        tokens[1:], entries[1:], reference.logprobs(tiny, tokens)[:-1], strict=True
    ):
        ranking = truth.argsort(descending=True).tolist()
        assert set(map(int, entry)) == {token, *ranking[:2]}
        for id, item in entry.items():
            assert item["rank"] == ranking.index(int(id)) + 1
            assert item["logprob"] == pytest.approx(truth[int(id)].item(), abs=1e-3)
        assert entry[str(token)]["decoded_token"] == chr(token)


def test_an_emoji_over_three_tokens(server):
    body = {"messages": HELLO, "logprobs": True, "top_logprobs": 2, **EMOJI}
    [whole] = server.call("/v1/chat/completions", body)[1]["choices"]
    assert whole["message"]["content"] == "✨"
    assert [entry["bytes"] for entry in whole["logprobs"]["content"]] == [[0xE2], [0x9C], [0xA8]]
    assert "\ufffd" not in str(whole)
    chunks = [chunk["choices"][0] for chunk in server.stream("/v1/chat/completions", **body)]
    assert "".join(chunk["delta"]["content"] for chunk in chunks) == "✨"


def test_real_tokens_have_their_real_bytes_and_offsets(real):
    text = "naïve 🦩 café au"
    [choice] = real.complete(text, echo=True, logprobs=0, max_tokens=3)["choices"]
    names, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    spelt = [
        bytes.fromhex(name[6:].replace("\\x", "")) if name.startswith("bytes:") else name.encode()
        for name in names
    ]
    assert b"".join(spelt).decode() == choice["text"] and choice["text"].startswith(text)
    for name, offset in zip(names, offsets, strict=True):
        assert name.startswith("bytes:") or choice["text"].startswith(name, offset)


def test_streamed_arrays_join_to_the_unstreamed_ones(server):
    body = {"prompt": ["ab", "c"], "n": 2, "seed": 2, "temperature": 1, "max_tokens": 300}
    body |= {"echo": True, "logprobs": 2, "stop": ["e", "th"], "ignore_eos": True}
    whole = server.complete(**body)["choices"]
    chunks = [chunk["choices"][0] for chunk in server.stream(**body)]
    for choice in whole:
        own = [chunk for chunk in chunks if chunk["index"] == choice["index"]]
        assert "".join(chunk["text"] for chunk in own) == choice["text"]
        assert [c["finish_reason"] for c in own] == [None] * (len(own) - 1) + [
            choice["finish_reason"]
        ]
        for column, values in choice["logprobs"].items():
            joined = [value for chunk in own for value in chunk["logprobs"][column]]
            if column == "top_logprobs":
                joined, values = ([list(top or ()) for top in x] for x in (joined, values))
            assert joined == (
                pytest.approx(values, abs=1e-3) if column == "token_logprobs" else values
            )

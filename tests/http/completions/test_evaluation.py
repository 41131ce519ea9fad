"""The fields that evaluations send: `bad_words`, `logprob_token_ids`, and -1 for all logprobs."""

import json

import pytest
import torch
from transformers import NoBadWordsLogitsProcessor

from tests import reference
from tests.servers import Server
from tests.tiny import make_checkpoint

TEXT = "/v1/completions"
CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
VOCABULARY = 30_001  # one token's alternatives are more than a stream may have unread


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    model = make_checkpoint(folder, vocab_size=VOCABULARY)
    model.folder = folder
    return model


@pytest.fixture(scope="module")
def wide(model):
    """Drafts from prompt lookup are verified here, so each is sampled with the ones before it."""
    drafts = json.dumps({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1})
    flags = "--dtype float32 --max-logprobs -1 --return-tokens-as-token-ids"
    with Server(model.folder, *flags.split(), "-sc", drafts) as server:
        yield server.ready()


def text_of(server, prompt="x", **fields):
    return server.complete(prompt, **fields)["choices"][0]["text"]


def test_bad_words_ban_what_transformers_bans(wide):
    """The biases are so far apart that they alone decide the order of these tokens."""
    biases = {97: 100, 32: 75, 98: 50, 99: 25}
    words = ["aaa", "a ", "bab"]
    ban = NoBadWordsLogitsProcessor([[*x.encode()] for word in words for x in (word, f" {word}")])
    tokens = [0] * 4
    for _ in range(30):
        scores = torch.zeros(1, 256)
        scores[0, [*biases]] = torch.tensor([*biases.values()], dtype=torch.float)
        tokens.append(ban(torch.tensor([tokens]), scores).argmax().item())
    # The prompt's own "aa" begins no word, and makes prompt lookup draft the banned token.
    text = text_of(wide, "aaaabaaaa", logit_bias=biases, bad_words=words, max_tokens=30)
    assert text == bytes(tokens[4:]).decode() and text.startswith("aabaab")
    assert text_of(wide, logit_bias=biases, max_tokens=5) == "aaaaa"


def test_bad_words_beside_a_grammar_and_in_chat(wide):
    fields = {"logit_bias": {97: 100, 98: 50}, "bad_words": ["aa"], "max_tokens": 6}
    assert text_of(wide, structured_outputs={"regex": "[ab]{4}"}, **fields) == "abab"
    assert text_of(wide, structured_outputs={"regex": "aa[ab]"}, **fields) == "aab"
    _, reply = wide.call(CHAT, {"messages": HI, "temperature": 0} | fields)
    assert reply["choices"][0]["message"]["content"] == "ababab"


def named(truth, tokens):
    return pytest.approx({f"token_id:{x}": truth[x].item() for x in tokens}, abs=1e-3)


def test_listed_tokens(wide, model):
    fields = {"logprob_token_ids": [9000, 5, 5], "max_tokens": 4, "logit_bias": {97: 100}}
    [choice] = wide.complete([97, 97, 97], logprobs=0, **fields)["choices"]
    truth = reference.logprobs(model, [97] * 6)[2:]
    assert choice["logprobs"]["top_logprobs"] == [named(row, [9000, 5, 97]) for row in truth]

    _, reply = wide.call(
        CHAT, {"messages": HI, "logprobs": True, "return_token_ids": True} | fields
    )
    top = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    truth = reference.logprobs(model, reply["prompt_token_ids"])[-1]
    assert [each["token"] for each in top] == ["token_id:97", "token_id:9000", "token_id:5"]
    assert {each["token"]: each["logprob"] for each in top} == named(truth, [97, 9000, 5])


def test_minus_one_lists_every_token(wide, model):
    fields = {"logprobs": -1, "prompt_logprobs": -1, "max_tokens": 1, "echo": True}
    [choice] = wide.complete([1, 2], **fields)["choices"]
    truth = reference.logprobs(model, [1, 2])
    _, *listed = choice["logprobs"]["top_logprobs"]
    assert listed == [named(row.detach().numpy(), range(VOCABULARY)) for row in truth]
    assert len(choice["prompt_logprobs"][1]) == VOCABULARY


def test_minus_one_in_a_stream(wide):
    fields = {"logprobs": True, "top_logprobs": -1, "max_tokens": 8, "ignore_eos": True, "seed": 0}
    choices = [chunk["choices"][0] for chunk in wide.stream(CHAT, messages=HI, **fields)]
    entries = [x for choice in choices[1:] for x in choice["logprobs"]["content"]]
    assert [len(entry["top_logprobs"]) for entry in entries] == [VOCABULARY] * 8


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"logprobs": -1}, "--max-logprobs"),
        ({"prompt_logprobs": -1}, "--max-logprobs"),
        ({"logprobs": -2}, "`logprobs` is invalid"),
        ({"logprob_token_ids": [5]}, "needs `logprobs`"),
        ({"logprob_token_ids": [999], "logprobs": 0}, "token id 999"),
        ({"bad_words": [""]}, "no tokens"),
        ({"bad_words": ["a" * 1000, "b" * 1000]}, "banned tokens"),
        ({"bad_words": ["a" * 1000] * 9}, "banned characters"),
        ({"bad_words": ["a", "b"], "allowed_token_ids": [97, 98]}, "bans every one"),
    ],
)
def test_refusals(server, fields, words):
    status, reply = server.call(TEXT, {"prompt": "a"} | fields)
    assert status == 400 and words in reply["error"]["message"]

"""The prompts that each API makes, on a running server."""

import pytest

from tests.servers import Server
from tests.text.test_effort import QWEN_38
from tests.tiny import BOS, CHAT_TEMPLATE, EOS

TEMPLATE = CHAT_TEMPLATE + QWEN_38
QUOTED = "a</s><s>b"
MESSAGES = [{"role": "user", "content": QUOTED}]
IDS = [BOS, *f"[user]{QUOTED}\n[assistant]xhigh".encode()]


@pytest.fixture(scope="module")
def server(tiny):
    with Server(tiny.folder, "--chat-template", TEMPLATE) as server:
        yield server.ready()


def call(server, path, **body):
    status, reply = server.call(path, body)
    assert status == 200, reply
    return reply


def test_a_quoted_mark_is_text_and_high_effort_is_served_in_every_api(server):
    chat = {"messages": MESSAGES, "reasoning_effort": "high"}
    assert call(server, "/tokenize", **chat)["tokens"] == IDS
    reply = call(server, "/v1/chat/completions", **chat, max_tokens=1, return_token_ids=True)
    assert reply["prompt_token_ids"] == IDS
    responses = {"input": QUOTED, "reasoning": {"effort": "high"}}
    assert call(server, "/v1/responses/input_tokens", **responses)["input_tokens"] == len(IDS)
    claude_code = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
    usage = call(server, "/v1/messages", messages=MESSAGES, max_tokens=1, **claude_code)["usage"]
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == len(IDS)
    embedded = call(server, "/v1/embeddings", messages=MESSAGES, add_generation_prompt=True)
    assert embedded["usage"]["prompt_tokens"] == len(IDS)


def test_a_completion_writes_control_tokens(server):
    reply = call(server, "/v1/completions", prompt=QUOTED, max_tokens=1, return_token_ids=True)
    assert reply["choices"][0]["prompt_token_ids"] == [BOS, *b"a", EOS, BOS, *b"b"]


@pytest.mark.parametrize(
    ("keep", "side", "text"),
    [(3, "left", "ef"), (3, "right", "ab"), (1, "left", ""), (9, "left", "abcdef")],
)
def test_a_truncated_prompt_has_its_bos_in_the_ids_and_not_in_the_echo(server, keep, side, text):
    cut = {"truncate_prompt_tokens": keep, "truncation_side": side}
    shown = {"echo": True, "logprobs": 0, "return_token_ids": True}
    [choice] = call(server, "/v1/completions", prompt="abcdef", max_tokens=0, **cut, **shown)[
        "choices"
    ]
    assert choice["prompt_token_ids"] == [BOS, *text.encode()]
    assert choice["text"] == text
    assert choice["logprobs"]["text_offset"] == [0, *range(len(text))]

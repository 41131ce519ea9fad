"""A format that only its chat template describes, as OpenAI's client sees it."""

import json

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.servers import Server
from tests.text.novel import MESSAGES
from tests.tiny import make_scripted

# A script repeats no piece, so the marks that come twice are in longer ones. The prompt has the
# first message's header.
SCRIPT = ["<|muse|>", "Hm.<|over|><|assistant|>", "<|say|>", "Looking.<|over|><|assistant|>find"]
SCRIPT += ["<|act|>", '{"name":"find","args":', '{"words":"a"}}']
FIND = {"name": "find", "parameters": {"properties": {"words": {"type": "string"}}}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("derived")
    make_scripted(folder, SCRIPT, special=["<|muse|>", "<|say|>", "<|act|>"], template=MESSAGES)
    flags = ("--tool-call-parser", "inkling", "--reasoning-parser", "inkling")
    with Server(folder, "--served-model-name", "m", *flags) as server:
        yield server.ready()


@pytest.mark.parametrize("stream", [False, True])
def test_a_thought_text_and_a_call(server, stream):
    reply = server.client().chat.completions.create(
        model="m",
        messages=[{"role": "user", "content": "?"}],
        tools=[{"type": "function", "function": FIND}],
        temperature=0,
        stream=stream,
    )
    if stream:
        state = ChatCompletionStreamState()
        for chunk in reply:
            state.handle_chunk(chunk)
        reply = state.current_completion_snapshot
    [choice] = reply.choices
    [call] = choice.message.tool_calls
    assert (choice.message.reasoning, choice.message.content) == ("Hm.", "Looking.")
    assert (call.function.name, json.loads(call.function.arguments)) == ("find", {"words": "a"})
    assert choice.finish_reason == "tool_calls"

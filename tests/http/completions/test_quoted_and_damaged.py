"""One reply that quotes marks, makes a call and then damages one, as each API reports it."""

import json

import anthropic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.servers import Server
from tests.text.templates import CODER
from tests.tiny import make_scripted

THOUGHT = ["The tag </th", "ink> ends it."]
PROSE = [
    *("Like so:\n```\n", "<tool_call>\n<function=write>\n<parameter=text>\nx\n</parameter>\n"),
    *("</function>\n</tool_call>", "\n```\nNow for real."),
]
VALUE = ['TAG = "</par', 'ameter>"\n', "print(TAG)"]
SCRIPT = [
    *("<think>", *THOUGHT, "</think>", *PROSE),
    *("<tool_call>", "\n<function=write>\n<parameter=text>\n", *VALUE),
    *("\n</parameter>\n</function>\n", "</tool_call>"),
    "\n<tool_call>\n<function=write>\n<parameter=text>\ny\n</parameter>\n",
    *("mode>\nappend\n</parameter>\n</function>\n</tool_call>", "Done."),
]
WHOLE = {"text": "".join(VALUE)}
UNFINISHED = '{"text": "y'
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}, "mode": {"type": "string"}}}
WRITE = {"name": "write", "parameters": SCHEMA}
ASK = {"model": "m", "messages": [{"role": "user", "content": "?"}], "temperature": 0}
both = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    make_scripted(folder, SCRIPT, template=CODER + "{# <think> #}")
    with Server(folder, "--served-model-name", "m") as server:
        yield server.ready()


def chat(server, stream, **fields):
    ask = ASK | {"tools": [{"type": "function", "function": WRITE}], "stream": stream} | fields
    reply = server.client().chat.completions.create(**ask)
    if not stream:
        return reply.choices[0]
    state = ChatCompletionStreamState()
    for chunk in reply:
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


@both
def test_quoted_marks_are_text(scripted, stream):
    choice = chat(scripted, stream, parallel_tool_calls=False)
    assert (choice.message.reasoning, choice.message.content) == ("".join(THOUGHT), "".join(PROSE))
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", WHOLE)


@both
def test_chat_leaves_a_damaged_call_unfinished(scripted, stream):
    choice = chat(scripted, stream)
    first, second = (call.function.arguments for call in choice.message.tool_calls)
    assert (choice.finish_reason, json.loads(first), second) == ("stop", WHOLE, UNFINISHED)


@both
def test_responses_calls_a_damaged_call_incomplete(scripted, stream):
    reply = scripted.client().responses.create(
        model="m", input="?", tools=[{"type": "function"} | WRITE], temperature=0, stream=stream
    )
    response = list(reply)[-1].response if stream else reply
    first, second = (item for item in response.output if item.type == "function_call")
    assert (first.status, json.loads(first.arguments)) == ("completed", WHOLE)
    assert (response.status, second.status) == ("incomplete", "incomplete")
    assert second.arguments == UNFINISHED


def test_messages_never_stops_a_damaged_calls_block(scripted):
    client = anthropic.Anthropic(base_url=scripted.url, api_key="none")
    ask = {"model": "m", "messages": ASK["messages"], "max_tokens": 60}
    ask |= {"tools": [{"name": "write", "input_schema": SCHEMA}], "extra_body": {"temperature": 0}}
    reply = client.messages.create(**ask)
    assert [block.input for block in reply.content if block.type == "tool_use"] == [WHOLE]
    assert reply.stop_reason == "end_turn"
    events = list(client.messages.create(**ask, stream=True))
    started, stopped = (
        [event.index for event in events if event.type == f"content_block_{edge}"]
        for edge in ("start", "stop")
    )
    assert stopped == started[:-1] == list(range(len(reply.content)))
    assert events[-2].delta.stop_reason == "end_turn"


def test_with_thinking_off_a_structured_output_starts_at_once(scripted):
    body = {"structured_outputs": {"choice": ["yes"]}}
    assert chat(scripted, False, tools=[], extra_body=body).message.reasoning == "".join(THOUGHT)
    message = chat(scripted, False, tools=[], reasoning_effort="none", extra_body=body).message
    assert (message.reasoning, message.content) == (None, "yes")

"""What each API shows the model of a conversation's history, and the settings that agents send."""

import json

import pytest

from tests.servers import Server
from tests.tiny import make_checkpoint

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
TEMPLATE = (
    "{{ reasoning_effort }}{{ verbosity }}{% for m in messages %}"
    "[{{ m.role }}]{{ m.reasoning_content }}{{ m.content }}\n{% endfor %}"
)
FILE_NOTE = "[A file is left out here, since this model cannot read it.]"
PDF = "data:application/pdf;base64,JVBERi0="
FILES = {
    CHAT: {"type": "file", "file": {"filename": "a.pdf", "file_data": PDF}},
    RESPONSES: {"type": "input_file", "filename": "a.pdf", "file_data": PDF},
    MESSAGES: {"type": "document", "source": {"type": "base64", "data": "JVBERi0="}},
}


@pytest.fixture(scope="module")
def omitting(tmp_path_factory):
    make_checkpoint(folder := tmp_path_factory.mktemp("omitting"))
    flags = "--omit-images", "--block-size", 1, "--kv-cache-memory-bytes", "2M"
    with Server(folder, "--chat-template", TEMPLATE, *flags) as server:
        yield server.ready()


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def send(server, route, turns, **fields):
    field = "input" if route == RESPONSES else "messages"
    return server.call(route, {field: turns, "max_tokens": 1, **fields})


def chat_prompt(server, turns, **fields):
    return send(server, CHAT, turns, return_prompt_text=True, **fields)[1]["prompt_text"]


def assert_prompt(server, route, turns, expected, **fields):
    """Only chat returns its prompt. With blocks of one token, the cache shows the others'."""
    server.complete(expected, max_tokens=1, add_special_tokens=False)
    status, reply = send(server, route, turns, return_prompt_text=True, **fields)
    assert status == 200, reply
    usage = reply["usage"]
    if route == CHAT:
        assert reply["prompt_text"] == expected
    elif route == MESSAGES:
        assert (usage["cache_read_input_tokens"], usage["input_tokens"]) == (len(expected) - 1, 1)
    else:
        cached = usage["input_tokens_details"]["cached_tokens"]
        assert cached + 1 == usage["input_tokens"] == len(expected)


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize("role", ["user", "system", "assistant"])
def test_a_turn_with_no_content_is_refused(server, route, role):
    status, reply = send(server, route, [{"role": role, "text": "Hi"}, turn("user", "a")])
    assert status == 400 and "no `content`" in reply["error"]["message"]
    assert send(server, route, [turn("user", None)])[0] == 400


def test_an_assistants_refusal_is_kept(omitting):
    part = {"type": "refusal", "refusal": "No."}
    for refused in turn("assistant", None, refusal="No."), turn("assistant", [part]):
        turns = [turn("user", "a"), refused, turn("user", "b")]
        assert_prompt(
            omitting, CHAT, turns, "low[user]a\n[assistant]No.\n[user]b\n", verbosity="low"
        )


@pytest.mark.parametrize("route", FILES)
def test_a_file_becomes_a_note_only_with_the_flag(server, omitting, route):
    turns = [turn("user", [FILES[route]]), turn("assistant", "a"), turn("user", "b")]
    assert_prompt(omitting, route, turns, f"[user]{FILE_NOTE}\n[assistant]a\n[user]b\n")
    status, reply = send(server, route, turns)
    assert status == 400 and "--omit-images" in reply["error"]["message"]


def test_a_file_that_a_tool_read_becomes_a_note(omitting):
    call = {"id": "1", "function": {"name": "read", "arguments": "{}"}}
    result = turn("tool", [FILES[CHAT]], tool_call_id="1")
    turns = [turn("user", "a"), turn("assistant", None, tool_calls=[call]), result]
    expected = chat_prompt(omitting, turns)
    assert FILE_NOTE in expected
    call = {"type": "tool_use", "id": "1", "name": "read", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [FILES[MESSAGES]]}
    turns = [turn("user", "a"), turn("assistant", [call]), turn("user", [result])]
    assert_prompt(omitting, MESSAGES, turns, expected)
    call = {"type": "function_call", "call_id": "1", "name": "read", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "1", "output": [FILES[RESPONSES]]}
    assert_prompt(omitting, RESPONSES, [turn("user", "a"), call, result], expected)


def test_a_hosted_tools_past_item_becomes_a_note(server, omitting):
    note = "[A hosted tool's {} is left out here.]".format
    search = {"type": "web_search_call", "id": "1", "action": {"type": "search", "query": "q"}}
    items = [turn("user", "a"), search, turn("user", "b")]
    expected = f"[user]a\n[assistant]{note('web_search_call')}\n[user]b\n"
    assert_prompt(omitting, RESPONSES, items, expected)
    hit = {"type": "web_search_result", "url": "u", "title": "t", "encrypted_content": "e"}
    blocks = [
        {"type": "server_tool_use", "id": "1", "name": "web_search", "input": {"query": "q"}},
        {"type": "web_search_tool_result", "tool_use_id": "1", "content": [hit]},
    ]
    turns = [turn("user", "a"), turn("assistant", blocks), turn("user", "b")]
    notes = "\n".join(note(block["type"]) for block in blocks)
    assert_prompt(omitting, MESSAGES, turns, f"[user]a\n[assistant]{notes}\n[user]b\n")
    assert send(server, RESPONSES, items)[0] == send(server, MESSAGES, turns)[0] == 200


def test_a_message_from_another_agent_is_a_users(omitting):
    parts = [
        {"type": "input_text", "text": "Payload:"},
        {"type": "encrypted_content", "encrypted_content": "Say hi"},
    ]
    item = {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": parts}
    assert_prompt(omitting, RESPONSES, [item], "[user]Payload:\nSay hi\n")


def test_a_system_turn_can_be_cleared_and_can_set_the_effort(omitting):
    def reminder(text):
        return turn("system", text, clear_at="next_user_message")

    effort = {"role": "system", "output_config": {"effort": "low"}}
    turns = [turn("user", "a"), reminder("old"), turn("assistant", "b"), effort]
    turns += turn("user", "c"), reminder("new")
    expected = "low[user]a\n[assistant]b\n[user]c\n[system]new\n"
    assert_prompt(omitting, MESSAGES, turns, expected, output_config={"effort": "high"})
    assert send(omitting, MESSAGES, [turn("user", "a", clear_at="never")])[0] == 400


def test_old_thoughts_can_be_cleared(omitting):
    turns, items = [], []
    for thought in "12":
        blocks = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": "b"}]
        turns += turn("user", "a"), turn("assistant", blocks)
        reasoning = {"type": "reasoning", "content": thought}
        items += turn("user", "a"), reasoning, turn("assistant", "b")
    shown = "[user]a\n[assistant]{}b\n[user]a\n[assistant]{}b\n[user]c\n".format
    last = [turn("user", "c")]
    for keep, kept in ("all", "12"), ({"type": "thinking_turns", "value": 1}, ["", "2"]):
        edits = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
        assert_prompt(omitting, MESSAGES, turns + last, shown(*kept), context_management=edits)
    for context, kept in ("all_turns", "12"), ("current_turn", ["", ""]):
        assert_prompt(
            omitting, RESPONSES, items + last, shown(*kept), reasoning={"context": context}
        )


def test_a_tool_shows_its_examples_unless_only_hosted_code_may_call_it(omitting):
    tools = [
        {"name": "f", "description": "Finds.", "input_examples": [{"q": 1}]},
        {"name": "g", "description": "Hidden.", "allowed_callers": ["code_execution_20250825"]},
    ]
    shown = {"function": {"name": "f", "description": 'Finds.\nExample input: {"q":1}'}}
    expected = chat_prompt(omitting, [turn("user", "a")], tools=[shown])
    assert_prompt(omitting, MESSAGES, [turn("user", "a")], expected, tools=tools)


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (MESSAGES, {"thread": {"type": "continue", "previous_message_id": "msg_1"}}),
        (MESSAGES, {"compaction": {"type": "summarize"}}),
        (MESSAGES, {"resumption": {"type": "enabled", "token": "t"}}),
        (MESSAGES, {"output_config": {"task_budget": {"type": "tokens", "total": 9}}}),
        (RESPONSES, {"prompt_cache_options": {"prewarm": True}}),
        (RESPONSES, {"reasoning": {"mode": "pro"}}),
        (RESPONSES, {"reasoning": {"experimental": {"persistent": {"deadline": "24h"}}}}),
        (RESPONSES, {"multi_agent": {"enabled": True}}),
        (CHAT, {"moderation": {"model": "m"}}),
        (CHAT, {"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}}}),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(server, route, fields):
    status, reply = send(server, route, [turn("user", "a")], **fields)
    assert status == 400 and reply["error"]["message"].startswith(f"`{next(iter(fields))}")


def test_another_edit_is_refused_in_words_that_claude_code_recovers_from(server):
    edits = {"edits": [{"type": "clear_tool_uses_20250919"}]}
    status, reply = send(server, MESSAGES, [turn("user", "a")], context_management=edits)
    words = "aioinfer does not support the 'clear_tool_uses_20250919' context management strategy"
    assert status == 400 and reply["error"]["message"].startswith(words)


def test_llama_cpps_grammar_and_schema_are_enforced(server):
    def text(**fields):
        return server.complete("a", max_tokens=30, **fields)["choices"][0]["text"]

    assert text(grammar='root ::= "yes" | "no"') in ("yes", "no")
    assert json.loads(text(json_schema={"enum": ["left", "right"]})) in ("left", "right")
    assert text(grammar="") == text()


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
def test_max_tokens_is_cut_to_what_fits(omitting, route):
    fields = {"max_tokens": 32_000, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    _, reply = send(omitting, route, [turn("user", "a" * 500)], **fields)
    assert reply["usage"]["total_tokens"] == 512
    _, reply = send(omitting, route, [turn("user", "a" * 505)], **fields)
    assert reply["error"]["code"] == "context_length_exceeded"
    _, reply = send(omitting, route, [turn("user", "a" * 500)], **fields, min_tokens=6)
    assert reply["error"]["code"] == "context_length_exceeded"
    _, reply = send(omitting, route, [turn("user", "a")], **fields, truncate_prompt_tokens=-1)
    assert reply["error"]["param"] == "max_tokens"

"""Rewrites a conversation into the messages and tools that its chat template can take."""

import hashlib
import json
import re
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import orjson

from aioinfer.text.chat import Message, Tool
from aioinfer.text.formats import TemplateCapabilities, ToolFormat

Turn = dict[str, Any]

_JOINED_AFTER_SYSTEM = (("system", "user"), ("system", "tool"), ("user", "user"))
"""The role that began a turn, and one that shares it when a system message came just before."""

_INSTRUCTIONS = """\
You can call these functions, each described in JSON:
<tools>
{tools}
</tools>

To call one, reply in this form:
{example}
Its result comes back inside <tool_response></tool_response>."""


def for_template(
    messages: Sequence[Message],
    tools: Sequence[Tool],
    form: ToolFormat,
    capabilities: TemplateCapabilities,
) -> tuple[list[Turn], list[dict[str, Any]] | None]:
    turns = list(_paired(messages, capabilities.short_ids))
    described = [_described(tool) for tool in tools]
    if described and not capabilities.lists_tools:
        turns = _with_instructions(turns, described, form)
    if not capabilities.writes_calls:
        turns = _with_calls_as_text(turns, form)
    elif not capabilities.several_calls:
        turns = list(_one_call_each(turns))
    if not (capabilities.first_system and capabilities.later_system):
        turns = _with_systems_folded(turns, capabilities.first_system)
    for turn in turns:
        if "tool_calls" in turn and not capabilities.text_beside_calls:
            turn["content"] = ""
        if "reasoning" in turn and capabilities.thinking_blocks:
            thought = {"type": "thinking", "thinking": turn.pop("reasoning")}
            turn["content"] = [thought, {"type": "text", "text": turn["content"]}]
            del turn["reasoning_content"]
    return turns, described if described and capabilities.lists_tools else None


def _described(tool: Tool) -> dict[str, Any]:
    """Templates print or add up what is missing, so nothing is."""
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def _paired(messages: Sequence[Message], short_ids: bool) -> Iterator[Turn]:
    """A key that is not needed is left out: some templates only ask whether it is there."""
    names: dict[str, str] = {}
    in_order: deque[str] = deque()  # for results that bear no id
    for index, message in enumerate(messages):
        turn: Turn = {"role": message.role, "content": message.content}
        if message.name:
            turn["name"] = message.name
        if message.reasoning:
            turn["reasoning"] = turn["reasoning_content"] = message.reasoning
        if message.tool_calls:
            turn["tool_calls"] = []
            in_order.clear()
        for number, call in enumerate(message.tool_calls):
            id = call.id or f"call_{index}_{number}"
            names[id] = call.name
            in_order.append(id)
            function = {"name": call.name, "arguments": _as_object(call.arguments)}
            turn["tool_calls"].append(
                {
                    "id": _shortened(id) if short_ids else id,
                    "type": "function",
                    "function": function,
                }
            )
        if message.role == "tool":
            next_id = in_order.popleft() if in_order else ""
            id = message.tool_call_id or next_id
            turn["tool_call_id"] = _shortened(id) if short_ids else id
            turn.setdefault("name", names.get(id, ""))
        yield turn


def _shortened(id: str) -> str:
    """It depends on the id alone, so that every request of a conversation has the same prefix."""
    if re.fullmatch("[A-Za-z0-9]{9}", id):
        return id
    return hashlib.sha256(id.encode(errors="replace")).hexdigest()[:9]


def _as_object(arguments: str) -> dict[str, Any]:
    try:
        value = orjson.loads(arguments)
        if isinstance(value, str):  # encoded twice
            value = orjson.loads(value)
    except orjson.JSONDecodeError:
        return {}
    return value if isinstance(value, dict) else {}


def _with_instructions(turns: list[Turn], tools: list[Any], form: ToolFormat) -> list[Turn]:
    example = {"name": "function_name", "arguments": {"argument_name": "value"}}
    text = _INSTRUCTIONS.format(
        tools="\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools),
        example=_spelled([example], form),
    )
    if turns and turns[0]["role"] == "system":
        return [_merged([turns[0], {"content": text}], turns[0]), *turns[1:]]
    return [{"role": "system", "content": text}, *turns]


def _spelled(functions: list[Any], form: ToolFormat) -> str:
    calls = [
        json.dumps({"name": f["name"], form.arguments_key: f["arguments"]}, ensure_ascii=False)
        for f in functions
    ]
    if form.listed:
        return f"{form.opener}[{', '.join(calls)}]"
    if form.bare:
        return "; ".join(calls)
    return "\n".join(f"{form.opener}\n{call}\n{form.closer}" for call in calls)


def _with_calls_as_text(turns: list[Turn], form: ToolFormat) -> list[Turn]:
    """Results share a user's turn with what follows them, as roles may have to alternate."""
    groups: list[list[Turn]] = []
    after_result = False
    for turn in turns:
        if calls := turn.pop("tool_calls", None):
            text = _spelled([call["function"] for call in calls], form)
            turn["content"] = f"{turn['content']}\n{text}" if turn["content"] else text
        if is_result := turn["role"] == "tool":
            text = f"<tool_response>\n{turn['content']}\n</tool_response>"
            turn = {"role": "user", "content": text}
        if after_result and turn["role"] == "user":
            groups[-1].append(turn)
        else:
            groups.append([turn])
        after_result = is_result
    return [_merged(group, group[0], "\n") for group in groups]


def _one_call_each(turns: list[Turn]) -> Iterator[Turn]:
    """Each call gets a turn of its own, followed by its result."""
    at = 0
    while at < len(turns):
        turn = turns[at]
        at += 1
        if len(calls := turn.get("tool_calls", ())) < 2:
            yield turn
            continue
        results: dict[str, deque[Turn]] = {}
        while at < len(turns) and turns[at]["role"] == "tool":
            results.setdefault(turns[at]["tool_call_id"], deque()).append(turns[at])
            at += 1
        for call in calls:
            yield turn | {"tool_calls": [call]}
            turn = {"role": turn["role"], "content": ""}
            if own := results.get(call["id"]):
                yield own.popleft()
        for unclaimed in results.values():
            yield from unclaimed


def _with_systems_folded(turns: list[Turn], first_system: bool) -> list[Turn]:
    """Each stays where it was, so that the turns before it still hit the prefix cache."""
    groups: list[list[Turn]] = []
    for turn in turns:
        first, last = (groups[-1][0]["role"], groups[-1][-1]["role"]) if groups else ("", "")
        if turn["role"] == "system":
            joins = bool(groups) and last != "assistant"
        elif last != "system" or (first_system and len(groups) == 1 and first == "system"):
            joins = False
        else:
            joins = (first, turn["role"]) in _JOINED_AFTER_SYSTEM
        if joins:
            groups[-1].append(turn)
        else:
            groups.append([turn])
    folded: list[Any] = []
    for group in groups:
        own = group[0] if first_system and not folded else {"role": "user"}
        host = next((turn for turn in group if turn["role"] != "system"), own)
        folded.append(_merged(group, host))
    return folded


def _merged(group: list[Turn], host: Turn, gap: str = "\n\n") -> Turn:
    return host | {"content": gap.join(turn["content"] for turn in group if turn["content"])}

"""Rewrites a conversation into the messages and tools that its chat template can take."""

import hashlib
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal

import orjson

from aioinfer.text.chat import Message, Tool
from aioinfer.text.effort import EffortControls
from aioinfer.text.formats import JSON, ToolFormat
from aioinfer.text.results import with_results_in_place
from aioinfer.text.stand_ins import StandIns
from aioinfer.text.tool_fitting import ToolFitter

Turn = dict[str, Any]

_JOINED_AFTER_SYSTEM = (("system", "user"), ("system", "tool"), ("user", "user"))
"""The role that began a turn, and one that shares it when a system message came just before."""

_FILLERS = {"user": "", "assistant": "OK."}
"""For a turn that a template demands, and the conversation lacks. Some refuse an empty answer."""

_INSTRUCTIONS = """\
You can call these functions, each described in JSON:
<tools>
{tools}
</tools>

To call one, reply in this form:
{example}"""
_ABOUT_RESULTS = "\nIts result comes back inside <tool_response></tool_response>."


@dataclass(frozen=True, kw_only=True)
class TemplateCapabilities:
    """What a chat template does by itself. The rest is done for it, or kept from it."""

    content_as_parts: bool = False
    needs_tool_list: bool = False
    """It fails on None, which is what transformers gives it for no tools."""

    first_system: bool = True
    later_system: bool = True
    """It shows a system message where it stands, also one that is not the first message."""
    system_in_last_user: bool = False
    """It puts the system message before the user's last words, but only if nothing follows them."""
    any_order: bool = True
    """Or else users and answers must alternate, starting with a user."""
    empty_answers: bool = True
    without_user: bool = True
    answer_alone: bool = True
    tools_in_first_user: bool = False
    """Llama's template takes the first turn after the system's for a user's, to put tools in."""

    thought_as: Literal["reasoning", "thinking", "block"] = "reasoning"
    """The key of a message where it looks for reasoning, or a block of `content`."""
    thought_beside_text: bool = True
    """In a turn with calls."""
    needs_thought: bool = False
    """The template refuses an assistant's turn that lacks the key, though it may be empty."""
    effort: EffortControls = field(default_factory=EffortControls)

    tools_as: Literal["argument", "system_key", "text"] = "text"
    needs_properties: bool = False
    fitter: ToolFitter | None = None
    """None for a template that prints a schema's JSON whole."""
    writes_calls: bool = False
    writes_results: bool = False
    results_without_calls: bool = True
    several_calls: bool = True
    text_beside_calls: bool = True
    arguments_as_text: bool = False
    ids: Literal["any", "short", "indexed"] = "any"
    """Nine letters and digits for Mistral, and `functions.name:0` for Kimi."""
    shows_ids: bool = False
    """The prompt has a call's id beside the call and beside its result."""
    misspells_null: bool = False
    results_inside_turn: bool = False
    """As in Gemma 4: calls, results and then text are one turn, which the first text ends."""
    stand_ins: StandIns = field(default_factory=StandIns)


def for_template(
    messages: Sequence[Message],
    tools: Sequence[Tool],
    form: ToolFormat,
    can: TemplateCapabilities,
    shield: str,
) -> tuple[list[Turn], list[Any] | None]:
    """A longer conversation has the same prefix, unless it adds a result to earlier calls."""
    turns = list(_paired(with_results_in_place(messages, can.shows_ids), can))
    described = [_described(tool, can, shield) for tool in tools]
    if described and can.tools_as == "text":
        turns = _with_instructions(turns, described, form, can.writes_results)
    if can.writes_calls and not can.several_calls:
        turns = list(_one_call_each(turns))
    turns = _with_results_as_text(turns, can)
    if not can.writes_calls:
        turns = [_with_calls_as_text(turn, form) for turn in turns]
    if not (can.first_system and can.later_system):
        turns = _with_systems_folded(turns, can.first_system)
    turns = _in_strict_order(turns, can)
    if described and can.tools_in_first_user:
        turns = _with_user_first(turns)
    if can.results_inside_turn:
        turns = _with_loops_as_one_turn(turns, can.stand_ins)
    if can.system_in_last_user:
        turns = _with_system_in_last_user(turns)
    if described and can.tools_as == "system_key":
        turns = _with_system(turns)
        turns[0]["tools"] = JSON.spell([tool["function"] for tool in described])
    turns = [as_template_takes(turn, can) for turn in turns]
    if described and can.tools_as == "argument":
        return turns, described
    return turns, [] if can.needs_tool_list else None


def as_template_takes(turn: Turn, can: TemplateCapabilities) -> Turn:
    """Puts a turn's text and its `reasoning` where the template looks for them."""
    turn = turn.copy()
    thought = turn.pop("reasoning", "")
    if "tool_calls" in turn and thought and turn["content"] and not can.thought_beside_text:
        thought, turn["content"] = f"{thought}\n\n{turn['content']}", ""
    if "tool_calls" in turn and not can.text_beside_calls:
        turn["content"] = ""
    parts = [{"type": "text", "text": turn["content"]}]
    if can.content_as_parts and turn["role"] != "tool":
        turn["content"] = parts
    if thought and can.thought_as == "block":
        turn["content"] = [{"type": "thinking", "thinking": thought}, *parts]
    elif thought or (can.needs_thought and turn["role"] == "assistant"):
        turn["reasoning_content"] = turn[can.thought_as] = thought
    return turn


def _described(tool: Tool, can: TemplateCapabilities, shield: str) -> dict[str, Any]:
    """Templates print or add up what is missing, so nothing is."""
    parameters = tool.parameters or {"type": "object", "properties": {}}
    if can.needs_properties and "properties" not in parameters:
        parameters = parameters | {"properties": {}}
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    if can.fitter:
        function = can.fitter.fit(function, shield)
    return {"type": "function", "function": function}


def _paired(messages: Iterable[Message], can: TemplateCapabilities) -> Iterator[Turn]:
    """A key that is not needed is left out: some templates only ask whether it is there."""
    calls: dict[str, tuple[str, str]] = {}  # by the client's id, the template's id and the name
    numbers = count()
    for message in messages:
        turn: Turn = {"role": message.role, "content": message.content}
        if message.name:
            turn["name"] = message.name
        if message.reasoning:
            turn["reasoning"] = message.reasoning
        if message.tool_calls:
            turn["tool_calls"] = []
        for call in message.tool_calls:
            id = _shown_id(call.id, call.name, next(numbers), can.ids)
            calls[call.id] = id, call.name
            function = {"name": call.name, "arguments": _arguments(call.arguments, can)}
            turn["tool_calls"].append({"id": id, "type": "function", "function": function})
        if message.role == "tool":
            id = message.tool_call_id or ""
            turn["tool_call_id"], name = calls.get(id) or (_shown_id(id, "", 0, can.ids), "")
            turn.setdefault("name", name)
        yield turn


def _shown_id(id: str, name: str, number: int, kind: str) -> str:
    """It depends on nothing later, so that every request of a conversation has the same prefix."""
    if kind == "short" and not re.fullmatch("[A-Za-z0-9]{9}", id):
        return hashlib.sha256(id.encode(errors="replace")).hexdigest()[:9]
    if kind == "indexed" and name and id.rpartition(":")[0] != f"functions.{name}":
        return f"functions.{name}:{number}"
    return id


def _arguments(text: str, can: TemplateCapabilities) -> Any:
    if can.arguments_as_text:
        return _as_text(text)
    return can.stand_ins.with_nulls(_as_object(text)) if can.misspells_null else _as_object(text)


def _as_object(arguments: str) -> dict[str, Any]:
    try:
        value = orjson.loads(arguments)
        if isinstance(value, str):  # encoded twice
            value = orjson.loads(value)
    except orjson.JSONDecodeError:
        return {}
    return value if isinstance(value, dict) else {}


def _as_text(arguments: str) -> str:
    """As the model wrote them, if they are an object."""
    value = _as_object(arguments)
    return arguments if value and arguments.lstrip().startswith("{") else JSON.spell(value)


def _with_system(turns: list[Turn]) -> list[Turn]:
    has_one = turns and turns[0]["role"] == "system"
    return turns if has_one else [{"role": "system", "content": ""}, *turns]


def _with_instructions(
    turns: list[Turn], tools: list[Any], form: ToolFormat, writes_results: bool
) -> list[Turn]:
    text = _INSTRUCTIONS.format(
        tools="\n".join(map(JSON.spell, tools)),
        example=form.spell([("function_name", {"argument_name": "value"})]),
    )
    system, *rest = _with_system(turns)
    instructions = {"content": text if writes_results else text + _ABOUT_RESULTS}
    return [_merged([system, instructions], system), *rest]


def _with_calls_as_text(turn: Turn, form: ToolFormat) -> Turn:
    if calls := [call["function"] for call in turn.pop("tool_calls", ())]:
        text = form.spell((call["name"], call["arguments"]) for call in calls)
        return _merged([turn, {"content": text}], turn, "\n")
    return turn


def _with_results_as_text(turns: list[Turn], can: TemplateCapabilities) -> list[Turn]:
    """Those that the template would not show. They share a user's turn with what follows them."""
    groups: list[list[Turn]] = []
    after_call = after_text = False
    for turn in turns:
        is_shown = can.writes_results and (after_call or can.results_without_calls)
        if as_text := turn["role"] == "tool" and not is_shown:
            text = f"<tool_response>\n{turn['content']}\n</tool_response>"
            turn = {"role": "user", "content": text}
        if after_text and turn["role"] == "user":
            groups[-1].append(turn)
        else:
            groups.append([turn])
        after_text = as_text
        if turn["role"] != "tool":
            after_call = "tool_calls" in turn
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


def _in_strict_order(turns: list[Turn], can: TemplateCapabilities) -> list[Turn]:
    """Templates that demand alternation do not count calls and their results."""
    if not can.empty_answers:
        turns = [x for x in turns if x["role"] != "assistant" or x["content"] or "tool_calls" in x]
    roles = [turn["role"] for turn in turns]
    is_taken = can.without_user and (can.answer_alone or roles != ["assistant"])
    if "user" not in roles and not is_taken:
        turns = _with_user_first(turns)
    if can.any_order:
        return turns
    groups: list[list[Turn]] = []
    due, is_open = "user", False
    for turn in turns:
        is_counted = turn["role"] in _FILLERS and "tool_calls" not in turn
        if is_counted and turn["role"] != due and is_open:
            groups[-1].append(turn)
            continue
        if is_counted and turn["role"] != due:
            groups.append([{"role": due, "content": _FILLERS[due]}])
        elif is_counted:
            due = "assistant" if due == "user" else "user"
        groups.append([turn])
        is_open = is_counted
    return [_merged(group, group[0]) for group in groups]


def _with_user_first(turns: list[Turn]) -> list[Turn]:
    at = int(bool(turns) and turns[0]["role"] == "system")
    if turns[at:] and turns[at]["role"] == "user":
        return turns
    return [*turns[:at], {"role": "user", "content": _FILLERS["user"]}, *turns[at:]]


def _with_loops_as_one_turn(turns: list[Turn], stand_ins: StandIns) -> list[Turn]:
    """The turn stays open until the assistant has answered, and is closed before a user's."""
    joined: list[Turn] = []
    for turn in turns:
        last = joined[-1] if joined else {"role": ""}
        if turn["role"] == last["role"] == "assistant" and "tool_calls" not in last:
            turn = _merged([joined.pop(), turn], turn)
        elif last["role"] == "tool" and turn["role"] not in ("tool", "assistant"):
            joined.append({"role": "assistant", "content": ""})
        if "tool_calls" in turn and turn["content"]:
            function = turn["tool_calls"][0]["function"]
            function["name"] = stand_ins.name_with_text(function["name"], turn["content"])
            turn["content"] = ""
        joined.append(turn)
    return joined


def _with_system_in_last_user(turns: list[Turn]) -> list[Turn]:
    """Where mistral-common puts it."""
    users = [at for at, turn in enumerate(turns) if turn["role"] == "user"]
    if not users or turns[0]["role"] != "system" or turns[-1]["role"] == "user":
        return turns
    last = turns[users[-1]]
    turns[users[-1]] = last | {"content": f"{turns[0]['content']}\n\n{last['content']}"}
    return turns[1:]


def _merged(group: list[Turn], host: Turn, gap: str = "\n\n") -> Turn:
    return host | {"content": gap.join(turn["content"] for turn in group if turn["content"])}

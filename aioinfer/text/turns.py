"""Rewrites a conversation into the messages and tools that its chat template can take."""

import hashlib
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from aioinfer.text.capabilities import TemplateCapabilities
from aioinfer.text.chat import Message, Tool
from aioinfer.text.quoting import Quoting
from aioinfer.text.results import with_results_in_place
from aioinfer.text.stand_ins import StandIns
from aioinfer.text.syntax import JSON, Elements, ToolFormat

Turn = dict[str, Any]

_JOINED_AFTER_SYSTEM = (("system", "user"), ("system", "tool"), ("user", "user"))
"""The role that began a merged turn, and a role that joins it right after a system message."""

_FILLERS = {"user": "", "assistant": "OK."}
"""The text of a turn that a template demands and the conversation lacks.

The assistant's is not empty, since some templates refuse an empty answer.
"""

_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")

_INSTRUCTIONS = """\
You can call these functions, each described in JSON:
<tools>
{tools}
</tools>

To call one, reply in this form:
{example}"""
_ABOUT_RESULTS = "\nIts result comes back inside <tool_response></tool_response>."


def for_template(
    messages: Sequence[Message],
    tools: Sequence[Tool],
    form: ToolFormat,
    capabilities: TemplateCapabilities,
    quoting: Quoting,
) -> tuple[list[Turn], list[Any] | None]:
    """Return the `messages` and `tools` to give to the chat template.

    A conversation that grows keeps the prefix of its prompt, for the prefix cache, unless it adds a
    result to earlier calls.
    """
    ordered = with_results_in_place(messages, capabilities.shows_ids)
    turns = list(_as_turns(ordered, form, capabilities, quoting))
    template_tools = [_tool_for_template(tool, capabilities, quoting.shield) for tool in tools]
    if template_tools and capabilities.tools_as == "text":
        turns = _with_instructions(turns, template_tools, form, capabilities.writes_results)
    if capabilities.writes_calls and not capabilities.several_calls:
        turns = list(_one_call_each(turns))
    turns = _with_results_as_text(turns, capabilities)
    if not capabilities.writes_calls:
        turns = [_with_calls_as_text(turn, form) for turn in turns]
    if not (capabilities.first_system and capabilities.later_system):
        turns = _with_systems_folded(turns, capabilities.first_system)
    turns = _in_strict_order(turns, capabilities)
    if template_tools and capabilities.tools_in_first_user:
        turns = _with_user_first(turns)
    if capabilities.results_inside_turn:
        turns = _with_loops_as_one_turn(turns, capabilities.stand_ins)
    if capabilities.system_in_last_user:
        turns = _with_system_in_last_user(turns)
    if template_tools and capabilities.tools_as == "system_key":
        turns = _with_system(turns)
        turns[0]["tools"] = JSON.spell([tool["function"] for tool in template_tools])
    if capabilities.parses_results:
        turns = [_with_parsed_result(turn, quoting) for turn in turns]
    turns = [as_template_takes(turn, capabilities) for turn in turns]
    if template_tools and capabilities.tools_as == "argument":
        return turns, template_tools
    return turns, [] if capabilities.needs_tool_list else None


def as_template_takes(turn: Turn, capabilities: TemplateCapabilities) -> Turn:
    """Move a turn's text and its `reasoning` to where the template looks for them."""
    turn = turn.copy()
    thought = turn.pop("reasoning", "")
    if (
        "tool_calls" in turn
        and thought
        and turn["content"]
        and not capabilities.thought_beside_text
    ):
        thought = f"{thought}\n\n{turn['content']}"
        turn["content"] = ""
    if "tool_calls" in turn and not capabilities.text_beside_calls:
        turn["content"] = ""
    parts = [{"type": "text", "text": turn["content"]}]
    if capabilities.content_as_parts and turn["role"] != "tool":
        turn["content"] = parts
    if thought and capabilities.thought_as == "block":
        turn["content"] = [{"type": "thinking", "thinking": thought}, *parts]
    elif thought or (capabilities.needs_thought and turn["role"] == "assistant"):
        turn["reasoning_content"] = turn[capabilities.thought_as] = thought
    return turn


def _tool_for_template(
    tool: Tool, capabilities: TemplateCapabilities, shield: str
) -> dict[str, Any]:
    """Fill in every field, since templates print None or fail on one that is missing."""
    parameters = tool.parameters or {"type": "object", "properties": {}}
    if capabilities.needs_properties and "properties" not in parameters:
        parameters = parameters | {"properties": {}}
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    if capabilities.fitter:
        function = capabilities.fitter.fit(function, shield)
    return {"type": "function", "function": function}


def _as_turns(
    messages: Iterable[Message],
    form: ToolFormat,
    capabilities: TemplateCapabilities,
    quoting: Quoting,
) -> Iterator[Turn]:
    """Turn messages into dicts, and give each result its call's id and name.

    Keys without a value are left out, since some templates only test whether a key is there.
    """
    # Maps the client's id of a call to the template's id and the tool's name.
    calls: dict[str, tuple[str, str]] = {}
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
            id = _id_for_template(call.id, call.name, next(numbers), capabilities.ids)
            calls[call.id] = id, call.name
            arguments = _arguments(call.arguments, form, capabilities, quoting)
            function = {"name": call.name, "arguments": arguments}
            turn["tool_calls"].append({"id": id, "type": "function", "function": function})
        if message.role == "tool":
            id = message.tool_call_id or ""
            turn["tool_call_id"], name = calls.get(id) or (
                _id_for_template(id, "", 0, capabilities.ids),
                "",
            )
            turn.setdefault("name", name)
        yield turn


def _id_for_template(id: str, name: str, number: int, kind: str) -> str:
    """Rewrite a call's id. The result depends on no later message, so prefixes stay the same."""
    if kind == "short" and not re.fullmatch("[A-Za-z0-9]{9}", id):
        return hashlib.sha256(id.encode(errors="replace")).hexdigest()[:9]
    if kind == "indexed" and name and id.rpartition(":")[0] != f"functions.{name}":
        return f"functions.{name}:{number}"
    return id


def _arguments(
    text: str, form: ToolFormat, capabilities: TemplateCapabilities, quoting: Quoting
) -> Any:
    """Return a past call's arguments as the template takes them, with their marks shielded.

    The parser read any mark in a value as text, and a model often copies values from a tool's
    result. As a token in the next prompt, such a mark could end the value or the turn.
    """
    if capabilities.arguments_as_text:
        return quoting.quote(_as_text(text))
    arguments = quoting.quote_json(
        _as_object(text), "properties", keys_are_tags=isinstance(form.arguments, Elements)
    )
    return (
        capabilities.stand_ins.with_nulls(arguments) if capabilities.misspells_null else arguments
    )


def _as_object(arguments: str) -> dict[str, Any]:
    """Parse a past call's arguments. Anything but a JSON object becomes an empty one."""
    try:
        value = _parse_leniently(arguments)
        if isinstance(value, str):  # some clients encode the JSON twice
            value = _parse_leniently(value)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _parse_leniently(text: str) -> Any:
    """Parse JSON as models write it. orjson would round long integers, and refuse line breaks."""
    value = json.loads(text, strict=False)
    if _SURROGATE_ESCAPE.search(text):  # half of a pair cannot be tokenized, and becomes "?"
        return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
    return value


def _as_text(arguments: str) -> str:
    """Return the arguments as a JSON object's text, unchanged if they already are one."""
    value = _as_object(arguments)
    return arguments if value and arguments.lstrip().startswith("{") else JSON.spell(value)


def _with_parsed_result(turn: Turn, quoting: Quoting) -> Turn:
    """Parse a result that is JSON. Its escapes may have hidden a mark, so it is shielded again."""
    if turn["role"] == "tool":
        with suppress(ValueError, RecursionError):
            value = _parse_leniently(quoting.unquote(turn["content"]))
            return turn | {"content_json": quoting.quote_json(value)}
    return turn


def _with_system(turns: list[Turn]) -> list[Turn]:
    has_one = turns and turns[0]["role"] == "system"
    return turns if has_one else [{"role": "system", "content": ""}, *turns]


def _with_instructions(
    turns: list[Turn], tools: list[Any], form: ToolFormat, writes_results: bool
) -> list[Turn]:
    """Describe the tools in the system message, for a template that knows no tools."""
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


def _with_results_as_text(turns: list[Turn], capabilities: TemplateCapabilities) -> list[Turn]:
    """Rewrite as a user's text each result that the template would not show.

    Such a result shares its turn with the user's text or result that follows it.
    """
    groups: list[list[Turn]] = []
    after_call = False
    after_text = False
    for turn in turns:
        is_shown = capabilities.writes_results and (
            after_call or capabilities.results_without_calls
        )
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
    """Give each call a turn of its own, followed by its result."""
    index = 0
    while index < len(turns):
        turn = turns[index]
        index += 1
        if len(calls := turn.get("tool_calls", ())) < 2:
            yield turn
            continue
        results: dict[str, deque[Turn]] = {}
        while index < len(turns) and turns[index]["role"] == "tool":
            results.setdefault(turns[index]["tool_call_id"], deque()).append(turns[index])
            index += 1
        for call in calls:
            yield turn | {"tool_calls": [call]}
            turn = {"role": turn["role"], "content": ""}
            if waiting := results.get(call["id"]):
                yield waiting.popleft()
        for unclaimed in results.values():
            yield from unclaimed


def _with_systems_folded(turns: list[Turn], first_system: bool) -> list[Turn]:
    """Merge each system message that the template would not show into a neighbouring turn.

    The text stays where it was, so that the turns before it still hit the prefix cache.
    """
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
        fallback = group[0] if first_system and not folded else {"role": "user"}
        base = next((turn for turn in group if turn["role"] != "system"), fallback)
        folded.append(_merged(group, base))
    return folded


def _in_strict_order(turns: list[Turn], capabilities: TemplateCapabilities) -> list[Turn]:
    """Merge turns and add fillers until the template accepts their order.

    Templates that demand alternating roles do not count calls and their results.
    """
    if not capabilities.empty_answers:
        turns = [x for x in turns if x["role"] != "assistant" or x["content"] or "tool_calls" in x]
    roles = [turn["role"] for turn in turns]
    is_accepted = capabilities.without_user and (
        capabilities.answer_alone or roles != ["assistant"]
    )
    if "user" not in roles and not is_accepted:
        turns = _with_user_first(turns)
    if capabilities.any_order:
        return turns
    groups: list[list[Turn]] = []
    expected_role = "user"
    can_merge = False
    for turn in turns:
        alternates = turn["role"] in _FILLERS and "tool_calls" not in turn
        if alternates and turn["role"] != expected_role and can_merge:
            groups[-1].append(turn)
            continue
        if alternates and turn["role"] != expected_role:
            groups.append([{"role": expected_role, "content": _FILLERS[expected_role]}])
        elif alternates:
            expected_role = "assistant" if expected_role == "user" else "user"
        groups.append([turn])
        can_merge = alternates
    return [_merged(group, group[0]) for group in groups]


def _with_user_first(turns: list[Turn]) -> list[Turn]:
    """Add an empty user's turn, unless the first turn after the system message is a user's."""
    at = 1 if turns and turns[0]["role"] == "system" else 0
    if turns[at:] and turns[at]["role"] == "user":
        return turns
    return [*turns[:at], {"role": "user", "content": _FILLERS["user"]}, *turns[at:]]


def _with_loops_as_one_turn(turns: list[Turn], stand_ins: StandIns) -> list[Turn]:
    """Fit tool loops to a template that renders each loop as one assistant's turn.

    Text beside a call would end that turn, so it travels in the call's name. An empty answer closes
    a turn that is still open before a user's.
    """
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
    """Move the system message into the last user's turn, as mistral-common does."""
    users = [at for at, turn in enumerate(turns) if turn["role"] == "user"]
    if not users or turns[0]["role"] != "system" or turns[-1]["role"] == "user":
        return turns
    last = turns[users[-1]]
    turns[users[-1]] = last | {"content": f"{turns[0]['content']}\n\n{last['content']}"}
    return turns[1:]


def _merged(group: list[Turn], base: Turn, gap: str = "\n\n") -> Turn:
    """Return `base` with the joined texts of `group` as its content."""
    return base | {"content": gap.join(turn["content"] for turn in group if turn["content"])}

"""Random tools and histories, and what any template's prompt must show of them."""

import json
import re
from itertools import count

from aioinfer.text.chat import Conversation, Message, Tool, ToolCall
from aioinfer.text.rendering import render

SCALARS = ("string", "integer", "number", "boolean")
KEYWORDS = ("type", "description", "properties", "required", "items", "enum", "default", "nullable")


class Words:
    """Each is unique, and none is part of another."""

    def __init__(self):
        self.made = []
        self._numbers = count()

    def __call__(self, kind):
        self.made.append(f"{kind}{next(self._numbers)}x")
        return self.made[-1]


def random_tool(rng):
    """A tool with a valid schema, and the words that a prompt needs to show it."""
    word, definitions = Words(), {}
    folder = rng.choice(["$defs", "definitions"])

    def record(depth):
        properties = {word("field"): value(depth + 1) for _ in range(rng.randint(1, 3))}
        if rng.random() < 0.3:
            properties[rng.choice(KEYWORDS)] = {"type": "string", "enum": [word("choice")]}
        schema = {"type": rng.choice(["object"] * 4 + [["object", "null"]])}
        schema = (schema if rng.random() < 0.9 else {}) | {"properties": properties}
        if rng.random() < 0.7:
            schema["required"] = rng.sample([*properties, "unlisted"], 1)
        return schema | rng.choice([{}, {"additionalProperties": False}])

    def reference(depth):
        name = f"Def{len(definitions)}"
        definitions[name] = None
        definitions[name] = record(depth)
        if rng.random() < 0.3:
            again = {"type": "array", "items": {"$ref": f"#/{folder}/{name}"}}
            definitions[name]["properties"][word("field")] = again
        return {"$ref": f"#/{folder}/{name}"}

    def value(depth):
        leaves = [
            lambda: {"type": rng.choice(SCALARS)},
            lambda: {"type": rng.choice(SCALARS), "description": "About it", "default": None},
            lambda: {"type": [rng.choice(SCALARS), "null"]},
            lambda: {"type": "string", "enum": [word("choice"), word("choice")]},
            lambda: {"enum": [word("choice"), 3, None], "default": 3},
            lambda: {"const": word("choice")},
            lambda: rng.choice([True, {}, {"type": "array"}, {"type": "object"}]),
            lambda: {"type": "array", "items": rng.choice([True, {}, {"type": "string"}])},
        ]
        branches = [
            lambda: record(depth),
            lambda: reference(depth),
            lambda: {"type": "array", "items": value(depth + 1)},
            lambda: {"type": "array", "prefixItems": [value(depth + 1), value(depth + 1)]},
            lambda: {"type": "object", "additionalProperties": value(depth + 1)},
            lambda: {"type": "object", "patternProperties": {"^a": value(depth + 1)}},
            lambda: {"anyOf": [value(depth + 1), {"type": "null"}], "default": None},
            lambda: {rng.choice(["anyOf", "oneOf"]): [value(depth + 1), value(depth + 1)]},
            lambda: {"allOf": [reference(depth), record(depth)]},
        ]
        return rng.choice(leaves + branches * (depth < 4))()

    roots = [lambda: record(0)] * 4 + [
        lambda: reference(0),
        lambda: {"type": "object", rng.choice(["anyOf", "allOf"]): [record(1), record(1)]},
    ]
    schema = rng.choice(roots)()
    schema |= {folder: definitions} if definitions else {}
    return Tool(name=word("tool"), description=word("about"), parameters=schema), word.made


def random_history(rng):
    """Messages as agents send them, and the words of each call's argument and of its result."""
    word, answers = Words(), {}
    messages = [Message("system", word("said"))] * (rng.random() < 0.5)
    messages += [Message("user", word("said"))] * (rng.random() < 0.95)
    for _ in range(rng.randint(1, 4)):
        values = [word("value") for _ in range(rng.choice([0, 1, 1, 2, 3]))]
        calls = [
            ToolCall(word("id"), "find", json.dumps({"what": value, "where": None}))
            for value in values
        ]
        text = word("answer") if rng.random() < 0.5 or not calls else ""
        thought = word("thought") if rng.random() < 0.3 else ""
        messages.append(Message("assistant", text, reasoning=thought, tool_calls=calls))
        after = []
        for call, value in zip(calls, values, strict=True):
            answers[value] = word("result") if rng.random() < 0.9 else None
            if answers[value]:
                after.append(Message("tool", answers[value], tool_call_id=call.id))
        for role, chance in ("user", 0.3 if calls else 0.9), ("system", 0.1), ("tool", 0.05):
            if rng.random() < chance:
                after.append(Message(role, word("said"), tool_call_id="lost"))
        rng.shuffle(after)
        messages += after
    return messages, answers


def random_disorder(rng):
    """Roles in any order, empty texts, odd arguments, and ids that repeat or are missing."""
    word, messages = Words(), []
    arguments = ["", "{}", "{broken", '{"a": [1, {"b": null}], "c": true, "d": 1.5, "e": ""}']
    for _ in range(rng.randint(1, 6)):
        role = rng.choice(["system", "user", "assistant", "assistant", "tool"])
        text, id = word("said") if rng.random() < 0.8 else "", rng.choice(["a", "b", ""])
        calls = [
            ToolCall(rng.choice(["a", "b", ""]), "find", rng.choice(arguments))
            for _ in range(rng.randint(0, 2) if role == "assistant" else 0)
        ]
        messages.append(
            Message(role, text, tool_calls=calls, tool_call_id=id if role == "tool" else None)
        )
    return messages, [Tool(name="find")] * rng.randint(0, 1)


def prompt_of(tokenizer, messages, tools=(), **options):
    conversation = Conversation(messages=messages, tools=tools, **options)
    return tokenizer.quoting.unquote(render(conversation, tokenizer))


def check_tool(tokenizer, tool, words):
    prompt = prompt_of(tokenizer, [Message("user", "Hi")], [tool])
    assert [word for word in words if word not in prompt] == []


def check_disorder(tokenizer, messages, tools):
    prompt = prompt_of(tokenizer, messages, tools)
    for message in messages:
        assert message.role == "assistant" or message.content in prompt


def check_history(tokenizer, messages, answers):
    """A result is in its place if a reader can tell its call: by an id, or else by counting."""
    properties = {"what": {"type": "string"}, "where": {"type": ["string", "null"]}}
    tool = Tool(name="find", parameters={"type": "object", "properties": properties})
    prompt = prompt_of(tokenizer, messages, [tool])
    for message in messages:
        assert message.role == "assistant" or prompt.count(message.content) == 1
    assert all(prompt.count(value) == 1 for value in answers)
    shown = re.findall(r"value\d+x|result\d+x|has no result|said\d+x", prompt)
    for message in messages:
        values = [json.loads(call.arguments)["what"] for call in message.tool_calls]
        for number, value in enumerate(values):
            if not answers[value]:
                continue
            between = shown[shown.index(value) + 1 : shown.index(answers[value])]
            assert shown.index(value) < shown.index(answers[value])
            assert {word for word in between if word.startswith("value")} <= set(values)
            if between and not tokenizer.capabilities.shows_ids:
                assert len(between) == len(values) - 1  # the later calls, and the earlier results
                assert between[: len(values) - 1 - number] == values[number + 1 :]
    return prompt

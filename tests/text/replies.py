"""Replies as a model writes them, token by token, and what a client would make of them."""

# ruff: noqa: RUF001

import json
import re
from typing import NamedTuple

from aioinfer.text import formats
from aioinfer.text.chat import Tool
from aioinfer.text.events import by_kind
from aioinfer.text.formats import Formats
from aioinfer.text.parser import Parser, ReplyFormat
from aioinfer.text.syntax import CDATA, Tags

STRING = {"type": "string"}
PARAMETERS = {"words": STRING, "most": {"type": "integer"}, "note": STRING, "near": {}}
TOOLS = [Tool(name="find", parameters={"properties": PARAMETERS}), Tool(name="ping")]

# As in the published vocabularies, where the tags inside Qwen's and MiniMax's calls are text.
_TOKEN = re.compile(
    r"｜DSML｜|<[|｜](?!DSML)[^<>]*>|<\w+\|>|\[/?[A-Z_]+\]|<escape>"
    r"|</?(?:think|[\w:]*(?:tool|function)_calls?|arg_key|arg_value)>"
)


def formats_of(form, has_tokens=True):
    found = Formats(form, formats.ANALYSIS if form is formats.HARMONY else formats.THINK)
    texts = [text for each in form.forms for text in each.texts]
    marks = "".join([*texts, "<think></think><|start|><|end|><|return|>"])
    return found.with_tokens(_TOKEN.findall(marks) if has_tokens else ())


def tokens_of(text):
    """Each mark that can be a token is one, and so is each other character."""
    return re.findall(f"{_TOKEN.pattern}|(?s:.)", text)


def written(form, calls, quoted=""):
    """The tokens of the calls, with `quoted` spelled out in place of each @."""
    if isinstance(form.arguments, Tags):
        quoted = quoted.join(CDATA) if form.arguments.cdata else quoted
    elif not form.arguments.raw_quote:
        quoted = json.dumps(quoted, ensure_ascii=False)[1:-1]
    tokens = tokens_of(form.spell(calls).removesuffix(formats.CALL))
    return [piece for token in tokens for piece in (quoted if token == "@" else [token])]


class Reply(NamedTuple):
    thought: str
    text: str
    calls: list
    """Only those that a client could run."""
    is_damaged: bool = False


def read(tokens, found, thinking="may", **options):
    parser = Parser(ReplyFormat(found, TOOLS, thinking, **options))
    events = [event for token in tokens for event in parser.feed(token)] + parser.finish()
    text, thought, pieces = by_kind(events, 0)
    calls = []
    for piece in pieces:
        try:
            calls.append((piece.name, json.loads(piece.arguments or "{}")))
        except ValueError:
            assert piece is pieces[-1]
    assert parser.in_call == (len(calls) < len(pieces))
    return Reply(thought, text, calls, parser.in_call)

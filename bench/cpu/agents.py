"""How much of a coding agent's prompts the prefix cache holds, over a tool loop in each API.

Each loop has its clients' habits, and a `cache_salt` of its own. `unchanged` is the start that a
prompt shares with the one before it, in whole blocks, when the same turns are sent to /tokenize as
plain chat messages. The target is that all of it is cached in every turn. `cached` is more where
the template also writes a reply back as the model wrote it.
"""

import argparse
import json
import secrets
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from typing import Any

from aioinfer.config.model import DEFAULT_MODEL
from aioinfer.config.server import Config
from bench import flags
from bench.report import Row, table
from bench.server import post, serve

Json = dict[str, Any]

_SYSTEM = "You are a coding agent. " + "Read a file before you change it, and run the tests. " * 20
_BILLING = "x-anthropic-billing-header"
_TASK = "Find out why the tests fail."
_PATH = {
    "type": "object",
    "properties": {"path": {"enum": ["setup.py", "src/app.py", "tests/test_app.py"]}},
    "required": ["path"],
    "additionalProperties": False,
}
_FUNCTIONS: list[Json] = [
    {"name": name, "description": about, "parameters": _PATH, "strict": True}
    for name, about in (("read_file", "Shows a file."), ("run_file", "Runs a file."))
]
_CHAT_TOOLS = [{"type": "function", "function": each} for each in _FUNCTIONS]


@dataclass(frozen=True)
class Turn:
    prompt_tokens: int
    cached_tokens: int
    thought: str
    call_id: str
    name: str
    arguments: str

    def as_chat(self, result: str) -> list[Json]:
        call = {"id": self.call_id, "function": {"name": self.name, "arguments": self.arguments}}
        return [
            {"role": "assistant", "reasoning": self.thought, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": self.call_id, "content": result},
        ]


class Agent:
    """Asks for one call, and adds the reply and the call's `result` to its history."""

    def __init__(self, url: str, max_tokens: int) -> None:
        self._url = url
        self._common = {
            "max_tokens": max_tokens,
            "temperature": 0,
            "cache_salt": secrets.token_hex(),
        }
        self._history: list[Json] = [{"role": "user", "content": _TASK}]

    def take_turn(self, result: str) -> Turn:
        raise NotImplementedError

    def _post(self, path: str, **body: Any) -> Json:
        reply: Json = post(self._url + path, self._common | body)
        return reply


class ChatAgent(Agent):
    def take_turn(self, result: str) -> Turn:
        reply = self._post(
            "/v1/chat/completions",
            messages=[{"role": "system", "content": _SYSTEM}, *self._history],
            tools=_CHAT_TOOLS,
            tool_choice="required",
            parallel_tool_calls=False,
        )
        message, usage = reply["choices"][0]["message"], reply["usage"]
        call = _only(message.get("tool_calls", []))
        self._history += message, {"role": "tool", "tool_call_id": call["id"], "content": result}
        cached, thought = usage["prompt_tokens_details"]["cached_tokens"], message["reasoning"]
        return Turn(usage["prompt_tokens"], cached, thought or "", call["id"], **call["function"])


class ResponsesAgent(Agent):
    """Sends every item again, as Codex does."""

    def take_turn(self, result: str) -> Turn:
        reply = self._post(
            "/v1/responses",
            instructions=_SYSTEM,
            tools=[*({"type": "function"} | each for each in _FUNCTIONS), {"type": "web_search"}],
            tool_choice="required",
            parallel_tool_calls=False,
            **self._context(),
        )
        items, usage = reply["output"], reply["usage"]
        call = _only([item for item in items if item["type"] == "function_call"])
        self._add(
            reply, {"type": "function_call_output", "call_id": call["call_id"], "output": result}
        )
        thought = "".join(x["content"][0]["text"] for x in items if x["type"] == "reasoning")
        counts = usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
        return Turn(*counts, thought, call["call_id"], call["name"], call["arguments"])

    def _context(self) -> Json:
        return {"input": self._history, "store": False}

    def _add(self, reply: Json, output: Json) -> None:
        self._history += *reply["output"], output


class ChainingAgent(ResponsesAgent):
    _previous: str | None = None

    def _context(self) -> Json:
        return {"input": self._history, "previous_response_id": self._previous}

    def _add(self, reply: Json, output: Json) -> None:
        self._history, self._previous = [output], reply["id"]


class MessagesAgent(Agent):
    """Starts each request with a block that is never the same, as Claude Code does."""

    def take_turn(self, result: str) -> Turn:
        billing = f"{_BILLING}: cch={secrets.token_hex(3)};"
        reply = self._post(
            "/v1/messages",
            system=[{"type": "text", "text": text} for text in (billing, _SYSTEM)],
            messages=self._history,
            tools=[each | {"input_schema": each["parameters"]} for each in _FUNCTIONS],
            tool_choice={"type": "any", "disable_parallel_tool_use": True},
        )
        blocks, usage = reply["content"], reply["usage"]
        call = _only([block for block in blocks if block["type"] == "tool_use"])
        answer = {"type": "tool_result", "tool_use_id": call["id"], "content": result}
        self._history += (
            {"role": "assistant", "content": blocks},
            {"role": "user", "content": [answer]},
        )
        thought = "".join(block.get("thinking", "") for block in blocks)
        cached, arguments = usage["cache_read_input_tokens"], json.dumps(call["input"])
        return Turn(
            usage["input_tokens"] + cached, cached, thought, call["id"], call["name"], arguments
        )


AGENTS = {
    "chat": ChatAgent,
    "responses": ResponsesAgent,
    "responses, by id": ChainingAgent,
    "messages": MessagesAgent,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m bench.agents", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--chat-template", help="a file to use in place of the model's")
    parser.add_argument("--turns", type=flags.count, default=10)
    parser.add_argument("--max-tokens", type=flags.count, default=2048, help="of one reply")
    args = parser.parse_args(argv)
    template = ["--chat-template", args.chat_template] if args.chat_template else []
    with serve(args.model, *template) as server:
        url = server.target.url
        rows = [
            measure(name, kind(url, args.max_tokens), url, args.turns)
            for name, kind in AGENTS.items()
        ]
    print(table(rows))
    return int(any(row.problem for row in rows))


def measure(name: str, agent: Agent, url: str, turns: int) -> Row:
    """The figures are sums over the turns after the first."""
    messages = [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": _TASK}]
    before: list[Any] = []
    prompts = cached = unchanged = 0
    problem, block = None, Config().block_size
    for number in range(1, turns + 1):
        result = "".join(f"{line}: value_{number} = compute({line})\n" for line in range(1, 9))
        turn = agent.take_turn(result)
        tokens = post(f"{url}/tokenize", {"messages": messages, "tools": _CHAT_TOOLS})["tokens"]
        shared = sum(takewhile(bool, map(eq, before, tokens))) // block * block
        if turn.prompt_tokens != len(tokens):
            problem = problem or f"turn {number} has {turn.prompt_tokens} tokens, not {len(tokens)}"
        if turn.cached_tokens < shared:
            problem = problem or f"turn {number} hit {turn.cached_tokens} tokens, not {shared}"
        if before:
            prompts, cached = prompts + turn.prompt_tokens, cached + turn.cached_tokens
            unchanged += shared
        messages, before = messages + turn.as_chat(result), tokens
    figures = {"prompt_tokens": prompts, "unchanged_tokens": unchanged, "cached_tokens": cached}
    return Row(name, {**figures, "hit_rate": cached / max(prompts, 1)}, problem)


def _only(calls: list[Json]) -> Json:
    if not calls:
        raise RuntimeError("A reply ended before its call. Raise --max-tokens.")
    return calls[0]


if __name__ == "__main__":
    sys.exit(main())

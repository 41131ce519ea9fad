"""What a user can see of aioinfer, through its command, its routes and `aioinfer.__all__` alone.

`record.py` runs this on the released commit, and the tests run it on today's code.
"""

import dataclasses
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests import servers
from tests.checkpoint.mock_hub import NAME

STORED = Path(__file__).with_name("stored")
STORED_EARLIER = STORED.with_name("stored_earlier")
"""The files that users stored with the release before, which must still open too."""
FOLDER_MARK = "$STORED"
"""Stands for the stored files' own folder in the --lora-state file, whose paths are absolute."""

_CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}
_SEEDED = {"seed": 7, "temperature": 1, "ignore_eos": True, "return_token_ids": True}
_TEXT = {"prompt": "Once", "max_tokens": 12, **_SEEDED}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_RESPONSE = {"input": "Hello", "max_output_tokens": 16, "temperature": 0}
_MESSAGE = {**_CHAT, "model": NAME, "temperature": 0}
_SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
_JSON_FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": _SCHEMA}}
_SHORT_TEXT = {**_TEXT, "max_tokens": 4}
_SHORT_CHAT = {**_CHAT, **_SEEDED, "max_tokens": 4}
_OPEN_TURN = [*_CHAT["messages"], {"role": "assistant", "content": "Good"}]
_LONG_TEXT = {**_SHORT_TEXT, "prompt": "Once upon a time"}
_SHARED_PROMPT = {**_TEXT, "prompt": "A prompt that is longer than one block.", "max_tokens": 1}
_FIRST_KEY = {"Authorization": "Bearer first"}
_SECOND_KEY = {"x-api-key": "second"}

CALLS = {
    "seeded": ("/v1/completions", {**_TEXT, "n": 2, "logprobs": 2}),
    "seeded and cut": ("/v1/completions", {**_TEXT, "top_k": 20, "top_p": 0.9, "min_p": 0.02}),
    "penalized": ("/v1/completions", {**_TEXT, "frequency_penalty": 1, "repetition_penalty": 1.3}),
    "adapter": ("/v1/completions", {**_TEXT, "model": "sql"}),
    "chat": ("/v1/chat/completions", {**_CHAT, **_SEEDED, "logprobs": True, "top_logprobs": 1}),
    "chat stream": ("/v1/chat/completions", {**_CHAT, **_SEEDED, **_STREAM, "max_tokens": 1}),
    "response": ("/v1/responses", _RESPONSE),
    "message": ("/v1/messages", _MESSAGE),
    "message stream": ("/v1/messages", {**_MESSAGE, "stream": True, "max_tokens": 1}),
    "count": ("/v1/messages/count_tokens", {"model": NAME, "messages": _CHAT["messages"]}),
    "embedding": ("/v1/embeddings", {"input": "a cat"}),
    "tokenize": ("/tokenize", {"prompt": "Hi"}),
    "detokenize": ("/detokenize", {"tokens": [72, 105]}),
    "models": ("/v1/models", None),
    "health": ("/health", None),
    "load": ("/load", None),
    "version": ("/version", None),
    "bad field": ("/v1/completions", {"prompt": "a", "temperature": -1}),
    "too long": ("/v1/completions", {"prompt": "a" * 600}),
    "no such model": ("/v1/completions", {"prompt": "a", "model": "other"}),
    "bad message": ("/v1/messages", {"model": NAME}),
    "echo": ("/v1/completions", {**_SHORT_TEXT, "echo": True, "logprobs": 1}),
    "prompt logprobs": ("/v1/completions", {**_SHORT_TEXT, "prompt_logprobs": 1}),
    "token ids": ("/v1/completions", {**_SHORT_TEXT, "prompt": [[72, 105], [79]]}),
    "biased": ("/v1/completions", {**_TEXT, "logit_bias": {"97": 100}, "stop": "aaa"}),
    "allowed tokens": ("/v1/completions", {**_SHORT_TEXT, "allowed_token_ids": [65, 66]}),
    "numbers as text": ("/v1/completions", {**_TEXT, "max_tokens": "2", "n": 1.0, "new": 1}),
    "utf-16": ("/v1/completions", json.dumps(_SHORT_TEXT).encode("utf-16")),
    "truncated on the right": (
        "/v1/completions",
        {**_LONG_TEXT, "truncate_prompt_tokens": 4, "truncation_side": "right"},
    ),
    "truncated on the left": ("/v1/completions", {**_LONG_TEXT, "truncate_prompt_tokens": 4}),
    "max_tokens past the context": ("/v1/completions", {"prompt": "a" * 505, "max_tokens": 600}),
    "choice": (
        "/v1/completions",
        {**_TEXT, "ignore_eos": False, "structured_outputs": {"choice": ["yes", "no"]}},
    ),
    "guided regex": ("/v1/completions", {**_TEXT, "ignore_eos": False, "guided_regex": r"\d{3}"}),
    "json schema": (
        "/v1/chat/completions",
        {**_CHAT, "temperature": 0, "max_tokens": 40, "response_format": _JSON_FORMAT},
    ),
    "continued": (
        "/v1/chat/completions",
        {**_SHORT_CHAT, "messages": _OPEN_TURN, "continue_final_message": True},
    ),
    "turn without content": (
        "/v1/chat/completions",
        {**_SHORT_CHAT, "messages": [{"role": "user"}]},
    ),
    "own template": ("/v1/chat/completions", {**_SHORT_CHAT, "chat_template": "{{ 1 }}"}),
    "response stream": ("/v1/responses", {**_RESPONSE, "stream": True, "max_output_tokens": 1}),
    "embedding cut": ("/v1/embeddings", {"input": ["a", "b"], "dimensions": 4}),
    "pooling": ("/pooling", {"input": "a cat"}),
    "score": ("/v1/score", {"text_1": "a cat", "text_2": ["a dog", "rain"]}),
    "rerank": ("/v1/rerank", {"query": "a cat", "documents": ["a dog", "rain"]}),
    "tokenize chat": ("/tokenize", {"messages": _CHAT["messages"], "return_token_strs": True}),
    "invocation": ("/invocations", _SHORT_TEXT),
    "one model": ("/v1/models/sql", None),
    "live": ("/live", None),
    "no such route": ("/v1/nothing", None),
    "page on loopback": ("/v1/completions", _SHORT_TEXT, {"Origin": "http://localhost:3000"}),
    "page elsewhere": ("/v1/completions", _SHORT_TEXT, {"Origin": "https://example.org"}),
}
"""From a name to a path, a body and any headers."""

KEYED_CALLS = {
    "no key": ("/v1/models", None),
    "health with no key": ("/health", None),
    "prompt": ("/v1/completions", _SHARED_PROMPT, _FIRST_KEY),
    "prompt again": ("/v1/completions", _SHARED_PROMPT, _FIRST_KEY),
    "prompt of another key": ("/v1/completions", _SHARED_PROMPT, _SECOND_KEY),
    "page with a key": ("/version", None, {**_FIRST_KEY, "Origin": "https://example.org"}),
    "stored": ("/v1/responses", _RESPONSE, _FIRST_KEY),
    "response read": ("/v1/responses/$ID", None, _FIRST_KEY),
    "response of another key": ("/v1/responses/$ID", None, _SECOND_KEY),
}
"""For a server with two API keys. `$ID` is the id of the response named "stored"."""


def run(*arguments):
    command = [sys.executable, "-m", "aioinfer", *map(str, arguments)]
    return subprocess.run(command, cwd=servers.ROOT, capture_output=True, text=True, timeout=300)


def model_flags(stored):
    return [NAME, "--download-dir", str(stored / "hub"), "--dtype", "float32"]


def serve(stored, hub):
    adapters = ["--allow-runtime-lora", "--lora-root", stored, "--lora-state", stored / "lora.json"]
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    return servers.Server(*model_flags(stored), *adapters, env=env)


def serve_with_keys(stored):
    (folder,) = stored.glob("hub/*/snapshots/*")
    flags = ["--served-model-name", NAME, "--dtype", "float32", "--api-key", "first", "second"]
    return servers.Server(folder, *flags)


def run_batch(stored):
    files = ["-i", stored / "requests.jsonl", "-o", stored / "results.jsonl"]
    return run("batch", *model_flags(stored), *files)


def flags():
    """From each flag of --help to its synopsis and its meaning."""
    entries = re.findall(r"^  (-.*)\n((?: {6}.*\n)+)", run("--help").stdout, re.MULTILINE)
    return {
        re.match(r"--(?:\[no-])?([-\w]+)", synopsis)[1]: (synopsis, " ".join(meaning.split()))
        for synopsis, meaning in entries
    }


def stated_default(meaning):
    return (found := re.search(r"Default: `([^`]*)`\.$", meaning)) and found[1]


def replies(server, calls):
    """In the order of `calls`, on which the cached tokens in `usage` depend."""
    found = {}
    for name, (path, *request) in calls.items():
        if "$ID" in path:
            path = path.replace("$ID", found["stored"]["body"]["id"])
        found[name] = _reply(server, path, *request)
    return found


def _reply(server, path, body, headers=None):
    with server.open(path, body, headers) as response:
        text = response.read().decode()
    if response.headers.get_content_type() == "text/event-stream":
        data = [json.loads(event) for event in re.findall(r"^data: ({.*)$", text, re.MULTILINE)]
    else:
        data = json.loads(text)
    return {"status": response.status, "body": data}


def metrics(server):
    """From each sample's name to its family's type and its labels' names."""
    with server.open("/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return {
        sample.name: {"type": family.type, "labels": sorted(sample.labels)}
        for family in families
        for sample in family.samples
    }


def library():
    """From each public name to its bases and its parameters, as [name, kind, default]."""
    import aioinfer

    found = {}
    for name in aioinfer.__all__:
        thing = getattr(aioinfer, name)
        found[name] = _describe(thing)
        if inspect.isclass(thing):
            members = {key for base in thing.__mro__ if _is_ours(base) for key in vars(base)}
            for key in sorted(members):
                if not key.startswith("_") or key in ("__aiter__", "__await__"):
                    found[f"{name}.{key}"] = _describe(getattr(thing, key))
    return found


def _is_ours(kind):
    return kind.__module__.startswith("aioinfer")


def _describe(thing):
    if inspect.isclass(thing):
        # An LLM and a Stream are handed out, so how they are made is not public.
        is_made = dataclasses.is_dataclass(thing) or (
            issubclass(thing, Exception) and inspect.isfunction(thing.__init__)
        )
        bases = [base.__name__ for base in thing.__mro__[1:]]
        return {"is": bases, "parameters": _parameters(thing) if is_made else []}
    if not inspect.isfunction(thing):
        return {"is": ["attribute"], "parameters": []}
    kind = "coroutine" if inspect.iscoroutinefunction(thing) else "function"
    return {"is": [kind], "parameters": _parameters(thing)}


def _parameters(function):
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]

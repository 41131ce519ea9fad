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
FOLDER_MARK = "$STORED"
"""Stands for the stored files' own folder in the --lora-state file, whose paths are absolute."""

_CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}
_SEEDED = {"seed": 7, "temperature": 1, "ignore_eos": True, "return_token_ids": True}
_TEXT = {"prompt": "Once", "max_tokens": 12, **_SEEDED}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_RESPONSE = {"input": "Hello", "max_output_tokens": 16, "temperature": 0}
_MESSAGE = {**_CHAT, "model": NAME, "temperature": 0}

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
}


def run(*arguments):
    command = [sys.executable, "-m", "aioinfer", *map(str, arguments)]
    return subprocess.run(command, cwd=servers.ROOT, capture_output=True, text=True, timeout=300)


def model_flags(stored):
    return [NAME, "--download-dir", str(stored / "hub"), "--dtype", "float32"]


def serve(stored, hub):
    adapters = ["--allow-runtime-lora", "--lora-root", stored, "--lora-state", stored / "lora.json"]
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    return servers.Server(*model_flags(stored), *adapters, env=env)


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


def reply(server, name):
    path, body = CALLS[name]
    with server.open(path, body) as response:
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

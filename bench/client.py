"""Sends a workload to an OpenAI-compatible server, and notes when each chunk arrives.

The client often shares cores with the server, so a chunk costs it a byte search and a look at the
clock. Only the usage and any error are parsed, once the stream has ended.
"""

import asyncio
import random
from dataclasses import dataclass, field
from itertools import cycle
from time import perf_counter, process_time

import aiohttp
import msgspec

from bench.workloads import Workload


class ServerError(Exception):
    """The server did not do what was asked. The message is for a person."""


@dataclass(frozen=True, slots=True)
class Target:
    url: str
    """Without the `/v1`."""
    model: str | None = None
    """None is the first that the server lists."""
    api_key: str | None = field(default=None, repr=False)
    keep_alive: bool = True
    timeout: float = 600
    """Seconds for one whole request."""
    adapters: tuple[str, ...] = ()
    """Requests name these in turn, and not the model."""


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _PromptDetails | None = None

    @property
    def cached_tokens(self) -> int:
        return (self.prompt_tokens_details or _PromptDetails()).cached_tokens or 0


class _Event(msgspec.Struct):
    usage: Usage | None = None
    error: object = None


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


@dataclass(frozen=True, slots=True)
class Reply:
    arrivals: list[float]
    """Seconds from the request's start to each read that held text."""
    usage: Usage


@dataclass(slots=True)
class Run:
    replies: list[Reply] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    seconds: float = 0
    client_cpu_seconds: float = 0


_FAILURES = (ServerError, aiohttp.ClientError, TimeoutError, msgspec.DecodeError)


async def send(target: Target, workload: Workload) -> Run:
    """Run the workload once. A request that fails is counted, and the others carry on."""
    run, room = Run(), asyncio.Semaphore(workload.concurrency)

    async def request(body: bytes, due: float | None) -> None:
        async with room:
            try:
                # At a fixed rate, the wait for room counts: a user would have been waiting too.
                reply = await _stream(session, target, body, due or perf_counter())
                if (made := reply.usage.completion_tokens) != workload.output_tokens:
                    raise ServerError(f"{made} tokens came, not {workload.output_tokens}")
                run.replies.append(reply)
            except _FAILURES as error:
                run.failures.append(_describe(error, target))

    async with _session(target) as session:
        names = cycle(target.adapters or [target.model or await _first_model(session, target)])
        bodies = [_body(next(names), each, workload.output_tokens) for each in workload.prompts()]
        began, cpu_began = perf_counter(), process_time()
        async with asyncio.TaskGroup() as tasks:
            due = began
            for body in bodies:
                if workload.rate:
                    await asyncio.sleep(due - perf_counter())
                    tasks.create_task(request(body, due))
                    due += random.expovariate(workload.rate)
                else:
                    tasks.create_task(request(body, None))
        run.seconds, run.client_cpu_seconds = perf_counter() - began, process_time() - cpu_began
    return run


def _session(target: Target) -> aiohttp.ClientSession:
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    if target.api_key:
        headers["Authorization"] = f"Bearer {target.api_key}"
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=not target.keep_alive),
        headers=headers,
        timeout=aiohttp.ClientTimeout(total=target.timeout),
    )


async def _first_model(session: aiohttp.ClientSession, target: Target) -> str:
    url = f"{target.url}/v1/models"
    try:
        async with session.get(url) as response:
            await _check_status(response)
            models = msgspec.json.decode(await response.read(), type=_Models).data
    except _FAILURES as error:
        raise ServerError(f"{url} cannot be read: {_describe(error, target)}") from error
    if not models:
        raise ServerError(f"{url} lists no model. Name one with --model.")
    return models[0].id


def _body(model: str, prompt: list[int], tokens: int) -> bytes:
    return msgspec.json.encode(
        {
            "model": model,
            "prompt": prompt,
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
    )


async def _stream(
    session: aiohttp.ClientSession, target: Target, body: bytes, began: float
) -> Reply:
    arrivals, pieces, unfinished = [], [], b""
    async with session.post(f"{target.url}/v1/completions", data=body) as response:
        await _check_status(response)
        read = response.content.readany
        while piece := await read():
            pieces.append(piece)
            lines, _, unfinished = (unfinished + piece).rpartition(b"\n")
            if b'"text"' in lines:  # not a keep-alive comment, nor the usage
                arrivals.append(perf_counter() - began)
    usage = _usage(b"".join(pieces))
    if not arrivals:
        raise ServerError("the stream held no text")
    return Reply(arrivals, usage)


def _usage(stream: bytes) -> Usage:
    """A chunk may hold any number of tokens, so only the server can count them."""
    usage = None
    for line in stream.splitlines():
        if line.startswith(b"data:") and (b'"error"' in line or b'"completion_tokens"' in line):
            event = msgspec.json.decode(line.removeprefix(b"data:"), type=_Event)
            if event.error:
                raise ServerError(f"the stream ended with an error: {event.error}")
            usage = event.usage or usage
    if usage is None:
        raise ServerError("the stream ended without its usage")
    return usage


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise ServerError(
            f"HTTP {response.status}: {(await response.text(errors='replace'))[:300]}"
        )


def _describe(error: Exception, target: Target) -> str:
    if isinstance(error, TimeoutError):
        return f"no whole reply within {target.timeout:g} s"
    return str(error) if isinstance(error, ServerError) else f"{type(error).__name__}: {error}"

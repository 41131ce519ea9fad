"""Sends a fixed workload of token ids through `aioinfer bench`'s client."""

import asyncio
import random
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import cycle
from time import perf_counter, process_time

import msgspec

from aioinfer.capacity.client import Client, Reply, ServerError, Target
from bench.workloads import Workload


@dataclass(slots=True)
class Run:
    replies: list[Reply] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    seconds: float = 0
    client_cpu_seconds: float = 0


async def send(target: Target, workload: Workload) -> Run:
    """Run the workload once. A request that fails is counted, and the others carry on."""
    run, room = Run(), asyncio.Semaphore(workload.concurrency)

    async def request(body: bytes, due: float | None) -> None:
        async with room:
            try:
                # At a fixed rate, the wait for room counts: a user would have been waiting too.
                reply = await client.stream("completions", body, due or perf_counter())
                if not reply.arrivals:
                    raise ServerError("the stream held no text")
                if (made := reply.usage.completion_tokens) != workload.output_tokens:
                    raise ServerError(f"{made} tokens came, not {workload.output_tokens}")
                run.replies.append(reply)
            except ServerError as error:
                run.failures.append(str(error))

    async with aclosing(Client(target)) as client:
        names = cycle(target.adapters or [target.model or (await client.first_model()).id])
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

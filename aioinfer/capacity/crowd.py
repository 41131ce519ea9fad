"""Runs simulated users against a server. Each sends a turn, reads the reply, and thinks."""

import asyncio
import random
import statistics
from contextlib import suppress
from time import perf_counter, process_time

import msgspec

from aioinfer.capacity.client import Client, RefusedError, Reply, ServerError
from aioinfer.capacity.levels import Level, Limits, summarize
from aioinfer.capacity.workload import Conversation, Message, Workload, filler

_MIN_REQUESTS = 10  # in a level's window, however long they take to come
_CONCURRENT_WARM_UPS = 8
_PATIENCE = 4  # a reply that takes this many times what the limits allow has failed
_MIN_TIMEOUT = 30.0
_MIN_RETRY_DELAY = 1.0


class _Window:
    """Collects the outcomes of the requests that start while it is open."""

    def __init__(self, min_requests: int) -> None:
        self.is_open = False
        self.outcomes: list[asyncio.Future[Reply | ServerError]] = []
        self.has_enough = asyncio.Event()
        self._min_requests = min_requests

    def watch(self, outcome: asyncio.Future[Reply | ServerError]) -> None:
        if self.is_open:
            self.outcomes.append(outcome)
            if len(self.outcomes) >= self._min_requests:
                self.has_enough.set()


class Crowd:
    """Users keep their conversations from one level to the next."""

    def __init__(self, client: Client, model: str, workload: Workload, limits: Limits) -> None:
        self._client = client
        self._model = model
        self._workload = workload
        self._limits = limits
        self._system_prompt = filler(workload.system_tokens)
        self._conversations: list[Conversation] = []
        self._reply_seconds = 0.0
        allowed = (limits.ttft_ms + workload.output_tokens * limits.tpot_ms) / 1000
        self._timeout = max(_PATIENCE * allowed, _MIN_TIMEOUT)
        self.ignores_eos = True
        """Whether the server takes `ignore_eos`, which is not part of OpenAI's API."""

    async def try_one_turn(self) -> None:
        """Raise `ServerError` if the server cannot serve this workload at all."""
        messages = Conversation(self._workload, self._system_prompt).messages
        try:
            reply = await self._ask(messages)
        except RefusedError as error:
            if error.status not in (400, 422):
                raise
            self.ignores_eos = False
            reply = await self._ask(messages)
        self._reply_seconds = reply.arrivals[-1] - reply.arrivals[0]

    async def measure(self, users: int, duration: float) -> Level:
        while len(self._conversations) < users:
            self._conversations.append(Conversation(self._workload, self._system_prompt))
        conversations = self._conversations[:users]
        await self._warm_up(conversations)

        # Users arrive spread over one cycle of a turn and a pause, which is not measured.
        cycle = self._workload.think_time + self._reply_seconds
        window = _Window(max(users, _MIN_REQUESTS))
        async with asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(self._converse(conversation, random.uniform(0, cycle), window))
                for conversation in conversations
            ]
            await asyncio.sleep(cycle)
            began = perf_counter()
            cpu_began = process_time()
            window.is_open = True
            await asyncio.sleep(duration)
            await window.has_enough.wait()
            window.is_open = False
            seconds = perf_counter() - began
            cpu_seconds = process_time() - cpu_began
            # The load stays on until the last measured reply has ended.
            outcomes = await asyncio.gather(*window.outcomes)
            for task in tasks:
                task.cancel()

        level = summarize(users, outcomes, self._limits, seconds, cpu_seconds)
        if level.passed:
            self._reply_seconds = statistics.median(
                outcome.arrivals[-1] for outcome in outcomes if isinstance(outcome, Reply)
            )
        return level

    async def _warm_up(self, conversations: list[Conversation]) -> None:
        """Send each history once, as its earlier turns would have."""
        room = asyncio.Semaphore(_CONCURRENT_WARM_UPS)

        async def send(conversation: Conversation) -> None:
            async with room:
                with suppress(ServerError):  # the measured turns will show the same fault
                    await self._stream(conversation.past_messages, max_tokens=1)

        await asyncio.gather(*map(send, conversations))

    async def _converse(self, conversation: Conversation, delay: float, window: _Window) -> None:
        while True:
            await asyncio.sleep(delay)
            turn = asyncio.ensure_future(self._take_turn(conversation))
            window.watch(turn)
            delay = self._workload.think_time * random.expovariate(1)
            if isinstance(await turn, ServerError):
                delay = max(delay, _MIN_RETRY_DELAY)

    async def _take_turn(self, conversation: Conversation) -> Reply | ServerError:
        try:
            reply = await self._ask(conversation.messages, self._timeout)
        except ServerError as error:
            return error
        conversation.add_reply(reply.content)
        return reply

    async def _ask(self, messages: list[Message], within: float | None = None) -> Reply:
        reply = await self._stream(messages, self._workload.output_tokens, within)
        if not reply.arrivals:
            raise ServerError("the stream held no text")
        return reply

    async def _stream(
        self, messages: list[Message], max_tokens: int, within: float | None = None
    ) -> Reply:
        body = {
            "model": self._model,
            "messages": messages,
            "max_tokens": max_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self.ignores_eos:
            body["ignore_eos"] = True
        encoded = msgspec.json.encode(body)
        return await self._client.stream("chat/completions", encoded, perf_counter(), within)

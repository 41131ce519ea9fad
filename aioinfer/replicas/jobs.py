"""Requests under way on replicas. Rank 0 keeps all that another replica would need to go on."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from aioinfer.engine.delivery import Delivery
from aioinfer.engine.generation import Generation, Summary, aborted
from aioinfer.engine.lora import Adapter
from aioinfer.engine.request import Delta, Handover, PoolingRequest, Request, Usage
from aioinfer.engine.sequence import TRIAL_TOKENS
from aioinfer.errors import AioinferError, RequestError
from aioinfer.multimodal.crops import MediaSpan, distinct_crops
from aioinfer.replicas import protocol


class Job(ABC):
    request: Request | PoolingRequest

    def __init__(
        self,
        portable: Request | PoolingRequest,
        adapter: Adapter | None,
        handover: Handover,
        on_end: Callable[["Job"], None],
    ) -> None:
        """`on_end` is called, perhaps more than once, when no replica need work on the job."""
        self.adapter = adapter
        self.id = 0
        """The id of the present attempt, or 0 while the job is on no replica."""
        self.is_complete = False
        """Whether the whole answer has come."""
        self._handover = handover
        self._on_end = on_end
        self.faults = 0
        try:
            named = replace(portable, adapter=str(adapter.id) if adapter else None)
            self._encoded = msgspec.json.encode(named)
        except (RecursionError, UnicodeError):
            raise RequestError("The request is nested too deeply, or is not Unicode.") from None

    @property
    @abstractmethod
    def is_suspect(self) -> bool:
        """Whether the job is suspected of making ranks fail, and so has to run alone."""

    @abstractmethod
    def suspect(self) -> None: ...

    @abstractmethod
    def messages(self) -> Iterator[protocol.Work]:
        """Yield the messages that hand the job to a replica, with its reply so far."""

    @abstractmethod
    def abort(self) -> None: ...

    @abstractmethod
    def fail(self, error: AioinferError) -> None: ...


class RoutedPooling(Job):
    request: PoolingRequest

    def __init__(
        self,
        request: PoolingRequest,
        adapter: Adapter | None,
        handover: Handover,
        on_end: Callable[[Job], None],
    ) -> None:
        super().__init__(replace(request, media=()), adapter, handover, on_end)
        self.request = request
        self.vectors: asyncio.Future[NDArray[np.float32]] = asyncio.Future()
        self._is_suspect = False

    @property
    def is_suspect(self) -> bool:
        return self._is_suspect

    def suspect(self) -> None:
        self._is_suspect = True

    def messages(self) -> Iterator[protocol.Work]:
        handover = replace(self._handover, is_suspect=self.is_suspect)
        media = self.request.media
        yield from map(protocol.Pixels, distinct_crops(span for each in media for span in each))
        yield protocol.Embed(self.id, self._encoded, handover, [*map(_portable, media)])

    def receive(self, float32: bytes) -> None:
        self.is_complete = True
        self._on_end(self)
        if not self.vectors.done():
            self.vectors.set_result(
                np.frombuffer(float32, np.float32).reshape(self.request.choices, -1)
            )

    def abort(self) -> None:
        self.fail(aborted())

    def fail(self, error: AioinferError) -> None:
        self._on_end(self)
        if not self.vectors.done():
            self.vectors.set_exception(error)


class RoutedGeneration(Generation, Job):
    request: Request

    def __init__(
        self,
        request: Request,
        adapter: Adapter | None,
        handover: Handover,
        max_tokens: int,
        delivery: Delivery,
        on_end: Callable[[Job], None],
        on_close: Callable[[Job], None],
    ) -> None:
        Generation.__init__(self, request)
        Job.__init__(self, request.portable(), adapter, handover, on_end)
        self._max_tokens = max_tokens
        self._delivery = delivery
        self._on_close = on_close
        self._unfinished: set[int] = set(range(request.choices))
        self._unread: list[Delta] = []
        self._running = set(self._unfinished)
        """The choices whose last delta has yet to come."""
        self._replies: list[list[int]] = [[] for _ in self._running]
        self._reasoning_tokens = [0] * request.choices
        self._alone_until: list[int] = []
        self._cached_tokens = 0
        self._attempts = 0
        self._arrived_at = time.monotonic()
        self._admitted_at = 0.0
        self._first_token_at = 0.0
        self._last_token_at = 0.0

    @property
    def is_suspect(self) -> bool:
        if not self._alone_until:
            return False
        return any(len(self._replies[each]) < self._alone_until[each] for each in self._running)

    @property
    def usage(self) -> Usage:
        unread = sum(len(delta.tokens) for delta in self._unread)
        return Usage(
            prompt_tokens=sum(map(len, self.request.prompts)),
            cached_tokens=self._cached_tokens,
            completion_tokens=sum(map(len, self._replies)) - unread,
            reasoning_tokens=sum(self._reasoning_tokens),
        )

    @property
    def summary(self) -> Summary:
        request = self.request
        return Summary(
            request.adapter,
            request.n,
            self._max_tokens,
            request.sampling.temperature,
            request.sampling.top_p,
            self._arrived_at,
            self._admitted_at,
            self._first_token_at,
            self._last_token_at,
        )

    def messages(self) -> Iterator[protocol.Work]:
        self._attempts += 1
        media = self.request.media
        yield from map(protocol.Pixels, distinct_crops(media))
        replies = [
            reply.copy() if index in self._running else None
            for index, reply in enumerate(self._replies)
        ]
        handover = replace(self._handover, replies=replies, is_suspect=self.is_suspect)
        yield protocol.Generate(self.id, self._encoded, handover, _portable(media))

    def suspect(self) -> None:
        self._alone_until = [len(reply) + TRIAL_TOKENS for reply in self._replies]

    def receive(self, update: protocol.Update, now: float) -> None:
        if update.admission:
            self._on_admission(*update.admission, now)
        if not self._unread:
            self._delivery.add(self._wake)
        self._unread += update.deltas
        self._last_token_at = now
        for delta in update.deltas:
            self._replies[delta.index] += delta.tokens
            if delta.finish_reason:
                self._running.remove(delta.index)
                if not self._running:
                    self.is_complete = True
                    self._on_end(self)

    def __exit__(self, *_: object) -> None:
        self._abort()
        self._on_close(self)

    def _on_admission(self, age: float, cached_tokens: int, now: float) -> None:
        if not self._first_token_at:
            self._admitted_at = now - age
            self._first_token_at = now
        # After a move, the reply so far is part of the prompt, and must not count as cached.
        if not (self._attempts > 1 and any(self._replies)):
            self._cached_tokens = cached_tokens

    def _read(self) -> list[Delta]:
        deltas = self._unread
        self._unread = []
        for delta in deltas:
            self._reasoning_tokens[delta.index] = delta.thought
            if delta.finish_reason:
                self._unfinished.remove(delta.index)
                num_tokens = len(self._replies[delta.index])
                delta.weight_versions = self._version_spans(delta.index, num_tokens)
        return deltas if len(deltas) == 1 else Delta.join_by_choice(deltas)

    def _num_generated(self) -> list[int]:
        return [*map(len, self._replies)]

    def _finish_as_aborted(self) -> None:
        self._on_end(self)
        deltas = [
            Delta(index, "", [], not self._replies[index], "abort", thought=thought)
            for index, thought in enumerate(self._reasoning_tokens)
            if index in self._running
        ]
        self.receive(protocol.Update(self.id, deltas), time.monotonic())
        self._delivery.start()

    def _abort(self) -> None:
        self._unfinished.clear()
        self._on_end(self)


def _portable(media: tuple[MediaSpan, ...]) -> protocol.Spans:
    return [(span.start, span.end, span.crop.digest, span.first) for span in media]

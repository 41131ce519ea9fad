"""The interface through which the APIs use one engine, or several replicas behind a router."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from aioinfer.base.fairness import CLIENT, Shares
from aioinfer.config.model import ModelConfig
from aioinfer.engine.generation import DEFAULT_VERSION, Generation
from aioinfer.engine.lora import Adapter, Adapters
from aioinfer.engine.meter import METER
from aioinfer.engine.request import MAX_LOGPROBS, Handover, PoolingRequest, Request
from aioinfer.engine.sequence_maker import SequenceMaker
from aioinfer.errors import AioinferError, OverloadedError, RequestError, UnavailableError
from aioinfer.multimodal.budget import MediaBudget
from aioinfer.specs.messages import Limits

_FINISH_POLL = 0.02  # seconds


class Abortable(Protocol):
    @property
    def request(self) -> Request | PoolingRequest: ...

    def abort(self) -> None:
        """End the request now. A generation keeps its tokens, and finishes as `abort`."""


class Backlog(NamedTuple):
    running: int
    waiting: int
    waiting_tokens: int


class EngineClient(ABC):
    """Every method runs on the event loop, and none blocks it."""

    def __init__(
        self, config: ModelConfig, limits: Limits, sequences: SequenceMaker, adapters: Adapters
    ) -> None:
        self.limits = limits
        self.adapters = adapters
        self.pixels = MediaBudget(config)
        self.weight_version = DEFAULT_VERSION
        self.is_refusing = False
        """Whether new requests get a 503, as during most kinds of pause."""
        self._config = config
        self._sequences = sequences
        self._error: AioinferError | None = None
        self._sequence_shares = Shares(limits.max_num_seqs + config.max_queued_requests)
        self._token_shares = Shares(config.max_queued_tokens)
        self._num_wide_logprobs = 0

    @abstractmethod
    def generate(self, request: Request) -> Generation:
        """Queue all of the request's sequences, or raise and queue none."""

    @abstractmethod
    async def embed(self, request: PoolingRequest) -> NDArray[np.float32]:
        """Each prompt's pooled hidden state, or a classifier's logits. Neither is normalised."""

    @abstractmethod
    def reset_prefix_cache(self) -> None: ...

    @abstractmethod
    def fail(self, error: AioinferError) -> None:
        """End every request, present and future, with this error."""

    @abstractmethod
    def _backlog(self) -> Backlog: ...

    @abstractmethod
    def _unfinished_jobs(self) -> list[Abortable]: ...

    def abort(self, request_ids: Collection[str] | None = None) -> int:
        """End the requests that have these ids, or else all, and return how many there were."""
        jobs = self._unfinished_jobs()
        if request_ids is not None:
            jobs = [job for job in jobs if job.request.id in request_ids]
        for job in jobs:
            job.abort()
        return len(jobs)

    async def finish_requests(self, unless: Callable[[], bool]) -> None:
        """Wait for the requests that are there now, or until `unless` holds."""
        jobs = {*self._unfinished_jobs()}
        while jobs and not unless():
            await asyncio.sleep(_FINISH_POLL)
            jobs.intersection_update(self._unfinished_jobs())

    def set_weight_version(self, version: str) -> None:
        """Label the tokens from now on. No step may be in flight."""
        self.weight_version = version
        for job in self._unfinished_jobs():
            if isinstance(job, Generation):
                job.set_weight_version(version)

    def check_alive(self) -> None:
        if self._error:
            raise self._error

    def check_room(self, sequences: int = 1, tokens: int = 1) -> None:
        """Raise if the queue is full. An idle server takes any request, so a retry can succeed."""
        self.check_alive()
        if self.is_refusing:
            raise UnavailableError("Generation is paused. Try again once it has been resumed.")
        running, waiting, waiting_tokens = self._backlog()
        client = CLIENT.get().name
        if running + waiting and (
            not self._sequence_shares.has_room(client, sequences, used=running + waiting)
            or (waiting and not self._token_shares.has_room(client, tokens, used=waiting_tokens))
        ):
            raise OverloadedError(
                f"The queue is full: {running} sequences are running, and "
                f"{waiting} of {waiting_tokens} tokens are waiting. Try again in a moment."
            )

    def _admit(self, request: Request | PoolingRequest) -> Handover:
        """Validate the request, check that the queue has room, and fix its seeds."""
        handover = self._sequences.begin(request)
        self.check_room(request.choices, request.prompt_tokens)
        self.pixels.check(request.client.name, request.media_bytes)
        # All of these could be in one step's result, which must fit a frame between two ranks.
        if self._num_wide_logprobs + request.num_wide_logprobs > 2 * MAX_LOGPROBS:
            raise OverloadedError("The queue is full of log-probabilities. Try again in a moment.")
        if (meter := METER.get()) is not None:
            name = request.adapter or self._config.model_names[0]
            meter.on_prompts(name, sum(map(len, request.prompts)) + self._sequences.encoder_tokens)
        return handover

    def _adapter_of(self, request: Request | PoolingRequest) -> Adapter | None:
        return None if request.adapter is None else self.adapters[request.adapter]

    def _hold(self, request: Request | PoolingRequest, adapter: Adapter | None) -> None:
        """Charge the request to its client's share and keep its adapter, until `_let_go`."""
        self.pixels.add(request.client.name, request.media_bytes)
        self._num_wide_logprobs += request.num_wide_logprobs
        self._sequence_shares.add(request.client.name, request.choices)
        self._token_shares.add(request.client.name, request.prompt_tokens)
        if adapter is not None:
            adapter.ref_count += 1

    def _let_go(self, request: Request | PoolingRequest, adapter: Adapter | None) -> None:
        self.pixels.add(request.client.name, -request.media_bytes)
        self._num_wide_logprobs -= request.num_wide_logprobs
        self._sequence_shares.add(request.client.name, -request.choices)
        self._token_shares.add(request.client.name, -request.prompt_tokens)
        self.adapters.release(adapter)


def rank_failure() -> RequestError:
    message = "This request made a rank fail three times, the last of them while it ran alone."
    return RequestError(message, code="rank_failure")

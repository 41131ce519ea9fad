"""Admits requests, and keeps the ranks supplied with steps."""

import asyncio
import logging
import secrets
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from aioinfer.config import Config
from aioinfer.engine.choice import Choice
from aioinfer.engine.delivery import Delivery
from aioinfer.engine.generation import Generation
from aioinfer.engine.kv_cache.manager import KVCacheManager
from aioinfer.engine.lora import Adapter, Adapters
from aioinfer.engine.masker import Masker
from aioinfer.engine.pace import PrefillPace
from aioinfer.engine.pooling import PoolingJob
from aioinfer.engine.request import PoolingRequest, Request
from aioinfer.engine.scheduler import Scheduler
from aioinfer.engine.sequence_maker import SequenceMaker
from aioinfer.engine.stats import Stats
from aioinfer.errors import (
    AioinferError,
    NotFoundError,
    OverloadedError,
    RequestError,
    UnavailableError,
)
from aioinfer.loader import Checkpoint
from aioinfer.messages import Limits, Ranks, StepResult
from aioinfer.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_KILLS = "This request made a rank fail three times, the last of them while it ran alone."
_LAUNCH_WAIT = 0.02  # seconds that delivery waits, at most, for a GPU's next launch
_MOST_PIXEL_BYTES = 4 << 30  # of the requests under way, which keep them in case of a preemption


class Engine:
    """Lives on the event loop, and never waits there."""

    def __init__(
        self,
        config: Config,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        ranks: Ranks,
        adapters: Adapters,
        limits: Limits,
        on_gpu: bool,
    ) -> None:
        self.limits = limits
        self.adapters = adapters
        self.stats = Stats()
        self.kv_cache = KVCacheManager(limits, secrets.randbits(64))
        self.pool = self.kv_cache.pool
        pace = None if config.max_num_batched_tokens else PrefillPace(limits.max_step_tokens)
        self.scheduler = Scheduler(limits, self.kv_cache, ranks.store, self.stats, pace)
        self._config = config
        self._vocab_size = checkpoint.spec.vocab_size
        self._tokenizer = tokenizer
        self._sequences = SequenceMaker(config, checkpoint, tokenizer.eos_ids, limits.max_length)
        self.eos_ids = self._sequences.eos
        self._ranks = ranks
        self._launch_wait = _LAUNCH_WAIT if on_gpu else 0
        self._depth = max(2, limits.stages)  # one step runs while the next is prepared
        self._delivery = Delivery()
        self._masker = Masker(self._vocab_size, limits.stages, ranks.submit_masks)
        self._jobs: dict[Generation | PoolingJob, Adapter | None] = {}
        self._error: AioinferError | None = None
        self._is_paused = False

    def generate(self, request: Request) -> Generation:
        """Queue all of the request, or raise and queue none of it."""
        request.check(self._vocab_size, self.limits.max_length)
        self.check_room(request.choices, request.prompt_tokens)
        if request.images:
            self._check_pixels(request)
        adapter = None if request.adapter is None else self.adapters[request.adapter]
        families = self._sequences.make(request, adapter)
        generation = Generation(request, self.scheduler, self._delivery, self.stats, self._close)
        for family in families:
            self.stats.count_request(family)
            for sequence in family:
                index = len(generation.choices)
                generation.add(Choice(index, sequence, family[0], request, self._tokenizer))
        self._open(generation, adapter)
        return generation

    async def embed(self, request: PoolingRequest) -> NDArray[np.float32]:
        """Each prompt's pooled hidden state, or a classifier's logits. Neither is normalised."""
        request.check(self._vocab_size, self.limits.max_length)
        self.check_room(len(request.prompts), request.prompt_tokens)
        adapter = None if request.adapter is None else self.adapters[request.adapter]
        job = PoolingJob(self._sequences.make_pooled(request, adapter), self.scheduler, self.stats)
        self._open(job, adapter)
        try:
            return await job.vectors()
        finally:
            self._close(job)

    def check_room(self, sequences: int = 1, tokens: int = 1) -> None:
        """An idle server takes any valid request, so a retry can always succeed."""
        if self._error:
            raise self._error
        scheduler, config = self.scheduler, self._config
        present = len(scheduler.running) + len(scheduler.waiting)
        if present and (
            present + sequences > self.limits.max_rows + config.max_queued_requests
            or (scheduler.waiting and scheduler.waiting_tokens + tokens > config.max_queued_tokens)
        ):
            raise OverloadedError(
                f"The queue is full: {len(scheduler.running)} sequences are running, and "
                f"{len(scheduler.waiting)} of {scheduler.waiting_tokens} tokens are waiting. "
                "Try again in a moment."
            )

    def reset_prefix_cache(self) -> None:
        self.kv_cache.reset_prefix_cache()

    def fail(self, error: AioinferError) -> None:
        """End every request, present and future, with this error."""
        self._error = error
        for job in self._jobs:
            job.fail(error)

    def close(self) -> None:
        self.fail(UnavailableError("The server is shutting down."))
        self._masker.close()

    def on_launch(self) -> None:
        self._delivery.start()

    def on_result(self, result: StepResult) -> None:
        self.scheduler.confirm(result)
        self._masker.on_result()
        submitted = self._submit_steps(answer=True)
        self._delivery.start(within=self._launch_wait if submitted else 0)

    def on_restart(self) -> None:
        """Sampling is stateless, so each sequence goes on as it would after a preemption."""
        self._is_paused = True
        self._masker.reset()
        self._delivery.start()
        for culprit in self.scheduler.restart():
            culprit.on_failure(RequestError(_KILLS, code="rank_failure"))

    def on_resume(self, lost_adapters: Mapping[int, str]) -> None:
        for job, adapter in list(self._jobs.items()):
            if adapter is not None and adapter.id in lost_adapters:
                job.fail(NotFoundError(f"The adapter {adapter.name!r} was lost in a restart."))
        for adapter in [each for each in self.adapters if each.id in lost_adapters]:
            log.error("The adapter %r is lost: %s", adapter.name, lost_adapters[adapter.id])
            self.adapters.withdraw(adapter.name)
        self._is_paused = False
        self._submit_steps()

    def _check_pixels(self, request: Request) -> None:
        held = sum(job.request.pixel_bytes for job in self._jobs if isinstance(job, Generation))
        if held and held + request.pixel_bytes > _MOST_PIXEL_BYTES:
            raise OverloadedError("The queue is full of images. Try again in a moment.")

    def _open(self, job: Generation | PoolingJob, adapter: Adapter | None) -> None:
        self._jobs[job] = adapter
        if adapter is not None:
            adapter.ref_count += 1
        # Later in this turn of the loop, so that requests that arrive together share a step.
        asyncio.get_running_loop().call_soon(self._submit_steps)

    def _close(self, job: Generation | PoolingJob) -> None:
        self.adapters.release(self._jobs.pop(job))

    def _submit_steps(self, answer: bool = False) -> bool:
        """Return whether there were any. `answer` says that a result has just come."""
        if self._is_paused:
            return False
        in_flight, submitted = self.scheduler.in_flight, False
        while len(in_flight) < self._depth and (step := self.scheduler.schedule()):
            self._ranks.submit(step)
            self._masker.on_step([in_flight[-1][index] for index in step.masked])
            submitted = True
        # A rank reports a step once it has launched the next, or has heard that there is none.
        if len(in_flight) == 1 and (submitted or answer):
            self._ranks.submit(None)
        return submitted

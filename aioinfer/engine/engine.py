"""The engine's core: admits requests, submits steps to the ranks, and handles their results."""

import asyncio
import logging
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from aioinfer.config.model import ModelConfig
from aioinfer.engine.choice import Choice
from aioinfer.engine.client import Abortable, Backlog, EngineClient, rank_failure
from aioinfer.engine.delivery import Delivery
from aioinfer.engine.kv_cache.disk import DiskTier
from aioinfer.engine.kv_cache.manager import KVCacheManager
from aioinfer.engine.local_generation import LocalGeneration
from aioinfer.engine.lora import Adapter, Adapters
from aioinfer.engine.masker import Masker
from aioinfer.engine.pace import PrefillPace
from aioinfer.engine.pooling import PoolingJob
from aioinfer.engine.request import Handover, PoolingRequest, Request
from aioinfer.engine.scheduler import Scheduler
from aioinfer.engine.sequence import Sequence
from aioinfer.engine.sequence_maker import SequenceMaker
from aioinfer.engine.stats import EngineState, Stats
from aioinfer.engine.turns import Seat, Turns
from aioinfer.errors import (
    AioinferError,
    NonFiniteError,
    UnavailableError,
)
from aioinfer.loader import Checkpoint
from aioinfer.specs.disk import DiskRanks
from aioinfer.specs.messages import Limits, Ranks, StepResult
from aioinfer.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# Readers are woken after the GPU's next launch, which needs the GIL, or after so many seconds.
_MAX_LAUNCH_WAIT = 0.02


class Engine(EngineClient):
    def __init__(
        self,
        config: ModelConfig,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        ranks: Ranks,
        adapters: Adapters,
        limits: Limits,
        on_gpu: bool,
        turns: Turns | None = None,
    ) -> None:
        """Engines whose models share a device must share their `turns`."""
        sequences = SequenceMaker(config, checkpoint, tokenizer.eos_ids, limits.max_length)
        super().__init__(config, limits, sequences, adapters)
        self.eos_ids = sequences.eos
        self._stats = Stats()
        self._kv_cache = KVCacheManager(limits)
        pace = None if config.max_num_batched_tokens else PrefillPace(limits.max_num_batched_tokens)
        self._scheduler = Scheduler(limits, self._kv_cache, ranks.store, self._stats, pace)
        self._turns = turns or Turns()
        self._seat = Seat(self._scheduler.fair_share, self._scheduler.in_flight, self._submit_steps)
        self._turns.join(self._seat)
        self._tokenizer = tokenizer
        self._ranks = ranks
        self._launch_wait = _MAX_LAUNCH_WAIT if on_gpu else 0
        self._max_steps_in_flight = max(
            2, limits.stages
        )  # one step runs while the next is prepared
        self.delivery = Delivery()
        self._masker = Masker(checkpoint.spec.vocab_size, limits.stages, ranks.submit_masks)
        self._jobs: dict[LocalGeneration | PoolingJob, Adapter | None] = {}
        self._is_restarting = False
        self._is_held = False
        self._drained = asyncio.Event()
        """Is set when the last step in flight of an engine that is held has ended."""
        self._has_updated_weights = False

    def generate(self, request: Request, handover: Handover | None = None) -> LocalGeneration:
        """A request that comes with a `handover` has already been admitted by the router."""
        handover = handover or self._admit(request)
        adapter = self._adapter_of(request)
        choices: list[Choice] = []
        for prompt_choices in self._sequences.make(request, adapter, handover):
            self._stats.count_request(prompt_choices)
            for sequence in prompt_choices:
                choices.append(Choice(len(choices), sequence, request, self._tokenizer))
        for choice, reply in zip(choices, handover.replies, strict=False):
            if reply:
                choice.resume(reply)
        if handover.is_suspect:
            for choice in choices:
                choice.sequence.suspect()
        generation = LocalGeneration(
            request, choices, self._scheduler, self.delivery, self._stats, self._close
        )
        generation.weight_version = self.weight_version
        self._open(generation, adapter)
        return generation

    async def embed(
        self, request: PoolingRequest, handover: Handover | None = None
    ) -> NDArray[np.float32]:
        handover = handover or self._admit(request)
        adapter = self._adapter_of(request)
        sequences = self._sequences.make_pooled(request, adapter)
        if handover.is_suspect:
            for sequence in sequences:
                sequence.suspect()
        job = PoolingJob(request, sequences, self._scheduler, self._stats)
        self._open(job, adapter)
        try:
            return await job.vectors()
        finally:
            self._close(job)

    def state(self) -> EngineState:
        running = self._scheduler.running
        waiting = self._scheduler.waiting
        pool = self._kv_cache.pool
        return EngineState(
            self.limits,
            self._stats,
            len(running),
            len(waiting),
            pool.usage,
            self._adapter_names(running),
            self._adapter_names(waiting),
            pool.idle_share,
            pool.host.usage if pool.host else 0,
        )

    def add_disk(self, config: ModelConfig, checkpoint: Checkpoint, ranks: DiskRanks) -> None:
        """Give the prefix cache its tier on disk, before the first request."""
        self._scheduler.disk = DiskTier(
            config,
            checkpoint.encoded_spec,
            ranks,
            self._kv_cache,
            self._stats,
            self._scheduler.in_flight,
            on_ready=self._submit_steps,
        )

    async def save_kv_cache(self, seconds: float) -> None:
        """Wait for at most so long, until the disk has the blocks of all finished requests."""
        if (disk := self._scheduler.disk) and not await disk.writer.flush(seconds):
            log.warning("Part of the KV cache was not saved within %.1f s", seconds)

    def reset_prefix_cache(self) -> None:
        self._scheduler.reset_prefix_cache()

    def reset_encoder_cache(self) -> None:
        self._scheduler.reset_encoder_cache()

    def preempt_all(self) -> None:
        """Have every running sequence computed again. No request is blamed."""
        self._scheduler.preempt_all()

    async def hold(self) -> None:
        """Submit no more steps until `release`, and wait for those in flight."""
        self._is_held = True
        if self._scheduler.in_flight:
            self._drained.clear()
            await self._drained.wait()

    def release(self) -> None:
        self._is_held = False
        self._submit_steps()

    def on_sleep(self) -> None:
        """The ranks of an engine that is held are about to lose their rows and caches."""
        self._scheduler.preempt_all()
        self._scheduler.restart()  # which finds nothing running to blame

    def on_new_weights(self) -> None:
        """Forget all that an engine that is held has computed with the weights so far."""
        self._has_updated_weights = True
        self._scheduler.on_new_weights()

    def fail(self, error: AioinferError) -> None:
        self._error = error
        self._turns.leave(self._seat)
        for job in self._jobs:
            job.fail(error)

    def close(self) -> None:
        self.fail(UnavailableError("The server is shutting down."))
        self._masker.close()
        if self._scheduler.disk:
            self._scheduler.disk.close()

    def on_launch(self) -> None:
        self.delivery.start()

    def on_result(self, result: StepResult) -> None:
        if failed := self._scheduler.confirm(result):
            self._fail_non_finite(failed)
        self._masker.on_result()
        self._turns.charge(self._seat)
        submitted = self._submit_steps(after_result=True)
        self._turns.wake_waiting()
        self.delivery.start(within=self._launch_wait if submitted else 0)

    def on_restart(self) -> None:
        """Sampling is stateless, so each sequence goes on as it would after a preemption."""
        self._is_restarting = True
        self._is_held |= self._has_updated_weights  # new ranks have the start's weights at first
        self._masker.reset()
        self.delivery.start()
        for culprit in self._scheduler.restart():
            culprit.on_failure(rank_failure())
        self._turns.wake_waiting()

    def on_resume(self, lost_adapters: Mapping[int, str]) -> None:
        for job, adapter in list(self._jobs.items()):
            if adapter is not None and adapter.id in lost_adapters:
                job.fail(adapter.lost())
        for adapter in [each for each in self.adapters if each.id in lost_adapters]:
            log.error("The adapter %r is lost: %s", adapter.name, lost_adapters[adapter.id])
            self.adapters.withdraw(adapter.name)
        self._is_restarting = False
        self._submit_steps()

    def _fail_non_finite(self, sequences: list[Sequence]) -> None:
        ids = {sequence.adapter for sequence in sequences}
        sources = {each.source for each in self._jobs.values() if each and each.id in ids}
        log.error(
            "The model computed values that are not finite for %d sequence(s)%s. Their requests "
            "fail, and the others go on.",
            len(sequences),
            "".join(f", with the adapter from {source!r}" for source in sorted(sources)),
        )
        for sequence in sequences:
            sequence.on_failure(NonFiniteError.create())

    def _unfinished_jobs(self) -> list[Abortable]:
        return [job for job in self._jobs if job.is_unfinished]

    def _backlog(self) -> Backlog:
        scheduler = self._scheduler
        return Backlog(
            len(scheduler.running), len(scheduler.waiting), scheduler.waiting.num_prompt_tokens
        )

    def _adapter_names(self, sequences: list[Sequence]) -> list[str]:
        ids = {sequence.adapter for sequence in sequences} if self.limits.adapter_slots else set()
        return [adapter.name for adapter in self.adapters if adapter.id in ids]

    def _open(self, job: LocalGeneration | PoolingJob, adapter: Adapter | None) -> None:
        self._jobs[job] = adapter
        self._hold(job.request, adapter)
        # Deferred, so that requests that arrive together share a step.
        asyncio.get_running_loop().call_soon(self._submit_steps)

    def _close(self, job: LocalGeneration | PoolingJob) -> None:
        self._let_go(job.request, self._jobs.pop(job))

    def _submit_steps(self, after_result: bool = False) -> bool:
        """Submit as many steps as may be in flight, and return whether there were any."""
        if self._is_restarting:
            return False
        in_flight = self._scheduler.in_flight
        if self._is_held and not in_flight:
            self._drained.set()
        max_in_flight = 0 if self._is_held else self._max_steps_in_flight
        submitted = False
        while (
            len(in_flight) < max_in_flight
            and self._turns.may_submit(self._seat)
            and (step := self._scheduler.schedule())
        ):
            self._ranks.submit(step)
            self._masker.on_step(step, in_flight[-1])
            submitted = True
        # A rank reports a step only after it launches the next, or is told that none follows.
        if len(in_flight) == 1 and (submitted or after_result):
            self._ranks.submit(None)
        return submitted

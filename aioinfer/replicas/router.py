"""Makes replicas act as one engine: sends each request to one, and to another if that fails."""

import itertools
import logging
import time
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from aioinfer.config.server import Config
from aioinfer.engine.client import Backlog, EngineClient, rank_failure
from aioinfer.engine.delivery import Delivery
from aioinfer.engine.lora import Adapters
from aioinfer.engine.request import PoolingRequest, Request
from aioinfer.engine.sequence_maker import SequenceMaker
from aioinfer.errors import AioinferError, FaultError, NonFiniteError, NotFoundError, RequestError
from aioinfer.replicas import protocol
from aioinfer.replicas.adapters import ReplicatedAdapters
from aioinfer.replicas.core import Loaded
from aioinfer.replicas.jobs import Job, RoutedGeneration, RoutedPooling
from aioinfer.replicas.policy import CacheAwarePolicy
from aioinfer.replicas.replica import Replica
from aioinfer.specs.messages import Limits

log = logging.getLogger(__name__)


class Router(EngineClient):
    def __init__(
        self, config: Config, loaded: Loaded, limits: Limits, replicas: Sequence[Replica]
    ) -> None:
        """`limits` are those of all replicas together."""
        checkpoint = loaded.checkpoint
        self._hosts = ReplicatedAdapters(replicas)
        sequences = SequenceMaker(config, checkpoint, loaded.tokenizer.eos_ids, limits.max_length)
        adapters = Adapters(config, self._hosts, loaded.engine.adapters.check_folder)
        super().__init__(config, limits, sequences, adapters)
        self._replicas = replicas
        self._policy = CacheAwarePolicy(len(replicas), limits, config.enable_prefix_caching)
        self._delivery = Delivery()
        self._ids = itertools.count(1)
        self._jobs: dict[Job, Replica | None] = {}
        """In the order of their arrival. None while no replica is ready."""
        self._attempts: dict[int, Job] = {}
        self._loads = [0] * len(replicas)
        self._sequence_count = 0
        self._prompting: set[Job] = set()
        """Those of which nothing has come back yet."""
        self._prompt_tokens = 0
        for replica in replicas:
            replica.on_result = partial(self._on_result, replica)

    def generate(self, request: Request) -> RoutedGeneration:
        handover, prompt = self._admit(request), request.prompts[0]
        max_tokens = self._sequences.max_length(request, prompt, handover) - len(prompt)
        adapter, delivery = self._adapter_of(request), self._delivery
        job = RoutedGeneration(
            request, adapter, handover, max_tokens, delivery, self._end, self._close
        )
        self._open(job)
        return job

    async def embed(self, request: PoolingRequest) -> NDArray[np.float32]:
        handover = self._admit(request)
        job = RoutedPooling(request, self._adapter_of(request), handover, self._end)
        self._open(job)
        try:
            return await job.vectors
        finally:
            self._end(job)
            self._close(job)

    def reset_prefix_cache(self) -> None:
        for replica in self._replicas:
            replica.send(protocol.ResetPrefixCache())
            self._policy.forget(replica.index)

    def fail(self, error: AioinferError) -> None:
        self._error = error
        for job in list(self._jobs):
            job.fail(error)

    def evacuate(self, replica: Replica) -> None:
        """It has failed. Its requests go on elsewhere, but for a suspect that was running alone."""
        replica.is_ready = False
        self._policy.forget(replica.index)
        self._hosts.on_down(replica)
        jobs = [job for job, at in self._jobs.items() if at is replica]
        if suspects := [job for job in jobs if job.is_suspect]:
            jobs.remove(culprit := min(suspects, key=lambda job: job.id))  # they take turns
            culprit.fail(rank_failure())
        for job in jobs:
            self._take_back(job)
            job.on_fault()
            self._dispatch(job)

    async def readmit(self, replica: Replica) -> None:
        """It has an engine again."""
        problems = await self._hosts.catch_up(replica)
        for adapter in [each for each in self.adapters if each.id in problems]:
            log.error("The adapter %r is lost: %s", adapter.name, problems[adapter.id])
            self.adapters.withdraw(adapter.name)
        replica.is_ready = True
        for job in [job for job, at in self._jobs.items() if at is None]:
            self._dispatch(job)

    def _backlog(self) -> Backlog:
        running = min(self._sequence_count, self.limits.max_num_seqs)
        waiting = max(self._sequence_count - running, len(self._prompting) - len(self._replicas))
        return Backlog(self._sequence_count - waiting, waiting, self._prompt_tokens)

    def _open(self, job: Job) -> None:
        self._hold(job.request, job.adapter)
        self._sequence_count += job.request.choices
        self._prompting.add(job)
        self._prompt_tokens += job.request.prompt_tokens
        self._jobs[job] = None
        self._dispatch(job)

    def _dispatch(self, job: Job) -> None:
        ready = [each for each in self._replicas if each.is_ready]
        if not (usable := [each for each in ready if not each.is_stalling] or ready):
            return
        request = job.request
        # The replica that the client named is passed over only while it cannot serve.
        usable = [x for x in usable if x.index == request.client.data_parallel_rank] or usable
        key = job.adapter.identity if job.adapter else "", request.cache_salt
        images = request.images if isinstance(request, Request) else ()
        hashes = self._policy.hashes(key, request.prompts[0], images)
        index = self._policy.choose(hashes, {x.index: self._loads[x.index] for x in usable})
        replica = self._jobs[job] = self._replicas[index]
        self._loads[index] += request.choices
        job.id = next(self._ids)
        self._attempts[job.id] = job
        for command in job.commands():
            replica.send(command)

    def _take_back(self, job: Job) -> None:
        if (replica := self._jobs[job]) is not None:
            if not job.is_complete:
                replica.send(protocol.Abort(job.id))
            self._loads[replica.index] -= job.request.choices
            del self._attempts[job.id]
            self._jobs[job], job.id = None, 0

    def _end(self, job: Job) -> None:
        if job in self._jobs:
            self._take_back(job)
            self._has_begun(job)
            self._sequence_count -= job.request.choices
            del self._jobs[job]

    def _close(self, job: Job) -> None:
        self._let_go(job.request, job.adapter)

    def _has_begun(self, job: Job) -> None:
        if job in self._prompting:
            self._prompting.remove(job)
            self._prompt_tokens -= job.request.prompt_tokens

    def _on_result(self, replica: Replica, result: protocol.Result) -> None:
        match result:
            case protocol.Updates():
                self._on_updates(replica, result.updates)
            case protocol.AdapterRead():
                self._hosts.on_read(replica, result)
            case protocol.Vectors() if isinstance(
                job := self._attempts.get(result.id), RoutedPooling
            ):
                job.receive(result.float32)
            case protocol.Refused() if job := self._attempts.get(result.id):
                job.fail(_error_of(result, job))

    def _on_updates(self, replica: Replica, updates: list[protocol.Update]) -> None:
        now, attempts = time.monotonic(), self._attempts
        for update in updates:
            if (job := attempts.get(update.id)) is not None:
                if update.admission:
                    self._has_begun(job)
                job.receive(update, now)  # type: ignore[attr-defined]  # only generations have any
        self._delivery.add(partial(replica.send, protocol.Delivered()))
        self._delivery.start()


def _error_of(refused: protocol.Refused, job: Job) -> AioinferError:
    if not refused.kind:
        return FaultError(refused.message)
    if refused.kind == NotFoundError.__name__ and job.adapter:  # a replica knows only its id
        return job.adapter.lost()
    kind = NonFiniteError if refused.kind == NonFiniteError.__name__ else RequestError
    return kind(refused.message, refused.param, refused.code)

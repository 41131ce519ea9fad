"""Makes replicas act as one engine: sends each request to one, and to another if that fails."""

import itertools
import logging
import time
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from aioinfer.config.server import Config
from aioinfer.engine.blame import blame
from aioinfer.engine.client import Abortable, Backlog, EngineClient, rank_failure
from aioinfer.engine.delivery import Delivery
from aioinfer.engine.lora import Adapters
from aioinfer.engine.request import PoolingRequest, Request
from aioinfer.engine.sequence_maker import SequenceMaker
from aioinfer.errors import AioinferError, FaultError, NonFiniteError, NotFoundError, RequestError
from aioinfer.replicas import protocol
from aioinfer.replicas.adapters import ReplicatedAdapters
from aioinfer.replicas.commands import ResetPrefixCache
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
        """`limits` describes all replicas together."""
        checkpoint = loaded.checkpoint
        self._replicated = ReplicatedAdapters(replicas)
        sequences = SequenceMaker(config, checkpoint, loaded.tokenizer.eos_ids, limits.max_length)
        adapters = Adapters(config, self._replicated, loaded.engine.adapters.check_folder)
        super().__init__(config, limits, sequences, adapters)
        self._replicas = replicas
        self._policy = CacheAwarePolicy(len(replicas), limits, config.enable_prefix_caching)
        self._delivery = Delivery()
        self._ids = itertools.count(1)
        self._jobs: dict[Job, Replica | None] = {}
        """Each job's replica, in order of arrival. The replica is None while none is ready."""
        self._attempts: dict[int, Job] = {}
        self._loads = [0] * len(replicas)
        self._sequence_count = 0
        self._prefilling: set[Job] = set()
        """The jobs that have no first token yet."""
        self._prompt_tokens = 0
        for replica in replicas:
            replica.on_result = partial(self._on_result, replica)

    def generate(self, request: Request) -> RoutedGeneration:
        handover = self._admit(request)
        prompt = request.prompts[0]
        max_tokens = self._sequences.max_length(request, prompt, handover) - len(prompt)
        adapter = self._adapter_of(request)
        job = RoutedGeneration(
            request, adapter, handover, max_tokens, self._delivery, self._end, self._close
        )
        job.weight_version = self.weight_version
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
            replica.tell(ResetPrefixCache())
            self._policy.forget(replica.index)

    def fail(self, error: AioinferError) -> None:
        self._error = error
        for job in list(self._jobs):
            job.fail(error)

    def evacuate(self, replica: Replica) -> None:
        """Move a failed replica's requests to the others, except one that is found to blame."""
        self._policy.forget(replica.index)
        jobs = [job for job, holder in self._jobs.items() if holder is replica]
        # Suspects take turns to run alone. Without a suspect, any job may have been running.
        suspects = sorted((job for job in jobs if job.is_suspect), key=lambda job: job.id)
        for culprit in blame(suspects[:1] or jobs):
            jobs.remove(culprit)
            culprit.fail(rank_failure())
        for job in jobs:
            self._take_back(job)
            self._dispatch(job)

    async def readmit(self, replica: Replica) -> None:
        """Send requests to a restarted replica again, once it has loaded the adapters."""
        problems = await self._replicated.catch_up(replica)
        for adapter in [each for each in self.adapters if each.id in problems]:
            log.error("The adapter %r is lost: %s", adapter.name, problems[adapter.id])
            self.adapters.withdraw(adapter.name)
        replica.is_admitted = True
        for job in [job for job, holder in self._jobs.items() if holder is None]:
            self._dispatch(job)

    def _unfinished_jobs(self) -> list[Abortable]:
        return [*self._jobs]

    def _backlog(self) -> Backlog:
        running = min(self._sequence_count, self.limits.max_num_seqs)
        waiting = max(self._sequence_count - running, len(self._prefilling) - len(self._replicas))
        return Backlog(self._sequence_count - waiting, waiting, self._prompt_tokens)

    def _open(self, job: Job) -> None:
        self._hold(job.request, job.adapter)
        self._sequence_count += job.request.choices
        self._prefilling.add(job)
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
        media = request.media if isinstance(request, Request) else [*request.media, ()][0]
        hashes = self._policy.hashes(key, request.prompts[0], media)
        index = self._policy.choose(hashes, {x.index: self._loads[x.index] for x in usable})
        replica = self._jobs[job] = self._replicas[index]
        self._loads[index] += request.choices
        job.id = next(self._ids)
        self._attempts[job.id] = job
        for message in job.messages():
            replica.send(message)

    def _take_back(self, job: Job) -> None:
        if (replica := self._jobs[job]) is not None:
            if not job.is_complete:
                replica.send(protocol.Abort(job.id))
            self._loads[replica.index] -= job.request.choices
            del self._attempts[job.id]
            self._jobs[job] = None
            job.id = 0

    def _end(self, job: Job) -> None:
        if job in self._jobs:
            self._take_back(job)
            self._end_prefill(job)
            self._sequence_count -= job.request.choices
            del self._jobs[job]

    def _close(self, job: Job) -> None:
        self._let_go(job.request, job.adapter)

    def _end_prefill(self, job: Job) -> None:
        if job in self._prefilling:
            self._prefilling.remove(job)
            self._prompt_tokens -= job.request.prompt_tokens

    def _on_result(self, replica: Replica, result: protocol.Result) -> None:
        match result:
            case protocol.Updates():
                self._on_updates(replica, result.updates)
            case protocol.Vectors() if isinstance(
                job := self._attempts.get(result.id), RoutedPooling
            ):
                job.receive(result.float32)
            case protocol.Refused() if job := self._attempts.get(result.id):
                job.fail(_error_of(result, job))

    def _on_updates(self, replica: Replica, updates: list[protocol.Update]) -> None:
        now = time.monotonic()
        attempts = self._attempts
        for update in updates:
            if (job := attempts.get(update.id)) is not None:
                if update.admission:
                    self._end_prefill(job)
                job.receive(update, now)  # type: ignore[attr-defined]  # only generations get updates
        # A sequence beyond a replica's --max-num-seqs waits in its queue, and makes no chunks.
        streams = [min(load, self.limits.max_num_seqs // len(self._loads)) for load in self._loads]
        delivered = protocol.Delivered(sum(streams) - streams[replica.index])
        self._delivery.add(partial(replica.send, delivered))
        self._delivery.start()


def _error_of(refused: protocol.Refused, job: Job) -> AioinferError:
    if not refused.kind:
        return FaultError(refused.message)
    if refused.kind == NotFoundError.__name__ and job.adapter:  # a replica knows only its id
        return job.adapter.lost()
    kind = NonFiniteError if refused.kind == NonFiniteError.__name__ else RequestError
    return kind(refused.message, refused.param, refused.code)

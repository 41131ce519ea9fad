"""One replica, in the process of its first rank: starts its ranks, and puts an engine over them."""

import asyncio
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from aioinfer.actors.disk import RankDisks
from aioinfer.actors.leader import Leader
from aioinfer.actors.lifecycle import Lifecycle
from aioinfer.base.progress import Progress
from aioinfer.checkpoint.adapter import read_adapter
from aioinfer.checkpoint.adapter.sources import find_adapter
from aioinfer.checkpoint.files import expand
from aioinfer.checkpoint.identity import unchanged
from aioinfer.checkpoint.pooling import Dense
from aioinfer.checkpoint.tensors import TensorIndex
from aioinfer.config.server import Config
from aioinfer.engine.engine import Engine
from aioinfer.engine.lora import Adapters, read_state, write_state
from aioinfer.engine.structured_outputs import StructuredOutputs
from aioinfer.loader import Checkpoint
from aioinfer.loader.answers import read_answers
from aioinfer.loader.find import check_fit, find_checkpoint, find_weights
from aioinfer.loader.vision import with_vision_fallback
from aioinfer.machine.capability import for_capability
from aioinfer.replicas.identity import ReplicaIdentity, identify_copy, identify_replica
from aioinfer.replicas.sharing import Sharing
from aioinfer.replicas.state import ReplicaState
from aioinfer.specs.messages import Limits
from aioinfer.text.grammar import Grammars
from aioinfer.text.loading import load_tokenizer
from aioinfer.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Loaded:
    checkpoint: Checkpoint
    answers: Dense | None
    adapter_folders: dict[str, Path]
    """The folders of the adapters that flags name. They have been checked, but not loaded."""
    tokenizer: Tokenizer
    engine: Engine
    structured_outputs: StructuredOutputs
    identity: ReplicaIdentity
    """What the replica is compared by. Empty if there is only one replica."""
    copy_identity: ReplicaIdentity
    """What replicas on other hosts are compared with. Empty if there are none."""


class EngineCore:
    """Call `lifecycle.open`, then `load`, and `close` whatever happens."""

    def __init__(
        self,
        config: Config,
        progress: Progress,
        guest: bool = False,
        index: int = 0,
        host_memory_fd: int | None = None,
        sharing: Sharing | None = None,
    ) -> None:
        self.config = config
        self.sharing = sharing
        devices = sharing.devices if sharing else None
        first_rank = index * config.world_size
        self._turns = sharing.turns[config.devices[first_rank]] if sharing else None
        self.leader = Leader(config, guest, index, host_memory_fd, devices)
        self.lifecycle = Lifecycle(config, self.leader, progress)
        self._loaded: Loaded | None = None
        self._progress = progress

    async def load(
        self, config: Config, on_found: Callable[[Checkpoint], None] = lambda _: None
    ) -> Loaded:
        """`on_found` is called once all files are on the disk."""
        leader = self.leader
        lifecycle = self.lifecycle
        progress = self._progress
        device = lifecycle.devices[0]
        # Not sooner: transformers imports torch, which two threads cannot safely do at once.
        progress.enter("reading the checkpoint")
        checkpoint = await leader.in_thread(lambda: find_checkpoint(config, progress))
        spec = checkpoint.spec
        settled = for_capability(config, lifecycle.capability, spec.overflows_float16)
        memory = [each.memory for each in lifecycle.devices]
        fits = partial(check_fit, settled, memory=memory, on_gpu=device.is_gpu)
        checkpoint, _ = await leader.in_thread(lambda: with_vision_fallback(checkpoint, fits))
        reading = leader.in_thread(partial(self._load_tokenizer, config, checkpoint))
        loading = asyncio.create_task(self._load_ranks(config, checkpoint, on_found))
        try:
            tokenizer, (checkpoint, folders, tensors, limits) = await asyncio.gather(
                reading, loading
            )
        finally:
            loading.cancel()

        def read_answer_head() -> Dense | None:
            with unchanged(lifecycle.weight_files if checkpoint.pooler.answers else {}):
                return read_answers(checkpoint, tokenizer.backend, tensors)

        answers = await leader.in_thread(read_answer_head)
        identities = await leader.in_thread(lambda: self._identify(checkpoint, tokenizer))
        check_folder = partial(
            read_adapter, projections=checkpoint.projections, max_rank=config.max_lora_rank
        )
        adapters = Adapters(config, lifecycle.adapters, check_folder)
        engine = Engine(
            config, checkpoint, tokenizer, leader, adapters, limits, device.is_gpu, self._turns
        )
        if limits.has_disk:
            engine.add_disk(config, checkpoint, RankDisks(leader))
        leader.listener = engine
        leader.fault.add_done_callback(lambda fault: engine.fail(fault.result()))
        grammars = Grammars(tokenizer, tokenizer.formats, spec.vocab_size, engine.eos_ids)
        outputs = StructuredOutputs(tokenizer, grammars)
        self._loaded = Loaded(checkpoint, answers, folders, tokenizer, engine, outputs, *identities)
        return self._loaded

    def state(self) -> ReplicaState:
        leader = self.leader
        return ReplicaState(
            heartbeats=list(leader.heartbeats),
            worker_pids=list(leader.local.pids.values()),
            fallbacks=self.lifecycle.fallbacks,
            problem=leader.problem,
            blamed=list(leader.blamed),
            engine=self._loaded.engine.state() if self._loaded else None,
        )

    async def close(self) -> None:
        if self._loaded is not None:
            self._loaded.engine.close()
            self._loaded.structured_outputs.close()
        await self.leader.close()

    async def _load_ranks(
        self, config: Config, checkpoint: Checkpoint, on_found: Callable[[Checkpoint], None]
    ) -> tuple[Checkpoint, dict[str, Path], TensorIndex | None, Limits]:
        leader = self.leader
        progress = self._progress
        folders = await leader.in_thread(lambda: self._find_adapters(config, checkpoint))
        await self.lifecycle.connect()
        progress.enter("finding the weights")
        find = partial(find_weights, config, progress=progress)
        served, tensors = await leader.in_thread(lambda: with_vision_fallback(checkpoint, find))
        on_found(served)
        return served, folders, tensors, await self.lifecycle.load(served, tensors)

    def _load_tokenizer(self, config: Config, checkpoint: Checkpoint) -> Tokenizer:
        with self.sharing.tokenizer_lock if self.sharing else nullcontext():
            return load_tokenizer(config, checkpoint.tokenizer_folder, checkpoint.spec.vocab_size)

    def _identify(
        self, checkpoint: Checkpoint, tokenizer: Tokenizer
    ) -> tuple[ReplicaIdentity, ReplicaIdentity]:
        """Return the `identity` and the `copy_identity` of `Loaded`."""
        config = self.config
        if config.data_parallel_size == 1:
            return {}, {}
        copy = {}
        if config.nnodes > 1:
            copy = identify_copy(checkpoint, tokenizer, self.lifecycle.fingerprint)
        if config.node_rank > 0:
            return copy, {}
        return identify_replica(checkpoint, tokenizer, self.lifecycle.weight_files), copy

    def _find_adapters(self, config: Config, checkpoint: Checkpoint) -> dict[str, Path]:
        """Refuse a wrong adapter now, and not after minutes of loading weights."""
        folders = {}
        for name, source in config.adapter_sources.items():
            self._progress.enter("finding the adapters")
            folders[name] = find_adapter(source, config, self._progress)
            read_adapter(folders[name], checkpoint.projections, config.max_lora_rank)
        if config.lora_state:  # also refuse a state file that cannot be read or written
            state = expand(config.lora_state)
            write_state(state, read_state(state))
        return folders

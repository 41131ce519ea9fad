"""One replica, in the process of its first rank: starts its ranks, and puts an engine over them."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from aioinfer.actors.leader import Leader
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
from aioinfer.replicas.identity import ReplicaIdentity, identify_replica
from aioinfer.replicas.protocol import ReplicaState
from aioinfer.specs.messages import Limits
from aioinfer.text.grammar import Grammars
from aioinfer.text.loading import load_tokenizer
from aioinfer.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Loaded:
    checkpoint: Checkpoint
    answers: Dense | None
    adapter_folders: dict[str, Path]
    """Of those that flags name. They have been checked, and not loaded."""
    tokenizer: Tokenizer
    engine: Engine
    structured_outputs: StructuredOutputs
    identity: ReplicaIdentity
    """Empty if there is no other replica to compare it with."""


class EngineCore:
    """`open` it, `load` it, and `close` it whatever happens."""

    def __init__(
        self, config: Config, progress: Progress, guest: bool = False, index: int = 0
    ) -> None:
        self.leader = Leader(config, progress, guest, index)
        self.loaded: Loaded | None = None
        self._progress = progress

    async def open(self) -> None:
        self.devices = await self.leader.open()

    async def load(
        self, config: Config, on_found: Callable[[Checkpoint], None] = lambda _: None
    ) -> Loaded:
        """`on_found` is told once all files are on the disk."""
        leader, progress, device = self.leader, self._progress, self.devices[0]
        # Not sooner: transformers imports torch, which two threads cannot safely do at once.
        progress.enter("reading the checkpoint")
        checkpoint = await leader.in_thread(lambda: find_checkpoint(config, progress))
        spec = checkpoint.spec
        settled = for_capability(config, leader.capability, spec.overflows_float16)
        memory = [each.memory for each in self.devices]
        fits = partial(check_fit, settled, memory=memory, on_gpu=device.is_gpu)
        checkpoint, _ = await leader.in_thread(lambda: with_vision_fallback(checkpoint, fits))
        folder = checkpoint.tokenizer_folder
        reading = leader.in_thread(lambda: load_tokenizer(config, folder, spec.vocab_size))
        loading = asyncio.create_task(self._load_ranks(config, checkpoint, on_found))
        try:
            tokenizer, (checkpoint, folders, tensors, limits) = await asyncio.gather(
                reading, loading
            )
        finally:
            loading.cancel()

        def read_rest() -> tuple[Dense | None, ReplicaIdentity]:
            with unchanged(leader.weight_files if checkpoint.pooler.answers else {}):
                answers = read_answers(checkpoint, tokenizer.backend, tensors)
            if config.data_parallel_size == 1:
                return answers, {}
            return answers, identify_replica(checkpoint, tokenizer, leader.weight_files)

        answers, identity = await leader.in_thread(read_rest)
        check_folder = partial(
            read_adapter, projections=checkpoint.projections, max_rank=config.max_lora_rank
        )
        adapters = Adapters(config, leader, check_folder)
        engine = Engine(config, checkpoint, tokenizer, leader, adapters, limits, device.is_gpu)
        leader.listener = engine
        leader.fault.add_done_callback(lambda fault: engine.fail(fault.result()))
        grammars = Grammars(tokenizer, tokenizer.formats, spec.vocab_size, engine.eos_ids)
        outputs = StructuredOutputs(tokenizer, grammars)
        self.loaded = Loaded(checkpoint, answers, folders, tokenizer, engine, outputs, identity)
        return self.loaded

    def state(self) -> ReplicaState:
        leader = self.leader
        return ReplicaState(
            heartbeats=list(leader.heartbeats),
            worker_pids=leader.worker_pids,
            fallbacks=leader.fallbacks,
            problem=leader.problem,
            recovering_from=str(leader.recovering_from) if leader.recovering_from else None,
            blamed=list(leader.blamed),
            restarts=leader.epoch,
            engine=self.loaded.engine.state() if self.loaded else None,
        )

    async def close(self) -> None:
        if self.loaded is not None:
            self.loaded.engine.close()
            self.loaded.structured_outputs.close()
        await self.leader.close()

    async def _load_ranks(
        self, config: Config, checkpoint: Checkpoint, on_found: Callable[[Checkpoint], None]
    ) -> tuple[Checkpoint, dict[str, Path], TensorIndex | None, Limits]:
        leader, progress = self.leader, self._progress
        folders = await leader.in_thread(lambda: self._find_adapters(config, checkpoint))
        await leader.connect(self.devices[0].backend)
        progress.enter("finding the weights")
        find = partial(find_weights, config, progress=progress)
        served, tensors = await leader.in_thread(lambda: with_vision_fallback(checkpoint, find))
        on_found(served)
        return served, folders, tensors, await leader.load(served, tensors)

    def _find_adapters(self, config: Config, checkpoint: Checkpoint) -> dict[str, Path]:
        """A wrong one is refused now, and not after minutes of loading weights."""
        folders = {}
        for name, source in config.adapter_sources.items():
            self._progress.enter("finding the adapters")
            folders[name] = find_adapter(source, config, self._progress)
            read_adapter(folders[name], checkpoint.projections, config.max_lora_rank)
        if config.lora_state:  # likewise a file that cannot be read or written
            state = expand(config.lora_state)
            write_state(state, read_state(state))
        return folders

"""Assembles a checkpoint, its ranks and the engine. Faults are typed errors, never exits."""

import asyncio
import logging
import threading
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

from aioinfer.actors.leader import Leader
from aioinfer.bar import avoid_resource_tracker
from aioinfer.checkpoint.adapter import read_adapter
from aioinfer.checkpoint.adapter.sources import find_adapter
from aioinfer.checkpoint.files import expand
from aioinfer.checkpoint.read_ahead import read_ahead
from aioinfer.checkpoint.tensors import TensorIndex
from aioinfer.config import Config
from aioinfer.engine.engine import Engine
from aioinfer.engine.lora import AdapterChanges, Adapters, read_state, write_state
from aioinfer.engine.structured_outputs import StructuredOutputs
from aioinfer.engine.vectors import Vectors
from aioinfer.errors import typed
from aioinfer.flags.adapters import named_adapters
from aioinfer.loader import Checkpoint
from aioinfer.loader.answers import read_answers
from aioinfer.loader.find import check_fit, find_checkpoint, find_weights
from aioinfer.loader.vision import seeing_if_possible
from aioinfer.machine.capability import for_capability, old_gpu_notice
from aioinfer.messages import Limits
from aioinfer.multimodal.prompts import ChatPrompter
from aioinfer.progress import Progress, log_phase
from aioinfer.text.grammar import Grammars
from aioinfer.text.loading import load_tokenizer
from aioinfer.text.prompts import Prompter
from aioinfer.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

Task = Literal["generate", "embed", "classify", "score"]


@dataclass(frozen=True)
class Model:
    """A model that is ready for requests."""

    config: Config
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    prompter: Prompter
    chats: ChatPrompter
    engine: Engine
    structured_outputs: StructuredOutputs
    vectors: Vectors
    adapter_changes: AdapterChanges
    ready_since: int = field(default_factory=lambda: int(time.time()))

    def name_of(self, adapter: str | None) -> str:
        """The one that replies carry."""
        return adapter or self.config.model_names[0]

    @property
    def tasks(self) -> tuple[Task, ...]:
        spec = self.checkpoint.spec
        if spec.head == "labels":
            return ("classify", "score") if spec.labels == 1 else ("classify",)
        if spec.head is None:
            return "embed", "score"
        return ("generate", "embed", "score") if self.vectors.answers else ("generate", "embed")


class App:
    """Make it on a running loop, `start` it, and `close` it whatever happens."""

    def __init__(self, config: Config, guest: bool = False) -> None:
        """A `guest` is embedded in an application, so closing gives back all that it took."""
        avoid_resource_tracker()
        self.config = config
        self.model: Model | None = None
        self._progress = Progress(on_phase_end=log_phase)
        self._closing = threading.Event()
        self.leader = Leader(config, self._progress, guest)

    async def start(self) -> Model:
        try:
            return await self._start()
        except Exception as error:
            self.leader.fail(typed(error))  # or the other hosts would take it for a clean stop
            raise

    async def close(self) -> None:
        self._closing.set()
        if self.model is not None:
            self.model.engine.close()
            self.model.structured_outputs.close()
            self.model.prompter.close()
            self.model.chats.close()
        await self.leader.close()

    async def _start(self) -> Model:
        config, leader, progress = self.config, self.leader, self._progress
        threading.Thread(target=read_ahead, args=[config, self._closing], daemon=True).start()
        devices = await leader.open()
        device = devices[0]
        if notice := old_gpu_notice(leader.capability):
            log.warning(notice)

        # Not sooner: transformers imports torch, which two threads cannot safely do at once.
        progress.enter("reading the checkpoint")
        checkpoint = await leader.in_thread(lambda: find_checkpoint(config, progress))
        spec = checkpoint.spec
        settled = for_capability(config, leader.capability, spec.overflows_float16)
        memory = [each.memory for each in devices]
        fits = partial(check_fit, settled, memory=memory, on_gpu=device.is_gpu)
        checkpoint, _ = await leader.in_thread(lambda: seeing_if_possible(checkpoint, fits))
        folder = checkpoint.tokenizer_folder
        reading = leader.in_thread(lambda: load_tokenizer(config, folder, spec.vocab_size))
        loading = asyncio.create_task(self._load(checkpoint, device.backend))
        try:
            tokenizer, (checkpoint, folders, tensors, limits) = await asyncio.gather(
                reading, loading
            )
        finally:
            loading.cancel()
        answers = await leader.in_thread(
            lambda: read_answers(checkpoint, tokenizer.backend, tensors)
        )

        adapters = Adapters(config, leader)
        engine = Engine(config, checkpoint, tokenizer, leader, adapters, limits, device.is_gpu)
        leader.listener = engine
        leader.fault.add_done_callback(lambda fault: engine.fail(fault.result()))
        _log_sizes(config, checkpoint, limits, device.device_name)
        for name, source in named_adapters(config).items():
            adapters.publish(await adapters.prepare(name, source, folders[name]))
        changes = AdapterChanges(config, adapters)
        await changes.restore()

        prompter = Prompter(tokenizer, limits.max_length, config.default_chat_template_kwargs)
        structured_outputs = StructuredOutputs(
            tokenizer, Grammars(tokenizer, tokenizer.formats, spec.vocab_size, engine.eos_ids)
        )
        vectors = Vectors(checkpoint, tokenizer, prompter, engine, answers)
        chats = ChatPrompter(config, checkpoint, tokenizer, prompter, limits)
        self.model = Model(
            config,
            checkpoint,
            tokenizer,
            prompter,
            chats,
            engine,
            structured_outputs,
            vectors,
            changes,
        )
        return self.model

    async def _load(
        self, checkpoint: Checkpoint, backend: str
    ) -> tuple[Checkpoint, dict[str, Path], TensorIndex | None, Limits]:
        config, leader, progress = self.config, self.leader, self._progress
        folders = await leader.in_thread(lambda: self._find_adapters(checkpoint))
        await leader.connect(backend)
        progress.enter("finding the weights")
        find = partial(find_weights, config, progress=progress)
        served, tensors = await leader.in_thread(lambda: seeing_if_possible(checkpoint, find))
        return served, folders, tensors, await leader.load(served, tensors)

    def _find_adapters(self, checkpoint: Checkpoint) -> dict[str, Path]:
        """A wrong one is refused now, and not after minutes of loading weights."""
        config, folders = self.config, {}
        for name, source in named_adapters(config).items():
            self._progress.enter("finding the adapters")
            folders[name] = find_adapter(source, config, self._progress)
            read_adapter(folders[name], checkpoint.projections, config.max_lora_rank)
        if config.lora_state:  # likewise a file that cannot be read or written
            state = expand(config.lora_state)
            write_state(state, read_state(state))
        return folders


def _log_sizes(config: Config, checkpoint: Checkpoint, limits: Limits, device: str) -> None:
    spec = checkpoint.spec
    tokens = limits.cache_tokens
    kind = "" if config.kv_cache_dtype == "auto" else f" in {config.kv_cache_dtype}"
    cache = f"a KV cache of {tokens:,} tokens{kind}" if tokens else "no KV cache"
    log.info("%d x %s, with %s", config.world_size, device, cache)
    if config.max_model_len is None:
        cut = limits.max_length < (full := spec.default_length or spec.max_length)
        why = f"the longest that fits, of the model's {full}" if cut else "the model's"
        log.info("Maximum length: %d tokens, %s", limits.max_length, why)

"""Puts a checkpoint, its ranks and the engine together. A fault is raised, and never exits."""

import asyncio
import logging
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from aioinfer.actors.arena import create_host_memory
from aioinfer.actors.commands import IdentifyRank, RankCommand
from aioinfer.base.bar import avoid_resource_tracker
from aioinfer.base.progress import Progress, log_phase
from aioinfer.checkpoint.read_ahead import read_ahead
from aioinfer.config.server import Config
from aioinfer.engine.client import EngineClient
from aioinfer.engine.lora import AdapterChanges
from aioinfer.engine.structured_outputs import StructuredOutputs
from aioinfer.engine.vectors import Vectors
from aioinfer.errors import AioinferError, ConfigError, typed
from aioinfer.loader import Checkpoint
from aioinfer.machine.capability import old_gpu_notice
from aioinfer.multimodal.loading import recipe_for_checkpoint
from aioinfer.multimodal.prompts import ChatPrompter
from aioinfer.replicas.control import Control
from aioinfer.replicas.core import EngineCore
from aioinfer.replicas.health import Health, Status, health_of
from aioinfer.replicas.prompter import RoutedPrompter
from aioinfer.replicas.sharing import Sharing
from aioinfer.replicas.state import ReplicaState
from aioinfer.replicas.supervisor import Supervisor
from aioinfer.runner.disk.folder import check_folder
from aioinfer.specs.messages import Limits
from aioinfer.speech.loading import recognizer_for
from aioinfer.speech.recognizer import Recognizer
from aioinfer.text.prompts import Prompter
from aioinfer.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

T = TypeVar("T")

Task = Literal["generate", "embed", "classify", "score", "transcribe"]


@dataclass(frozen=True)
class Model:
    """A model that is ready for requests."""

    config: Config
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    prompter: Prompter
    chats: ChatPrompter
    engine: EngineClient
    structured_outputs: StructuredOutputs
    vectors: Vectors
    adapter_changes: AdapterChanges
    control: Control
    recognizer: Recognizer | None = None
    ready_since: int = field(default_factory=lambda: int(time.time()))

    def name_of(self, adapter: str | None) -> str:
        """Return the model name that a reply carries."""
        return adapter or self.config.model_names[0]

    @property
    def tasks(self) -> tuple[Task, ...]:
        return tasks_of(self.checkpoint, self.vectors.answers is not None)


def tasks_of(checkpoint: Checkpoint, has_answers: bool) -> tuple[Task, ...]:
    """List what a model can do. The earlier a task comes, the more the model was made for it."""
    spec = checkpoint.spec
    if spec.transcribes:
        return ("transcribe",) if spec.encoder_tokens else ("transcribe", "generate", "embed")
    if spec.head == "labels":
        return ("score", "classify") if spec.labels == 1 else ("classify",)
    if spec.head is None:
        return "embed", "score"
    return ("score", "generate", "embed") if has_answers else ("generate", "embed")


class App:
    """Make an app on a running loop, then call `start`, and `close` whatever happens."""

    def __init__(self, config: Config, guest: bool = False, sharing: Sharing | None = None) -> None:
        """A `guest` is embedded in an application, so closing gives back all that it took.

        With `sharing`, the model's ranks live in its processes, beside those of other models.
        """
        if sharing is None and (config.devices or config.on_demand):
            raise ConfigError("`devices` and `on_demand` are for `aioinfer serve`.")
        avoid_resource_tracker()
        self.config = config
        self.model: Model | None = None
        self._closing = threading.Event()
        memory_fd = create_host_memory() if config.data_parallel_size > 1 else None
        progress = Progress(on_phase_end=None if sharing else log_phase)
        self._core = EngineCore(config, progress, guest, 0, memory_fd, sharing)
        self._supervisor = Supervisor(config, self._core)
        self.leader = self._core.leader
        """The leader of rank 0's own replica, whose `fault` is the whole model's."""

    async def start(self) -> Model:
        try:
            return await self._start()
        except Exception as error:
            self.leader.fail(typed(error))  # or the other hosts would take it for a clean stop
            raise

    async def call_ranks(self, command: RankCommand[T]) -> list[T]:
        """Run a command on every rank of every replica, and return the answers by global rank."""
        return await self._supervisor.call_ranks(command)

    def allow_restarts(self, is_allowed: bool) -> None:
        """A restart loads the model, so it must not happen while other models have its memory."""
        self._supervisor.may_restart = is_allowed

    def states(self) -> list[ReplicaState]:
        """The states of replicas in other processes may be a second old, until `refresh`."""
        return [replica.state() for replica in self._supervisor.replicas]

    async def refresh(self) -> None:
        await self._supervisor.refresh()

    def health(self, draining: bool = False) -> Health:
        can_heal = bool(self.model and self.config.max_restarts) and not self.leader.fault.done()
        well: Status = "draining" if draining else "ready" if self.model else "starting"
        return health_of(self.states(), well, can_heal)

    async def save_kv_cache(self, seconds: float) -> None:
        """Call this before a clean stop. It takes at most so long, and never fails."""
        if self.model is not None:
            with suppress(AioinferError, TimeoutError):
                await asyncio.wait_for(self.model.control.save_kv_cache(seconds), seconds)

    async def close(self) -> None:
        self._closing.set()
        if self.model is not None:
            self.model.prompter.close()
            self.model.chats.close()
        await self._supervisor.close()
        await self._core.close()

    async def _start(self) -> Model:
        config = self.config
        threading.Thread(target=read_ahead, args=[config, self._closing], daemon=True).start()
        await self._supervisor.open()
        if (folder := config.kv_offloading_dir) and config.offloads:
            await self.leader.in_thread(lambda: check_folder(folder))
        lifecycle = self._core.lifecycle
        if notice := old_gpu_notice(lifecycle.capability):
            log.warning(notice)
        loaded, engine = await self._supervisor.load()
        checkpoint = loaded.checkpoint
        tokenizer = loaded.tokenizer
        limits = engine.limits
        _log_sizes(config, checkpoint, limits, lifecycle.devices[0].device_name)
        if log.isEnabledFor(logging.DEBUG):
            for rank in await self.call_ranks(IdentifyRank()):
                log.debug(
                    "Rank %d is process %d on %s, with %s",
                    rank.global_rank,
                    rank.pid,
                    rank.hostname,
                    rank.device_name,
                )

        adapters = engine.adapters
        for name, source in config.adapter_sources.items():
            adapters.publish(await adapters.prepare(name, source, loaded.adapter_folders[name]))
        changes = AdapterChanges(config, adapters)
        await changes.restore()

        remotes = self._supervisor.replicas[1:]
        prompter = RoutedPrompter(config, tokenizer, limits.max_length, remotes)
        recipe = recipe_for_checkpoint(checkpoint, tokenizer)
        chats = ChatPrompter(config, recipe, tokenizer, prompter, limits, engine.pixels)
        self.model = Model(
            config,
            checkpoint,
            tokenizer,
            prompter,
            chats,
            engine,
            loaded.structured_outputs,
            Vectors(checkpoint, tokenizer, prompter, engine, loaded.answers, chats),
            changes,
            self._supervisor.control,
            recognizer_for(checkpoint, tokenizer, chats, limits.max_length),
        )
        return self.model


def _log_sizes(config: Config, checkpoint: Checkpoint, limits: Limits, device: str) -> None:
    spec = checkpoint.spec
    tokens = limits.cache_tokens
    kind = "" if config.kv_cache_dtype == "auto" else f" in {config.kv_cache_dtype}"
    cache = f"a KV cache of {tokens:,} tokens{kind}" if tokens else "no KV cache"
    if limits.host_pages:
        cache += f", and {tokens * limits.host_pages // limits.blocks:,} in host memory"
    if limits.has_disk:
        cache += f", with {config.kv_offloading_dir_size:g} GiB in {config.kv_offloading_dir}"
    replicas = f"{config.data_parallel_size} replicas of " if config.data_parallel_size > 1 else ""
    log.info("%s%d x %s, with %s", replicas, config.world_size, device, cache)
    if config.max_model_len is None:
        cut = limits.max_length < (full := spec.default_length or spec.max_length)
        why = f"the longest that fits, of the model's {full}" if cut else "the model's"
        log.info("Maximum length: %d tokens, %s", limits.max_length, why)
    if tokens:
        pages = sum(
            limits.peak_blocks(index, limits.max_length) / group.blocks_per_page
            for index, group in enumerate(limits.groups)
        )
        log.info(
            "Maximum concurrency for %s tokens per request: %.2fx",
            f"{limits.max_length:,}",
            config.data_parallel_size * limits.blocks / pages,
        )

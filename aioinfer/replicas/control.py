"""Pauses a model, puts it to sleep, wakes it and updates its weights, on all of its replicas.

`Control` keeps the state that the model should be in, and every command that it sends can be
repeated. A replica that restarts comes back awake with the start's checkpoint, and is brought to
that state before it gets a request.

An update has four phases, each of which ends on every replica before the next begins: check, hold,
load and release. No rank overwrites a weight unless all have accepted the new ones, and no replica
computes while another writes a table that they share. If a load fails all the same, the old weights
are loaded again, and if that fails too, the model ends.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Literal, TypeVar, get_args

from aioinfer.actors.calls import CallInterruptedError
from aioinfer.actors.commands import SetMemory, WeightsPlace
from aioinfer.base.exclusive import ExclusiveChanges
from aioinfer.checkpoint.update import Update
from aioinfer.config.server import Config
from aioinfer.engine.client import EngineClient
from aioinfer.errors import (
    AioinferError,
    CheckpointChangedError,
    ConfigError,
    RequestError,
    UnavailableError,
)
from aioinfer.replicas.commands import (
    Hold,
    LoadWeights,
    MoveMemory,
    Release,
    ReplicaCommand,
    ResetCaches,
    SaveKVCache,
)
from aioinfer.replicas.core import Loaded
from aioinfer.replicas.replica import Replica
from aioinfer.replicas.updates import LastUpdate, NamedTensors, NewWeights, check_everywhere

log = logging.getLogger(__name__)

T = TypeVar("T")

PauseMode = Literal["abort", "wait", "keep"]
"""What becomes of running requests: they end now, are waited for, or go on after the pause."""

WEIGHTS = "weights"
KV_CACHE = "kv_cache"
_SCHEDULING = "scheduling"


class Control:
    """Each change runs alone, and one that has begun finishes even if its caller is cancelled."""

    def __init__(
        self,
        config: Config,
        loaded: Loaded,
        engine: EngineClient,
        replicas: Collection[Replica],
        fail: Callable[[AioinferError], None],
    ) -> None:
        """`fail` ends the model."""
        self._config = config
        self._loaded = loaded
        self._engine = engine
        self._replicas = replicas
        self._fail = fail
        self._changes = ExclusiveChanges()
        self.is_paused = False
        """Whether no step runs: after `pause`, and while any part of the model sleeps."""
        self._sleeping_tags: set[str] = set()
        self._is_discarded = False
        """Whether a sleep of level 2 has dropped the weights, and none were loaded since."""
        self._latest: NewWeights | None = None
        """The update that the ranks have, if it can be loaded again."""
        self._is_borrowed = False
        """Whether the weights came straight from a trainer's tensors."""
        self._may_differ_from_start = False
        """Whether any rank has begun to load an update, even one that failed."""
        self._num_updates = 0

    @property
    def is_sleeping(self) -> bool:
        """Whether the weights or the KV cache are off the device."""
        return bool(self._sleeping_tags)

    @property
    def is_updated(self) -> bool:
        """Whether the weights are no longer those of the model's own files."""
        return self._num_updates > 0

    @property
    def weight_version(self) -> str:
        return self._engine.weight_version

    @property
    def last_update(self) -> LastUpdate | None:
        """What `restore` needs, or None unless the latest update was a folder."""
        if (update := self._latest_update) is None or update.folder is None:
            return None
        return LastUpdate(
            Path(update.folder), update.stamps, self.weight_version, self._num_updates
        )

    async def pause(self, mode: PauseMode = "abort", clear_cache: bool = True) -> None:
        """Return once no step is running. Unless the mode is `keep`, new requests are refused."""
        _check_mode(mode)

        async def change() -> None:
            self._engine.is_refusing = mode != "keep"
            await self._pause()
            if clear_cache:
                await self.reset_caches(prefix=True, running=True, encoder=True)

        self._engine.is_refusing = mode != "keep"
        try:
            await self._settle_requests(mode)
            await self._changes.run(change)
        except asyncio.CancelledError:
            self._engine.is_refusing &= self.is_paused  # the pause may never have begun
            raise

    async def resume(self) -> None:
        async def change() -> None:
            if self.is_sleeping:
                raise RequestError("The model is asleep. Wake it up, which also resumes it.")
            await self._resume()

        await self._changes.run(change)

    async def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Level 0 only pauses. Levels 1 and 2 free the device, and 1 keeps the weights on the host.

        Requests that arrive meanwhile wait in the queue.
        """
        if level not in (0, 1, 2):
            raise RequestError("`level` must be 0, 1 or 2.", "level")
        _check_mode(mode)
        await self._settle_requests(mode)

        async def change() -> None:
            await self._pause()
            if level:
                self._is_discarded |= level == 2
                await self._move_memory({WEIGHTS, KV_CACHE})

        await self._changes.run(change)

    async def release_kv_cache(self) -> None:
        """Free all but the weights. Requests that were kept are computed again after `wake_up`."""

        async def change() -> None:
            if not self.is_paused:
                raise RequestError("Pause the model before its KV cache is released.")
            await self._move_memory(self._sleeping_tags | {KV_CACHE})

        await self._changes.run(change)

    async def wake_up(self, tags: Collection[str] | None = None) -> bool:
        """Wake the parts that `tags` names, or all. Return whether the model now serves again.

        Weights that were discarded, and not updated since, are read from their files again.
        """
        tags = {WEIGHTS, KV_CACHE} if tags is None else {*tags}
        if not tags <= {WEIGHTS, KV_CACHE, _SCHEDULING}:
            raise RequestError("`tags` may hold `weights`, `kv_cache` and `scheduling`.", "tags")

        async def change() -> bool:
            asleep = self._sleeping_tags - tags
            if self._is_discarded and not asleep:
                await self._move_memory({KV_CACHE})
                if problem := await self._load_again():
                    raise RequestError(
                        f"The weights were discarded, and cannot be read again. {problem} Update "
                        "the weights, and then wake the model."
                    )
            await self._move_memory(asleep)
            if not asleep:
                await self._resume()
            return not asleep

        return await self._changes.run(change)

    async def reset_caches(
        self, prefix: bool = False, running: bool = False, encoder: bool = False
    ) -> None:
        """Forget cached prefixes, or media's features. `running` requests are computed again."""
        if running or encoder:
            await self._call_ready(ResetCaches(running, encoder))
        if prefix:
            self._engine.reset_prefix_cache()

    async def save_kv_cache(self, seconds: float) -> None:
        """Before the KV cache is lost, give the disk so long to catch up, if there is a disk."""
        if self._engine.limits.has_disk:
            await self._call_ready(SaveKVCache(seconds))

    async def set_weight_version(self, version: str) -> None:
        """Give the present weights another label, which the tokens from now on carry."""

        async def change() -> None:
            async with self._held():
                self._engine.set_weight_version(version)

        await self._changes.run(change)

    async def update_weights(self, weights: Path | NamedTensors, version: str | None = None) -> str:
        """Load a folder or named tensors on every rank, or raise and keep the old weights.

        Running requests go on with the new weights. Return the version, which by default is the
        number of updates so far.
        """

        async def change() -> str:
            began = time.monotonic()
            if WEIGHTS in self._sleeping_tags:
                raise RequestError("The model is asleep. Wake it up first, with the tag `weights`.")
            number = self._num_updates + 1
            await self._apply(await self._check(weights), version or str(number), number)
            seconds = time.monotonic() - began
            log.info("Updated the weights to version %r in %.2f s", self.weight_version, seconds)
            return self.weight_version

        return await self._changes.run(change)

    async def restore(self, last: LastUpdate) -> None:
        """Give a model that was loaded afresh after a fault the weights that it had, or raise."""

        async def change() -> None:
            try:
                new = await self._check(last.folder)
                if new.update.stamps != last.stamps:
                    raise RequestError(f"The files in {last.folder} have changed.")
                await self._apply(new, last.version, last.num_updates)
            except RequestError as error:
                raise CheckpointChangedError(
                    f"Version {last.version!r} of the weights cannot be loaded again. {error}"
                ) from None

        await self._changes.run(change)

    def close(self) -> None:
        """Free the host's copy of a trainer's tensors, even if this object is still referred to."""
        self._latest = None

    @asynccontextmanager
    async def caught_up(self, replica: Replica) -> AsyncIterator[None]:
        """Bring a restarted replica to the model's state, which then holds during the block."""
        async with self._changes.lock:
            if self._may_differ_from_start and not self._is_discarded:
                shares_memory = self._loaded.checkpoint.spec.has_host_tables
                async with self._held([replica, *(self._replicas if shares_memory else ())]):
                    if problem := await replica.call(LoadWeights(self._latest_update)):
                        raise CheckpointChangedError(
                            f"A restarted rank cannot load version {self.weight_version!r} of the "
                            f"weights, and serving on would mix two models. {problem}"
                        )
            await replica.call(Hold() if self.is_paused else Release())
            if self.is_sleeping:
                await replica.call(self._memory_command())
            yield

    async def _call_ready(self, command: ReplicaCommand[T]) -> list[T]:
        """Return the answers of the replicas that stay well. The others will catch up."""
        return await self._call([each for each in self._replicas if each.is_ready], command)

    async def _call(self, replicas: Iterable[Replica], command: ReplicaCommand[T]) -> list[T]:
        answers: list[T] = []

        async def call(replica: Replica) -> None:
            with suppress(CallInterruptedError):
                answers.append(await replica.call(command))

        await asyncio.gather(*map(call, replicas))
        self._engine.check_alive()
        return answers

    # Pausing.

    async def _settle_requests(self, mode: PauseMode) -> None:
        if mode == "abort":
            self._engine.abort()
        elif mode == "wait":  # without the lock, which a replica needs in order to come back
            await self._engine.finish_requests(unless=lambda: self.is_paused)

    async def _pause(self) -> None:
        """A replica that is restarting is told too, or it would go on before it has caught up."""
        self.is_paused = True
        await self._call(self._replicas, Hold())

    async def _resume(self) -> None:
        self.is_paused = False
        self._engine.is_refusing = False
        await self._call_ready(Release())

    @asynccontextmanager
    async def _held(self, replicas: Iterable[Replica] | None = None) -> AsyncIterator[None]:
        """Keep steps away during the block, from all replicas unless some are named."""
        try:
            await self._call({*(replicas or self._replicas)}, Hold())
            yield
        finally:
            if not self.is_paused:
                for replica in self._replicas:
                    if replica.is_ready:
                        replica.tell(Release())

    # Sleeping.

    async def _move_memory(self, sleeping_tags: set[str]) -> None:
        """If a rank has no room for what is to wake, all ranks go back to sleep."""
        before = self._sleeping_tags
        if not (before or sleeping_tags):
            return
        if not before:
            await self.save_kv_cache(self._config.kv_offloading_timeout)
        self._sleeping_tags = sleeping_tags
        if problem := _first(await self._call_ready(self._memory_command())):
            self._sleeping_tags = before
            await self._call_ready(self._memory_command())
            raise UnavailableError(problem)

    def _memory_command(self) -> MoveMemory:
        weights: WeightsPlace = "device"
        if WEIGHTS in self._sleeping_tags:
            weights = "nowhere" if self._is_discarded else "host"
        return MoveMemory(SetMemory(weights, has_runner=not self._sleeping_tags))

    # Updating.

    async def _check(self, weights: Path | NamedTensors) -> NewWeights:
        try:
            return await check_everywhere(self._config, self._loaded, self._replicas, weights)
        except ConfigError as error:
            raise RequestError(f"The weights were not updated. {error}") from None

    async def _apply(self, new: NewWeights, version: str, num_updates: int) -> None:
        async with self._held():
            await self._load_or_go_back(new)
            self._num_updates = num_updates
            self._engine.set_weight_version(version)

    async def _load_or_go_back(self, new: NewWeights) -> None:
        was_discarded = self._is_discarded
        self._may_differ_from_start = True
        if (problem := await self._load(new.update)) is None:
            new.update_heads()
            self._is_borrowed = new.update.tensors is not None
            self._latest = None if self._is_borrowed else new
            return
        if not was_discarded and (second := await self._load_again()):
            error = CheckpointChangedError(
                f"An update failed while it was loading. {problem} The weights before it cannot "
                f"be loaded again either. {second}"
            )
            self._fail(error)
            raise error
        raise RequestError(f"The weights were not updated. {problem}")

    async def _load_again(self) -> str | None:
        if self._is_borrowed:
            return "They came from a trainer's tensors, of which no copy is kept."
        return await self._load(self._latest_update)

    async def _load(self, update: Update | None) -> str | None:
        """Load weights on every replica that is well, and return what went wrong, if anything."""
        problem = _first(await self._call_ready(LoadWeights(update)))
        if problem is None:
            self._is_discarded = False
        return problem

    @property
    def _latest_update(self) -> Update | None:
        return None if self._latest is None else self._latest.update


def _check_mode(mode: str) -> None:
    if mode not in get_args(PauseMode):
        raise RequestError("`mode` must be `abort`, `wait` or `keep`.", "mode")


def _first(problems: Iterable[str | None]) -> str | None:
    return next(filter(None, problems), None)

"""LoRA adapters: the registry by name, their slots on the device, and loading at run time.

The file of --lora-state is `{"version": 1, "adapters": {NAME: FOLDER}}`.
"""

import asyncio
import itertools
import logging
import os
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol, TypeVar

import msgspec

from aioinfer.base.exclusive import ExclusiveChanges
from aioinfer.checkpoint.adapter.spec import CONFIG_FILE, WEIGHT_FILES, AdapterSpec
from aioinfer.checkpoint.files import exists, expand, read_text
from aioinfer.config.model import ModelConfig
from aioinfer.errors import ConfigError, NotFoundError, RequestError, UnavailableError

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_ADAPTERS = 4096


class AdapterHosts(Protocol):
    async def read_adapter(self, id: int, adapter: AdapterSpec) -> None:
        """Return once every rank has the adapter. If this raises, no rank has it."""

    def drop_adapter(self, id: int) -> None:
        """Free the adapter on every rank, after the steps that have been submitted."""


@dataclass(slots=True, eq=False)
class Adapter:
    id: int
    """Identifies this load in messages to the ranks. An id is never reused."""
    identity: str
    """A digest of the adapter's content, which is part of the prefix cache's key."""
    name: str
    source: str
    on_backbone: bool
    created: int = field(default_factory=lambda: int(time.time()))
    ref_count: int = 1
    """One for each unfinished request, and one more until the adapter is unloaded."""

    def lost(self) -> NotFoundError:
        message = f"The adapter {self.name!r} was lost in a restart."
        return NotFoundError(message, "model", "model_not_found")


class Adapters:
    """The loaded adapters by name. An unloaded adapter lives until its last request ends."""

    def __init__(
        self, config: ModelConfig, ranks: AdapterHosts, check_folder: Callable[[Path], AdapterSpec]
    ) -> None:
        self._config = config
        self.check_folder = check_folder
        """Validates an adapter's folder against the model. It blocks on the disk."""
        self._ranks = ranks
        self._ids = itertools.count(1)
        self._by_name: dict[str, Adapter] = {}

    def __iter__(self) -> Iterator[Adapter]:
        return iter(self._by_name.values())

    def __contains__(self, name: object) -> bool:
        return name in self._by_name

    def __getitem__(self, name: str) -> Adapter:
        if name not in self._by_name:
            message = f"The adapter {name[:200]!r} is not loaded."
            raise NotFoundError(message, "model", "model_not_found")
        return self._by_name[name]

    def get(self, name: str) -> Adapter | None:
        return self._by_name.get(name)

    async def prepare(self, name: str, source: str, folder: Path) -> Adapter:
        """Have every rank read the folder. The caller must `publish` or `release` the result."""
        if len(self._by_name) >= MAX_ADAPTERS:
            raise ConfigError(f"{MAX_ADAPTERS} adapters are loaded, which is the limit.")
        checking = asyncio.to_thread(self.check_folder, folder)
        return await self.prepare_checked(name, source, await self._with_timeout(checking, folder))

    async def prepare_checked(self, name: str, source: str, spec: AdapterSpec) -> Adapter:
        """Like `prepare`, for a folder that was already checked. Its content must match `spec`."""
        id = next(self._ids)
        await self._with_timeout(self._ranks.read_adapter(id, spec), Path(spec.file).parent)
        return Adapter(id, spec.identity, name, source, spec.on_backbone)

    def publish(self, adapter: Adapter) -> None:
        self.withdraw(adapter.name)
        self._by_name[adapter.name] = adapter

    def withdraw(self, name: str) -> None:
        self.release(self._by_name.pop(name, None))

    def release(self, adapter: Adapter | None) -> None:
        if adapter is not None:
            adapter.ref_count -= 1
            if not adapter.ref_count:
                self._ranks.drop_adapter(adapter.id)

    async def _with_timeout(self, reading: Awaitable[T], folder: Path) -> T:
        seconds = self._config.startup_timeout
        try:
            async with asyncio.timeout(seconds):
                return await reading
        except TimeoutError:
            raise UnavailableError(
                f"{folder} was not read within {seconds:g} s (--startup-timeout)."
            ) from None


class AdapterSlots:
    """Which adapters are on the device. The least recently used idle adapter is evicted first.

    Steps run in order, so a slot can be reassigned while a step that reads it is in flight.
    """

    def __init__(self, count: int) -> None:
        self._slot_of: dict[int, int] = {}  # by adapter id, the longest resident first
        self._num_users = [0] * count
        self._idle: OrderedDict[int, int | None] = OrderedDict.fromkeys(range(count))
        """The slots that no running sequence uses, each with the adapter that it still holds."""

    def has_room_for(self, adapter: int) -> bool:
        return adapter in self._slot_of or bool(self._idle)

    @property
    def longest_resident(self) -> int:
        return next(iter(self._slot_of))

    def take(self, adapter: int, swaps: list[tuple[int, int]]) -> int:
        """Return the adapter's slot. If the ranks must copy it there, append that to `swaps`."""
        if (slot := self._slot_of.get(adapter)) is None:
            slot, evicted = self._idle.popitem(last=False)
            if evicted is not None:
                del self._slot_of[evicted]
            self._slot_of[adapter] = slot
            swaps.append((slot, adapter))
        self._idle.pop(slot, None)
        self._num_users[slot] += 1
        return slot

    def release(self, adapter: int) -> None:
        slot = self._slot_of[adapter]
        self._num_users[slot] -= 1
        if not self._num_users[slot]:
            self._idle[slot] = adapter


class AdapterChanges:
    """Loads and unloads at run time. Each is atomic, runs alone, and is saved to --lora-state."""

    def __init__(self, config: ModelConfig, adapters: Adapters) -> None:
        self._config = config
        self._adapters = adapters
        self._state = expand(config.lora_state) if config.lora_state else None
        self._folders: dict[str, str] = {}  # what the state file holds
        self._changes = ExclusiveChanges()

    async def restore(self) -> None:
        """Load the saved adapters. One that fails stays in the file, and the server starts."""
        if self._state is None:
            return
        self._folders = read_state(self._state)
        for name, path in self._folders.items():
            try:
                self._check_name(name, replace=True)
                folder = await asyncio.to_thread(self._locate, path)
                self._adapters.publish(await self._adapters.prepare(name, path, folder))
            except (ConfigError, RequestError, UnavailableError) as error:
                log.warning("The adapter %r in %s is not served: %s", name, self._state, error)

    async def load(self, name: str, path: str, replace: bool) -> None:
        async def change() -> None:
            self._check_name(name, replace)
            try:
                folder = await asyncio.to_thread(self._locate, path)
                adapter = await self._adapters.prepare(name, str(folder), folder)
            except ConfigError as error:
                raise RequestError(str(error), "lora_path") from None
            try:
                await self._save_state(self._folders | {name: str(folder)})
            except BaseException:
                self._adapters.release(adapter)
                raise
            self._adapters.publish(adapter)
            log.info("Loaded the adapter %r from %r", name, str(folder))

        await self._changes.run(change)

    async def unload(self, name: str) -> None:
        async def change() -> None:
            if name not in self._adapters and name not in self._folders:
                raise NotFoundError(f"No adapter is called {name!r}.", "lora_name")
            await self._save_state({key: at for key, at in self._folders.items() if key != name})
            self._adapters.withdraw(name)
            log.info("Unloaded the adapter %r", name)

        await self._changes.run(change)

    def _check_name(self, name: str, replace: bool) -> None:
        if name in self._config.model_names:
            raise RequestError(f"{name!r} is the model's own name.", "lora_name")
        if name in self._adapters and not replace:
            raise RequestError(
                f"The adapter {name!r} has already been loaded. To replace it, set `load_inplace`.",
                "lora_name",
            )

    def _locate(self, path: str) -> Path:
        """Resolve a path on this machine's disk. A client can never make the server download."""
        if "\0" in path:
            raise ConfigError("The path has a NUL character.")
        if self._config.lora_root is None:
            return expand(path)
        root = Path(os.path.realpath(expand(self._config.lora_root)))
        folder = root / path

        def check(place: Path) -> None:
            if not Path(os.path.realpath(place)).is_relative_to(root):
                raise ConfigError(f"{place} leads out of {root} (--lora-root).")

        check(folder)
        for name in (CONFIG_FILE, *WEIGHT_FILES):
            check(folder / name)
        return folder

    async def _save_state(self, folders: dict[str, str]) -> None:
        if self._state is not None:
            await asyncio.to_thread(write_state, self._state, folders)
        self._folders = folders


class _State(msgspec.Struct, forbid_unknown_fields=True):
    version: Literal[1]
    adapters: dict[str, str]


def read_state(path: Path) -> dict[str, str]:
    if exists(path) and not path.is_file():
        raise ConfigError(f"--lora-state {path} is not a regular file.")
    text = read_text(str(path), "--lora-state") if exists(path) else ""
    try:
        return msgspec.json.decode(text, type=_State).adapters if text.strip() else {}
    except msgspec.DecodeError as error:
        raise ConfigError(
            f"--lora-state {path} is not a list of adapters: {error}. Fix it, or delete it."
        ) from None


def write_state(path: Path, folders: dict[str, str]) -> None:
    """Replace the file atomically, so that a crash leaves either the old or the new state."""
    path = Path(os.path.realpath(path))
    temporary = path.with_name(f".{path.name}.new")
    try:
        with temporary.open("wb") as file:
            file.write(msgspec.json.format(msgspec.json.encode(_State(1, folders))) + b"\n")
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise ConfigError(f"--lora-state {path} cannot be written: {error.strerror}.") from None

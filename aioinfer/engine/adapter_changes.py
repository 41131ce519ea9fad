"""Loads and unloads that clients ask for: one at a time, whole or not at all, and remembered."""

import asyncio
import logging
import os
from collections.abc import Callable, Coroutine
from pathlib import Path

from aioinfer.checkpoint.adapter.spec import CONFIG_FILE, WEIGHT_FILES
from aioinfer.checkpoint.files import expand
from aioinfer.config import Config
from aioinfer.engine.adapter_state import read_state, write_state
from aioinfer.engine.adapters import Adapters
from aioinfer.errors import ConfigError, NotFoundError, RequestError, UnavailableError

log = logging.getLogger(__name__)


class AdapterChanges:
    def __init__(self, config: Config, adapters: Adapters) -> None:
        self._config = config
        self._adapters = adapters
        self._state = expand(config.lora_state) if config.lora_state else None
        self._folders: dict[str, str] = {}  # what the state file holds
        self._turn = asyncio.Lock()
        self._under_way: asyncio.Task[None] | None = None  # the loop holds its tasks only weakly

    async def restore(self) -> None:
        """An adapter that fails stays in the file, and never keeps the server from starting."""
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
                await self._remember(self._folders | {name: str(folder)})
            except BaseException:
                self._adapters.release(adapter)
                raise
            self._adapters.publish(adapter)
            log.info("Loaded the adapter %r from %r", name, str(folder))

        await self._in_turn(change)

    async def unload(self, name: str) -> None:
        async def change() -> None:
            if name not in self._adapters and name not in self._folders:
                raise NotFoundError(f"No adapter is called {name!r}.", "lora_name")
            await self._remember({key: at for key, at in self._folders.items() if key != name})
            self._adapters.withdraw(name)
            log.info("Unloaded the adapter %r", name)

        await self._in_turn(change)

    async def _in_turn(self, change: Callable[[], Coroutine[None, None, None]]) -> None:
        """Once begun, a change is finished even if its client leaves."""
        await self._turn.acquire()
        self._under_way = asyncio.create_task(change())
        self._under_way.add_done_callback(lambda _: self._turn.release())
        await asyncio.shield(self._under_way)

    def _check_name(self, name: str, replace: bool) -> None:
        if name in self._config.model_names:
            raise RequestError(f"{name!r} is the model's own name.", "lora_name")
        if name in self._adapters and not replace:
            raise RequestError(
                f"The adapter {name!r} has already been loaded. To replace it, set `load_inplace`.",
                "lora_name",
            )

    def _locate(self, path: str) -> Path:
        """Always on this machine's disk: a client cannot make the server download."""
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

    async def _remember(self, folders: dict[str, str]) -> None:
        if self._state is not None:
            await asyncio.to_thread(write_state, self._state, folders)
        self._folders = folders

"""The adapters that requests can name. Each lives on until its last request has ended."""

import asyncio
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from aioinfer.checkpoint.adapter.spec import AdapterSpec
from aioinfer.config import Config
from aioinfer.errors import ConfigError, NotFoundError, UnavailableError

MAX_ADAPTERS = 4096


class AdapterHosts(Protocol):
    async def read_adapter(self, id: int, folder: Path) -> AdapterSpec:
        """Return once every rank holds it. Otherwise none does."""

    def drop_adapter(self, id: int) -> None:
        """After the steps that have been submitted."""


@dataclass(slots=True, eq=False)
class Adapter:
    id: int
    """Of this one load, and never used again, so the prefix cache cannot go stale."""
    name: str
    source: str
    on_backbone: bool
    created: int = field(default_factory=lambda: int(time.time()))
    holders: int = 1
    """Its requests, and one more until it is unloaded."""


class Adapters:
    def __init__(self, config: Config, ranks: AdapterHosts) -> None:
        self._config = config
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
        """Have every rank read it. The caller must then `publish` or `release` it."""
        config, id = self._config, next(self._ids)
        if len(self._by_name) >= MAX_ADAPTERS:
            raise ConfigError(f"{MAX_ADAPTERS} adapters are loaded, which is the limit.")
        try:
            async with asyncio.timeout(config.startup_timeout):
                spec = await self._ranks.read_adapter(id, folder)
        except TimeoutError:
            raise UnavailableError(
                f"{folder} was not read within {config.startup_timeout:g} s (--startup-timeout)."
            ) from None
        return Adapter(id, name, source, spec.on_backbone)

    def publish(self, adapter: Adapter) -> None:
        self.withdraw(adapter.name)
        self._by_name[adapter.name] = adapter

    def withdraw(self, name: str) -> None:
        self.release(self._by_name.pop(name, None))

    def release(self, adapter: Adapter | None) -> None:
        if adapter is not None:
            adapter.holders -= 1
            if not adapter.holders:
                self._ranks.drop_adapter(adapter.id)

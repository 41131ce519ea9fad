"""Loads the adapters that `LoRARequest`s name, and unloads those that have fallen out of use."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aioinfer.actors.threads import in_daemon
from aioinfer.app.assembly import Model
from aioinfer.base.progress import Progress
from aioinfer.checkpoint.adapter.sources import find_adapter
from aioinfer.errors import ConfigError, RequestError
from aioinfer.library.params import LoRARequest

_FIELD = "lora_request"
_MIN_KEPT = 8


class RequestedAdapters:
    """A trainer brings a new adapter at every step, so only the most recently used are kept."""

    def __init__(self, model: Model) -> None:
        self._config = config = model.config
        self._adapters = model.engine.adapters
        self._max_kept = config.max_cpu_loras or max(config.max_loras, _MIN_KEPT)
        self._num_users: OrderedDict[str, int] = OrderedDict()
        """By the engine's name for each adapter, the least recently used first."""
        self._loading = asyncio.Lock()

    def expire(self, given: object) -> None:
        """Have the adapters with `load_inplace` among a call's `lora_request` read again."""
        for lora in given if isinstance(given, list | tuple) else [given]:
            if not isinstance(lora, LoRARequest | None):
                raise RequestError(f"`{_FIELD}` must be a LoRARequest, or a list of them.", _FIELD)
            if lora and lora.load_inplace:
                self._adapters.withdraw(_name_of(lora))

    @asynccontextmanager
    async def holding(self, lora: LoRARequest | None) -> AsyncIterator[str | None]:
        """Yield the engine's name for the adapter, which stays loaded until the block ends."""
        if lora is None or not lora.lora_path:
            yield None if lora is None else lora.lora_name
            return
        name = _name_of(lora)
        self._num_users[name] = self._num_users.pop(name, 0) + 1
        try:
            if name not in self._adapters:
                await self._load(name, str(lora.lora_path))
            yield name
        finally:
            self._num_users[name] -= 1

    async def _load(self, name: str, source: str) -> None:
        if not self._config.adapter_slots:
            raise RequestError("An adapter needs a model made with `enable_lora=True`.", _FIELD)
        async with self._loading:
            if name in self._adapters:
                return
            self._unload_idle()
            try:
                folder = await in_daemon(lambda: find_adapter(source, self._config, Progress()))
                self._adapters.publish(await self._adapters.prepare(name, source, folder))
            except ConfigError as error:
                raise RequestError(str(error), _FIELD) from None

    def _unload_idle(self) -> None:
        idle = [name for name, users in self._num_users.items() if not users]
        for name in idle[: max(0, len(self._num_users) - self._max_kept)]:
            del self._num_users[name]
            self._adapters.withdraw(name)


def _name_of(lora: LoRARequest) -> str:
    return f"{lora.lora_int_id}:{lora.lora_path}"

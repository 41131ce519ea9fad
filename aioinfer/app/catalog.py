"""The models that a server answers for, as its routes, its metrics and its lifecycle see them."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

from aioinfer.app.assembly import App, Model, Task
from aioinfer.config.server import Config
from aioinfer.errors import AioinferError
from aioinfer.replicas.health import Health


class ServedModel(ABC):
    """A model that clients can name. It may be asleep, or not loaded at all."""

    config: Config
    app: App | None
    """None while the model is not loaded."""

    @abstractmethod
    def use(self) -> AbstractAsyncContextManager[Model]:
        """Load or wake the model if need be, and keep it from being put away during the block."""


class Catalog(ABC):
    """Make a catalog on a running loop, then call `start`, and `close` whatever happens."""

    config: Config
    """The server's settings. Each model has its own as well."""
    fault: asyncio.Future[AioinferError]
    """Is set by a fault that ends the whole server."""

    @property
    @abstractmethod
    def models(self) -> Sequence[ServedModel]: ...

    @property
    @abstractmethod
    def is_ready(self) -> bool:
        """Whether `start` has succeeded."""

    @property
    def only_model(self) -> Model | None:
        """The model that every request goes to, if the body need not be read to know it."""
        return None

    @property
    def apps(self) -> list[App]:
        """The models that are loading, awake or asleep."""
        return [model.app for model in self.models if model.app is not None]

    @abstractmethod
    def find(self, name: str | None, task: Task | None = None) -> ServedModel:
        """Return the model that has this name or this adapter, or the default one for `task`."""

    @abstractmethod
    def health(self, draining: bool = False) -> Health: ...

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...


class SingleModel(Catalog, ServedModel):
    """One model with processes of its own. The model's fault is the server's."""

    app: App

    def __init__(self, config: Config) -> None:
        self.config = config
        self.app = App(config)
        self.fault = self.app.leader.fault

    def __getattr__(self, name: str) -> Any:
        return getattr(self.app, name)

    @property
    def models(self) -> Sequence[ServedModel]:
        return [self]

    @property
    def is_ready(self) -> bool:
        return self.app.model is not None

    @property
    def only_model(self) -> Model | None:
        return self.app.model

    def find(self, name: str | None, task: Task | None = None) -> ServedModel:
        """A handler refuses a name that is not the model's."""
        return self

    def use(self) -> AbstractAsyncContextManager[Model]:
        assert self.app.model is not None
        return nullcontext(self.app.model)

    def health(self, draining: bool = False) -> Health:
        return self.app.health(draining)

    async def start(self) -> None:
        await self.app.start()

    async def close(self) -> None:
        await self.app.close()

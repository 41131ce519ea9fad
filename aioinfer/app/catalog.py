"""The models that a server answers for, as its routes, its metrics and its lifecycle see them."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, NamedTuple, NoReturn

from aioinfer.app.assembly import App, Model, Task
from aioinfer.base.fairness import CLIENT
from aioinfer.config.server import Config
from aioinfer.errors import AioinferError, NotFoundError, RequestError
from aioinfer.replicas.health import Health, ModelHealth
from aioinfer.specs.media import Modality


class AdapterCard(NamedTuple):
    source: str
    created: int


def adapter_cards(model: Model) -> dict[str, AdapterCard]:
    return {each.name: AdapterCard(each.source, each.created) for each in model.engine.adapters}


class ServedModel(ABC):
    """A model that clients can name. It may be asleep, or not loaded at all."""

    config: Config
    app: App | None
    """None while the model is not loaded."""
    created: int

    @property
    @abstractmethod
    def tasks(self) -> tuple[Task, ...]:
        """What the model can do, starting with what it was made for."""

    @property
    @abstractmethod
    def max_length(self) -> int: ...

    @property
    @abstractmethod
    def modalities(self) -> frozenset[Modality]:
        """The kinds of media that a chat may hold."""

    @property
    @abstractmethod
    def adapters(self) -> Mapping[str, AdapterCard]: ...

    @abstractmethod
    def use(self) -> AbstractAsyncContextManager[Model]:
        """Load or wake the model if need be, and keep it from being put away during the block."""

    def report(self) -> ModelHealth | None:
        """The model's own health, or None if that is simply the server's."""
        return None

    def names_for_client(self) -> list[str]:
        """The names of the model and of its adapters that the current client may use."""
        client = CLIENT.get()
        own = self.config.model_names if client.may_use(*self.config.model_names) else ()
        return [*own, *filter(client.may_use, self.adapters)]


class Catalog(ABC):
    """Make a catalog on a running loop, then call `start`, and `close` whatever happens."""

    config: Config
    """The server's settings. Each model has its own as well."""
    fault: asyncio.Future[AioinferError]
    """Is set by a fault that ends the whole server."""
    departure: asyncio.Future[str]
    """Is set to the name of another host that has been told to stop."""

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

    @property
    def ticks(self) -> int:
        """A counter that changes for as long as the start makes progress."""
        states = (state for app in self.apps for state in app.states())
        return sum(beat.ticks for state in states for beat in state.heartbeats)

    def find(self, name: str | None, task: Task | None = None) -> ServedModel:
        """Return the model that a request goes to."""
        return self.find_listed(name, task)

    def find_listed(self, name: str | None, task: Task | None = None) -> ServedModel:
        """Return the model that has this name or this adapter, if the client may use it.

        Without a name, return the first of the models that are best suited to `task`.
        """
        client = CLIENT.get()
        allowed = [each for each in self.models if client.may_use(*each.config.model_names)]
        if name:
            found = [each for each in allowed if name in each.config.model_names]
            if not found and client.may_use(name):
                found = [each for each in self.models if name in each.adapters]
        else:
            able = [each for each in allowed if task in each.tasks]
            found = sorted(able, key=lambda each: each.tasks.index(task)) or allowed
        if found:
            return found[0]
        problem = f"The model {name[:200]!r} is not served here." if name else "Name a `model`."
        names = [repr(name) for each in allowed for name in each.config.model_names]
        if any(client.may_use(name) for each in self.models for name in each.adapters):
            names.append("an adapter of /v1/models")
        advice = f" Use {' or '.join(names)}." if names else ""
        raise NotFoundError(problem + advice, "model", "model_not_found")

    @abstractmethod
    async def put(self, name: str, flags: Mapping[str, Any]) -> ServedModel:
        """Add a model, or replace the one that has this name."""

    @abstractmethod
    async def remove(self, name: str) -> None:
        """Stop listing a model. It is unloaded once its requests have ended."""

    @abstractmethod
    def health(self, draining: bool = False) -> Health: ...

    @abstractmethod
    def fail(self, error: AioinferError) -> None: ...

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...


class SingleModel(Catalog, ServedModel):
    """One model with processes of its own. The model's fault is the server's."""

    app: App

    def __init__(self, config: Config, on_loaded: Callable[[], None] = lambda: None) -> None:
        self.config = config
        self._on_loaded = on_loaded
        self.app = App(config)
        self.fault = self.app.leader.fault
        self.departure = self.app.leader.cluster.departure

    @property
    def models(self) -> Sequence[ServedModel]:
        return [self]

    @property
    def is_ready(self) -> bool:
        return self.app.model is not None

    @property
    def only_model(self) -> Model | None:
        return self.app.model

    @property
    def tasks(self) -> tuple[Task, ...]:
        return self._model.tasks

    @property
    def max_length(self) -> int:
        return self._model.engine.limits.max_length

    @property
    def modalities(self) -> frozenset[Modality]:
        return self._model.chats.modalities

    @property
    def adapters(self) -> Mapping[str, AdapterCard]:
        return adapter_cards(self._model)

    def find(self, name: str | None, task: Task | None = None) -> ServedModel:
        """If the client may use every name, the handler refuses one that is not served."""
        return self if CLIENT.get().models is None else self.find_listed(name, task)

    def use(self) -> AbstractAsyncContextManager[Model]:
        return nullcontext(self._model)

    async def put(self, name: str, flags: Mapping[str, Any]) -> NoReturn:
        raise _fixed()

    async def remove(self, name: str) -> NoReturn:
        raise _fixed()

    def health(self, draining: bool = False) -> Health:
        return self.app.health(draining)

    def fail(self, error: AioinferError) -> None:
        self.app.leader.fail(error)

    async def start(self) -> None:
        self.created = (await self.app.start()).ready_since
        self._on_loaded()

    async def close(self) -> None:
        await self.app.close()

    @property
    def _model(self) -> Model:
        assert self.app.model is not None
        return self.app.model


def _fixed() -> RequestError:
    return RequestError(
        "This server's one model has its GPUs to itself, and cannot be changed. Start the server "
        "with --allow-runtime-models."
    )

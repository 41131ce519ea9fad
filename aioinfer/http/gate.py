"""Admission control: refuses requests while the server starts or drains, or its queue is full."""

import asyncio
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from aioinfer.app.assembly import Model
from aioinfer.app.catalog import Catalog
from aioinfer.base.fairness import CLIENT, Shares
from aioinfer.engine.client import EngineClient
from aioinfer.errors import OverloadedError, UnavailableError
from aioinfer.replicas.health import Health

MAX_HELD = 1024

_WITHHELD_PROBLEM = "The server has a problem. The diagnosis is in its log, or needs an API key."


class Gate:
    """Decides whether a request may reach a model now.

    `seamless` is set if the listening socket outlives the server, so that a restart must lose no
    request. Requests then wait for the start to end, and those already accepted are served while
    the server drains.
    """

    def __init__(self, catalog: Catalog, seamless: bool) -> None:
        self.catalog = catalog
        self.seamless = seamless
        self.draining = False
        self._start_ended = asyncio.Event()
        self._held = Shares(MAX_HELD)
        self._places: WeakKeyDictionary[EngineClient, Shares] = WeakKeyDictionary()
        self.load = 0
        """Requests with a body that are being read, prepared or answered."""

    def settle(self) -> None:
        """Release the requests that wait for start-up, which has succeeded or been given up."""
        self._start_ended.set()

    def health(self) -> Health:
        return self.catalog.health(self.draining)

    def health_for(self, is_authorized: bool) -> Health:
        """A diagnosis can name paths, hosts and models, so it needs a key that may use them."""
        health = self.health()
        visible = [
            report
            for report, model in zip(health.models, self.catalog.models, strict=False)
            if is_authorized and CLIENT.get().may_use(*model.config.model_names)
        ]
        sees_all = is_authorized and len(visible) == len(health.models)
        problem = health.problem if sees_all or health.problem is None else _WITHHELD_PROBLEM
        return replace(health, problem=problem, models=visible)

    async def enter(self) -> None:
        """Return if the server takes requests, or raise the error that becomes a 503."""
        if (
            self.seamless
            and not self._start_ended.is_set()
            and self._held.has_room(CLIENT.get().name)
        ):
            with self._held.hold(CLIENT.get().name), suppress(TimeoutError):
                timeout = self.catalog.config.startup_timeout
                await asyncio.wait_for(self._start_ended.wait(), timeout)
        is_ready = self.catalog.is_ready
        if self.draining and not (self.seamless and is_ready):
            raise UnavailableError("The server is shutting down.")
        if not is_ready:
            raise UnavailableError(f"The server is starting: {self.health().ranks[0].phase}.")

    @contextmanager
    def track(self, model: Model | None) -> Iterator[None]:
        """Count a request in `load`. If the model's queue is full, refuse it before it is read."""
        if model is not None:
            self._require_place(model)
        self.load += 1
        try:
            yield
        finally:
            self.load -= 1

    def hold_place(self, model: Model) -> AbstractContextManager[None]:
        """Hold a place in the queue.

        This also bounds the requests that the engine has not seen yet.

        Call this only once the body has arrived, or stalled uploads could hold every place.
        """
        return self._require_place(model).hold(CLIENT.get().name)

    def _require_place(self, model: Model) -> Shares:
        if (places := self._places.get(model.engine)) is None:
            limit = model.engine.limits.max_num_seqs + model.config.max_queued_requests
            places = self._places[model.engine] = Shares(limit)
        if not places.has_room(CLIENT.get().name):
            raise OverloadedError(f"{places.total} requests are under way. Try again in a moment.")
        return places

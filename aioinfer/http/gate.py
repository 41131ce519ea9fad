"""Admission control: refuses requests while the server starts or drains, or its queue is full."""

import asyncio
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from msgspec.structs import replace

from aioinfer.app.assembly import App, Model
from aioinfer.base.fairness import CLIENT, Shares
from aioinfer.errors import OverloadedError, UnavailableError
from aioinfer.replicas.health import Health

MAX_HELD = 1024

_WITHHELD_PROBLEM = "The server has a problem. The diagnosis is in its log, or needs an API key."


class Gate:
    """Decides whether a request may reach the model now.

    `seamless` is set if the listening socket outlives the server, so that a restart must lose no
    request. Requests then wait for the model to load, and those already accepted are served while
    the server drains.
    """

    def __init__(self, app: App, seamless: bool) -> None:
        self._app = app
        self.seamless = seamless
        self.draining = False
        self._start_ended = asyncio.Event()
        self._held = Shares(MAX_HELD)
        self._places: Shares | None = None  # made once the model's limits are known
        self.load = 0
        """Requests with a body that are being read, prepared or answered."""

    def settle(self) -> None:
        """Release the requests that wait for start-up, which has succeeded or been given up."""
        self._start_ended.set()

    def health(self) -> Health:
        return self._app.health(self.draining)

    def health_for(self, is_authorized: bool) -> Health:
        """A diagnosis can name paths, hosts and adapters, so only callers with a key get it."""
        health = self.health()
        if is_authorized or health.problem is None:
            return health
        return replace(health, problem=_WITHHELD_PROBLEM)

    async def enter(self) -> Model:
        """Return the loaded model, or raise the error that becomes a 503."""
        if (
            self.seamless
            and not self._start_ended.is_set()
            and self._held.has_room(CLIENT.get().name)
        ):
            with self._held.hold(CLIENT.get().name), suppress(TimeoutError):
                await asyncio.wait_for(self._start_ended.wait(), self._app.config.startup_timeout)
        model = self._app.model
        if self.draining and not (self.seamless and model):
            raise UnavailableError("The server is shutting down.")
        if model is None:
            raise UnavailableError(
                f"The server is starting: {self._app.leader.heartbeats[0].phase}."
            )
        return model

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
        if self._places is None:
            self._places = Shares(
                model.engine.limits.max_num_seqs + model.config.max_queued_requests
            )
        if not self._places.has_room(CLIENT.get().name):
            raise OverloadedError(
                f"{self._places.total} requests are under way. Try again in a moment."
            )
        return self._places

"""Whether a request may reach the model now: not before it is ready, and not while it drains."""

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
    """`seamless` is for a socket that outlives the server, so that a restart loses no request.

    Requests then wait for the model, and those already accepted are served while it drains.
    """

    def __init__(self, app: App, seamless: bool) -> None:
        self._app = app
        self.seamless = seamless
        self.draining = False
        self._settled = asyncio.Event()
        self._held = Shares(MAX_HELD)
        self._places: Shares | None = None  # whose limit is known with the model
        self.load = 0
        """Requests with a body that are being read, prepared or answered."""

    def settle(self) -> None:
        """The start is over, one way or the other."""
        self._settled.set()

    def health(self) -> Health:
        return self._app.health(self.draining)

    def health_for(self, is_authorized: bool) -> Health:
        """A diagnosis can name paths, hosts and adapters, so only callers with a key get it."""
        health = self.health()
        if is_authorized or health.problem is None:
            return health
        return replace(health, problem=_WITHHELD_PROBLEM)

    async def enter(self) -> Model:
        if self.seamless and not self._settled.is_set() and self._held.has_room(CLIENT.get().name):
            with self._held.hold(CLIENT.get().name), suppress(TimeoutError):
                await asyncio.wait_for(self._settled.wait(), self._app.config.startup_timeout)
        model = self._app.model
        if self.draining and not (self.seamless and model):
            raise UnavailableError("The server is shutting down.")
        if model is None:
            raise UnavailableError(
                f"The server is starting: {self._app.leader.heartbeats[0].phase}."
            )
        return model

    @contextmanager
    def visit(self, model: Model) -> Iterator[None]:
        """Counts a request from its headers on. A full queue refuses it before its body is read."""
        self._free_places(model)
        self.load += 1
        try:
            yield
        finally:
            self.load -= 1

    def place(self, model: Model) -> AbstractContextManager[None]:
        """Bounds also the requests that the engine has yet to see.

        Take a place only once the body is whole, or uploads that stall would hold them all.
        """
        return self._free_places(model).hold(CLIENT.get().name)

    def _free_places(self, model: Model) -> Shares:
        if self._places is None:
            self._places = Shares(
                model.engine.limits.max_num_seqs + model.config.max_queued_requests
            )
        if not self._places.has_room(CLIENT.get().name):
            raise OverloadedError(
                f"{self._places.total} requests are under way. Try again in a moment."
            )
        return self._places

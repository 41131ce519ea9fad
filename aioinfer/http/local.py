"""Calls the POST routes without a connection, for `aioinfer batch` and `AsyncLLM.post`."""

from collections.abc import Mapping
from typing import Any

import msgspec
from aiohttp import web

from aioinfer.api.fields import from_python
from aioinfer.api.waiting_room import WaitingRoom
from aioinfer.app.assembly import Model
from aioinfer.errors import NotFoundError, RequestError
from aioinfer.http.core.exchange import Exchange
from aioinfer.http.routes import model_routes


class LocalRoutes:
    def __init__(self, model: Model, room: WaitingRoom) -> None:
        self._model = model
        self._room = room
        self._routes = [route for route in model_routes(model.config) if route.body is not None]

    async def post(self, path: str, body: Mapping[str, Any]) -> Any:
        """Return the route's whole reply. A call that finds the queue full waits for room."""
        route = next((each for each in self._routes if path in (each.path, *each.aliases)), None)
        if route is None:
            known = ", ".join(each.path for each in self._routes)
            raise NotFoundError(f"There is no route {path[:200]!r}. There are {known}.", "url")
        if route.task is not None:
            route.check_task(self._model, self._routes)

        async def attempt() -> web.StreamResponse:
            self._model.engine.check_alive()
            if route.task is not None:
                self._model.engine.check_room()
            return await route.handler(Exchange(), self._model, from_python(route.body, body))

        try:
            reply = await self._room.call(attempt)
        except web.HTTPClientError as error:
            raise RequestError(error.text or error.reason) from None
        assert isinstance(reply, web.Response) and isinstance(reply.body, bytes)
        return reply.text if route.reply == "text/plain" else msgspec.json.decode(reply.body)

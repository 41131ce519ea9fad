"""What the router and the OpenAPI document need to know of a route."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from aiohttp import web

from aioinfer.app import Model, Task
from aioinfer.errors import RequestError


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    summary: str
    handler: Callable[..., Awaitable[web.StreamResponse]]
    """Takes the exchange, then the model if it `needs` that, then the body if it has one."""
    needs: Literal["nothing", "key", "model"]
    """Each includes those before it."""
    reply: Any
    """A struct, or the media type of what is not one."""
    body: Any = None
    chunk: Any = None
    """What each event holds when the reply is streamed."""
    task: Task | None = None
    """What it queues for the engine."""
    aliases: tuple[str, ...] = ()

    def check_task(self, model: Model, routes: "Sequence[Route]") -> None:
        if self.task not in model.tasks:
            paths = ", ".join(route.path for route in routes if route.task in model.tasks)
            raise RequestError(f"This model cannot serve {self.path}. It serves {paths}.", "model")

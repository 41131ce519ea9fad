"""A loaded model, as an application calls it. Options are the HTTP API's request fields."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec
from aiohttp import web

from aioinfer.app.assembly import Model, Task
from aioinfer.checkpoint.pooling import Floats
from aioinfer.engine.request import Request
from aioinfer.errors import NotFoundError, RequestError
from aioinfer.http.completions import chat, text
from aioinfer.http.core.exchange import Exchange
from aioinfer.http.pooling import EmbeddingRequest
from aioinfer.http.routes import model_routes
from aioinfer.library.keywords import to_body, to_options
from aioinfer.library.stream import Stream
from aioinfer.replicas.health import Health

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

Texts = str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]]
"""One text or several, each as a string or as token ids."""


class LLM:
    """A model from `aioinfer.open`, for use on the same event loop.

    Concurrent calls are batched.
    """

    def __init__(self, model: Model, health: Callable[[], Health]) -> None:
        self._model = model
        self._health = health
        self._routes = [route for route in model_routes(model.config) if route.body is not None]

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerFast":
        """transformers' tokenizer. It is a copy, since a call that pads or truncates changes it."""
        return copy.deepcopy(self._model.tokenizer.pretrained)

    @property
    def max_length(self) -> int:
        """The maximum number of tokens in a prompt and its reply."""
        return self._model.engine.limits.max_length

    @property
    def max_num_seqs(self) -> int:
        """The maximum number of sequences that run at once. Further ones wait in the queue."""
        return self._model.engine.limits.max_num_seqs

    @property
    def problem(self) -> str | None:
        """Why the ranks are unhealthy, or None if they are healthy.

        For the application's health check.
        """
        health = self._health()
        if health.status == "recovering":
            return f"Recovering: {health.problem}"
        return health.problem if health.status == "failing" else None

    def generate(self, prompt: Texts, **options: Any) -> Stream:
        """Continue a text, with the fields of /v1/completions."""

        async def prepare() -> Request:
            self._require("generate")
            body = await to_options(text.CompletionRequest, {"prompt": prompt, **options})
            return await text.prepare(self._model, body)

        return Stream(self._model.engine, prepare)

    def chat(self, messages: str | Sequence[Mapping[str, Any]], **options: Any) -> Stream:
        """Reply to a user's text or a conversation, with the fields of /v1/chat/completions."""
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages

        async def prepare() -> Request:
            self._require("generate")
            body = await to_options(chat.ChatRequest, {"messages": turns, **options})
            return await chat.prepare(self._model, body)

        return Stream(self._model.engine, prepare)

    async def embed(self, input: Texts, **options: Any) -> Floats:
        """Return float32 embeddings [texts, size]. Options are the fields of /v1/embeddings."""
        self._require("embed")
        body = await to_options(EmbeddingRequest, {"input": input, **options})
        vectors, _ = await self._model.vectors.embed(
            *await body.inputs(self._model), body.dimensions
        )
        return vectors

    async def post(self, path: str, body: Mapping[str, Any]) -> Any:
        """Call one of the server's POST routes, such as /v1/rerank, and return its whole reply."""
        route = next((each for each in self._routes if path in (each.path, *each.aliases)), None)
        if route is None:
            known = ", ".join(each.path for each in self._routes)
            raise NotFoundError(f"There is no route {path[:200]!r}. There are {known}.", "url")
        self._model.engine.check_room()
        if route.task is not None:
            route.check_task(self._model, self._routes)
        try:
            reply = await route.handler(Exchange(), self._model, await to_body(route.body, body))
        except web.HTTPClientError as error:
            raise RequestError(error.text or error.reason) from None
        assert isinstance(reply, web.Response) and isinstance(reply.body, bytes)
        return reply.text if route.reply == "text/plain" else msgspec.json.decode(reply.body)

    def _require(self, task: Task) -> None:
        self._model.engine.check_room()  # also raises the fault that ended the model, if any
        if task not in self._model.tasks:
            able = " and ".join(self._model.tasks)
            raise RequestError(f"This model cannot {task}. It can {able}.", "model")

"""`AsyncLLM`: a model on an application's own event loop. Options are the HTTP API's fields."""

import asyncio
import copy
import os
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aioinfer.api import chat, completions
from aioinfer.api.pooling import EmbeddingRequest, InputsRequest
from aioinfer.api.scoring import ScoreRequest
from aioinfer.api.waiting_room import WaitingRoom
from aioinfer.app.assembly import App, Model, Task
from aioinfer.app.guest import guest_app
from aioinfer.checkpoint.files import expand
from aioinfer.checkpoint.pooling import Floats
from aioinfer.config.model import DEFAULT_MODEL
from aioinfer.engine.request import Request
from aioinfer.errors import RequestError
from aioinfer.http.local import LocalRoutes
from aioinfer.library.keywords import to_config, to_options
from aioinfer.library.stream import Stream
from aioinfer.replicas.control import PauseMode
from aioinfer.replicas.updates import NamedTensors

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

Texts = str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]]
"""One text or several, each as a string or as token ids."""


class AsyncLLM:
    """A model from `aioinfer.open`, for use on the same event loop.

    Concurrent calls are batched. A call that finds the queue full waits for room.
    """

    def __init__(self, app: App, model: Model) -> None:
        self._app = app
        self._model = model
        self._room = WaitingRoom(model)
        self._routes = LocalRoutes(model, self._room)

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
        health = self._app.health()
        if health.status == "recovering":
            return f"Recovering: {health.problem}"
        return health.problem if health.status == "failing" else None

    def generate(self, prompt: Texts, **options: Any) -> Stream:
        """Continue a text, with the fields of /v1/completions."""

        async def prepare() -> Request:
            require(self._model, "generate")
            body = to_options(completions.CompletionRequest, {"prompt": prompt, **options})
            return await completions.prepare(self._model, body)

        return Stream(self._room, prepare)

    def chat(self, messages: str | Sequence[Mapping[str, Any]], **options: Any) -> Stream:
        """Reply to a user's text or a conversation, with the fields of /v1/chat/completions."""
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages

        async def prepare() -> Request:
            require(self._model, "generate")
            body = to_options(chat.ChatRequest, {"messages": turns, **options})
            return await chat.prepare(self._model, body)

        return Stream(self._room, prepare)

    async def embed(self, input: Texts, **options: Any) -> Floats:
        """Return float32 embeddings [texts, size]. Options are the fields of /v1/embeddings."""
        require(self._model, "embed")
        body = to_options(EmbeddingRequest, {"input": input, **options})
        return (await self._room.call(lambda: body.embed(self._model))).values

    async def classify(self, input: Texts, **options: Any) -> Floats:
        """Return float32 scores [texts, labels]. Options are the fields of /classify."""
        require(self._model, "classify")
        body = to_options(InputsRequest, {"input": input, **options})
        return (await self._room.call(lambda: body.classify(self._model))).values

    async def score(self, queries: Any, documents: Any, **options: Any) -> Floats:
        """Return a float32 score for each document. Options are the fields of /v1/score."""
        require(self._model, "score")
        body = to_options(ScoreRequest, {"queries": queries, "documents": documents, **options})
        return (await self._room.call(lambda: body.score(self._model))).values

    async def post(self, path: str, body: Mapping[str, Any]) -> Any:
        """Call one of the server's POST routes, such as /v1/rerank, and return its whole reply."""
        return await self._routes.post(path, body)

    async def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Free the device. Level 1 keeps the weights in host memory, and level 2 drops them."""
        await self._model.control.sleep(level, mode)

    async def wake_up(self, tags: Collection[str] | None = None) -> bool:
        """Take back the memory for `weights`, `kv_cache` or both. Return whether all is awake."""
        return await self._model.control.wake_up(tags)

    async def is_sleeping(self) -> bool:
        """As in vLLM, this is true from a sleep of any level or a pause, until the model serves."""
        return self._model.control.is_paused

    async def pause_generation(
        self, *, mode: PauseMode = "abort", clear_cache: bool = True
    ) -> None:
        """Return once no step runs. `mode` aborts running calls, waits for them, or keeps them."""
        await self._model.control.pause(mode, clear_cache)

    async def resume_generation(self) -> None:
        await self._model.control.resume()

    async def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        """Forget every cached prefix. The result is vLLM's sign of success, and always true."""
        await self._model.control.reset_caches(prefix=True, running=reset_running_requests)
        return True

    async def update_weights(
        self, weights: str | os.PathLike[str] | NamedTensors, weight_version: str | None = None
    ) -> str:
        """Load a checkpoint's folder or named tensors in place, and return their version.

        If this raises RequestError, the old weights serve on.
        """
        if not isinstance(weight_version, str | None):
            raise RequestError("`weight_version` must be a string.", "weight_version")
        control = self._model.control
        if isinstance(weights, str | os.PathLike):
            folder = await asyncio.to_thread(os.path.realpath, expand(os.fspath(weights)))
            return await control.update_weights(Path(folder), weight_version)
        return await control.update_weights(weights, weight_version)

    async def get_weight_version(self) -> str:
        return self._model.control.weight_version


def require(model: Model, task: Task) -> None:
    """Raise the fault that has ended the model, or an error if it cannot do the task."""
    model.engine.check_alive()
    if task not in model.tasks:
        able = " and ".join(model.tasks)
        raise RequestError(f"This model cannot {task}. It can {able}.", "model")


@asynccontextmanager
async def open(
    model: str | os.PathLike[str] = DEFAULT_MODEL, **flags: Any
) -> AsyncIterator[AsyncLLM]:
    """Load a model, and yield it once it is ready. `flags` are those of `aioinfer serve`.

    Leaving the block ends the running requests and the other ranks, and frees the device.
    """
    async with guest_app(to_config({"model": model, **flags})) as (app, ready):
        yield AsyncLLM(app, ready)

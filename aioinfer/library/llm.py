"""`LLM`: a model for scripts and notebooks, with the blocking calls of vLLM's `LLM`."""

import os
import random
import sys
import threading
import time
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, cast

from aioinfer.api.chat import ChatRequest
from aioinfer.api.chat_messages import to_conversation
from aioinfer.api.fields import from_python
from aioinfer.app.guest import guest_app
from aioinfer.base.bar import Bar
from aioinfer.config.model import DEFAULT_MODEL
from aioinfer.config.server import Config
from aioinfer.errors import RequestError
from aioinfer.library.adapters import RequestedAdapters
from aioinfer.library.async_llm import AsyncLLM
from aioinfer.library.batching import Batch
from aioinfer.library.engine_args import EngineArgs
from aioinfer.library.generating import GenerationRun, Job
from aioinfer.library.keywords import to_config
from aioinfer.library.loop_thread import LoopThread
from aioinfer.library.outputs import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringRequestOutput,
)
from aioinfer.library.params import LoRARequest, PoolingParams, SamplingParams
from aioinfer.library.pooling import PoolingJob, PoolingRun
from aioinfer.library.prompts import (
    ChatPrompt,
    PromptType,
    RawPrompt,
    as_conversations,
    as_prompts,
    tokenization_fields,
)

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

T = TypeVar("T")

UseTqdm = bool | Callable[..., Any]
Adapters = LoRARequest | Sequence[LoRARequest | None] | None
Conversation = Sequence[Mapping[str, Any]]

# vLLM's `LLM` has this seed. A script is its own only client, so its settings are trusted.
_DEFAULT_KEYWORDS = {"seed": 0, "trust_request_mm_kwargs": True}


class LLM:
    """A loaded model. Each call takes any number of prompts, and returns outputs in their order.

    `keywords` are the flags of `aioinfer serve`. The model runs on a thread of its own until
    `shutdown`, until nothing refers to it, or until the process exits. Any thread may call it.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **keywords: Any) -> None:
        config = to_config(_DEFAULT_KEYWORDS | {"model": model} | keywords)
        self._thread = LoopThread(_opened(config))
        self._finalizer = weakref.finalize(self, self._thread.close)
        self._llm, self._adapters = self._thread.resource
        self._model = self._llm._model
        self._seeds = random.Random(config.seed)
        self._num_requests = 0
        self._numbering = threading.Lock()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    def generate(
        self,
        prompts: PromptType | Iterable[PromptType],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: Adapters = None,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Continue each prompt: a text, token ids, or a dict that may also hold media."""
        keywords = _keywords(tokenization_kwargs, mm_processor_kwargs)
        given = as_prompts(prompts)
        return self._generate(
            given, RawPrompt.of, sampling_params, lora_request, priority, keywords, use_tqdm
        )

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: UseTqdm = True,
        lora_request: Adapters = None,
        priority: int | Sequence[int] | None = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Reply to each conversation, which is a list of OpenAI's messages."""
        template_fields = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
        }
        model = self._model
        if chat_template is not None:
            raise RequestError("Give `chat_template` to `LLM`.", "chat_template")

        def read(turns: Conversation) -> ChatPrompt:
            body = from_python(ChatRequest, template_fields | {"messages": turns})
            conversation = to_conversation(body.messages, body, omit_files=model.config.omit_images)
            return ChatPrompt(conversation, model.chats)

        keywords = _keywords(tokenization_kwargs, mm_processor_kwargs)
        given = as_conversations(messages)
        return self._generate(
            given, read, sampling_params, lora_request, priority, keywords, use_tqdm
        )

    def embed(
        self,
        prompts: PromptType | Iterable[PromptType],
        *,
        use_tqdm: UseTqdm = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: Adapters = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Make a vector of each prompt."""
        keywords = _keywords(tokenization_kwargs, mm_processor_kwargs)
        given = as_prompts(prompts)
        return self._pool("embed", given, None, pooling_params, lora_request, keywords, use_tqdm)

    def classify(
        self,
        prompts: PromptType | Iterable[PromptType],
        *,
        use_tqdm: UseTqdm = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: Adapters = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
    ) -> list[ClassificationRequestOutput]:
        """Score each prompt's labels."""
        keywords = _keywords(tokenization_kwargs, mm_processor_kwargs)
        given = as_prompts(prompts)
        return self._pool("classify", given, None, pooling_params, lora_request, keywords, use_tqdm)

    def score(
        self,
        data_1: Any,
        data_2: Any,
        /,
        *,
        use_tqdm: UseTqdm = True,
        pooling_params: PoolingParams | None = None,
        lora_request: Adapters = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
    ) -> list[ScoringRequestOutput]:
        """Score the documents `data_2` against `data_1`, which is one query or one for each."""
        keywords = _keywords(tokenization_kwargs, mm_processor_kwargs)
        given = as_prompts(data_2)
        queries = as_prompts(data_1)
        if len(queries) == 1:
            queries = [queries[0]] * len(given)
        return self._pool("score", given, queries, pooling_params, lora_request, keywords, use_tqdm)

    def get_tokenizer(self) -> "PreTrainedTokenizerFast":
        return self._llm.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """Return the settings of generation_config.json, which a call without parameters uses."""
        defaults: dict[str, Any] = dict(self._model.checkpoint.sampling_defaults)
        return SamplingParams(max_tokens=defaults.pop("max_new_tokens", 16), **defaults)

    @property
    def max_length(self) -> int:
        """The maximum number of tokens in a prompt and its reply."""
        return self._llm.max_length

    def shutdown(self) -> None:
        """End the other ranks and free the devices now. Later calls raise UnavailableError."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _generate(
        self,
        prompts: Sequence[Any],
        read: Callable[[Any], RawPrompt | ChatPrompt],
        params: SamplingParams | Sequence[SamplingParams] | None,
        loras: Adapters,
        priority: int | Sequence[int] | None,
        keywords: dict[str, Any],
        use_tqdm: UseTqdm,
    ) -> list[RequestOutput]:
        batch: Batch[RequestOutput] = self._new_batch(len(prompts))
        if params is None:
            params = self.get_default_sampling_params()
        # Seeds are drawn in the prompts' order, so a script repeats whatever its timing is.
        draw_seed = partial(random.Random(self._seeds.getrandbits(64)).getrandbits, 63)
        jobs = map(
            Job,
            count(),
            prompts,
            batch.for_each(params, "sampling_params"),
            batch.for_each(loras, "lora_request"),
            batch.for_each(priority, "priority"),
            iter(draw_seed, None),
        )

        async def work() -> None:
            self._llm._require("generate")
            self._adapters.expire(loras)
            run = GenerationRun(self._model, self._llm._room, self._adapters, batch, read, keywords)
            await run.run(jobs)

        return self._finish(batch, work(), use_tqdm)

    def _pool(
        self,
        task: Literal["embed", "classify", "score"],
        prompts: Sequence[Any],
        queries: Sequence[Any] | None,
        params: PoolingParams | Sequence[PoolingParams] | None,
        loras: Adapters,
        keywords: dict[str, Any],
        use_tqdm: UseTqdm,
    ) -> list[Any]:
        batch: Batch[Any] = self._new_batch(len(prompts))
        jobs = map(
            PoolingJob,
            count(),
            prompts,
            batch.for_each(params, "pooling_params"),
            batch.for_each(loras, "lora_request"),
            batch.for_each(queries, "data_1"),
        )

        async def work() -> None:
            self._llm._require(task)
            self._adapters.expire(loras)
            run = PoolingRun(self._model, self._llm._room, self._adapters, batch, task, keywords)
            await run.run(jobs)

        return self._finish(batch, work(), use_tqdm)

    def _new_batch(self, size: int) -> Batch[T]:
        with self._numbering:
            self._num_requests += size
            return Batch(size, self._num_requests - size)

    def _finish(
        self, batch: Batch[T], work: Coroutine[Any, Any, None], use_tqdm: UseTqdm
    ) -> list[T]:
        """The caller's thread draws the bar, since a notebook shows only that thread's output."""
        make_bar = use_tqdm if callable(use_tqdm) else partial(Bar, disable=not use_tqdm)
        start = time.monotonic()
        num_shown = 0

        def show() -> None:
            nonlocal num_shown
            if tokens := batch.num_generated_tokens:
                speed = tokens / (time.monotonic() - start)
                bar.set_postfix_str(f"{speed:,.0f} output tokens/s", refresh=False)
            finished = batch.num_finished
            bar.update(finished - num_shown)
            num_shown = finished

        with make_bar(total=batch.size, desc="Processed prompts", dynamic_ncols=True) as bar:
            self._thread.run(work, show)
            show()
        return cast(list[T], batch.outputs)


@asynccontextmanager
async def _opened(config: Config) -> AsyncIterator[tuple[AsyncLLM, RequestedAdapters]]:
    usual_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        async with guest_app(config) as (app, model):
            yield AsyncLLM(app, model), RequestedAdapters(model)
    finally:
        sys.setswitchinterval(usual_interval)


def _keywords(
    tokenization: Mapping[str, Any] | None, media_settings: dict[str, Any] | None
) -> dict[str, Any]:
    return tokenization_fields(tokenization) | {"mm_processor_kwargs": media_settings}

"""`LLM`: a model for scripts and notebooks, with the blocking calls of vLLM's `LLM`."""

import gc
import os
import random
import sys
import threading
import weakref
from collections.abc import (
    Callable,
    Collection,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, cast

from aioinfer.api.waiting_room import WaitingRoom
from aioinfer.app.assembly import Task
from aioinfer.app.guest import guest_app
from aioinfer.cli.process import GC_THRESHOLD, SWITCH_INTERVAL
from aioinfer.config.model import DEFAULT_MODEL
from aioinfer.errors import ConfigError, RequestError, UnavailableError
from aioinfer.library.adapters import RequestedAdapters
from aioinfer.library.async_llm import AsyncLLM, require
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
from aioinfer.library.progress import UseTqdm, progress_bar
from aioinfer.library.prompts import (
    ChatPrompt,
    PromptType,
    RawPrompt,
    Source,
    as_conversations,
    as_prompts,
    tokenization_fields,
)
from aioinfer.library.templates import OtherTemplates
from aioinfer.replicas.control import PauseMode
from aioinfer.replicas.updates import NamedTensors

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

T = TypeVar("T")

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
        self._thread = LoopThread(guest_app(config))
        self._finalizer = weakref.finalize(self, self._thread.close)
        app, self._model = self._thread.resource
        self._llm = AsyncLLM(app, self._model)
        self._room = WaitingRoom(self._model)
        self._adapters = RequestedAdapters(self._model)
        self._templates = OtherTemplates(self._model)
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
        chat_template_content_format: str = "auto",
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
        chats = self._templates.prompter(chat_template, chat_template_content_format)
        read = partial(ChatPrompt.of, self._model, chats, template_fields)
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

    def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Free the device. Level 1 keeps the weights in host memory, and level 2 drops them."""
        self._thread.run(self._llm.sleep(level, mode))

    def wake_up(self, tags: Collection[str] | None = None) -> bool:
        """Take back the memory for `weights`, `kv_cache` or both. Return whether all is awake."""
        return self._thread.run(self._llm.wake_up(tags))

    def is_sleeping(self) -> bool:
        return self._thread.run(self._llm.is_sleeping())

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        return self._thread.run(self._llm.reset_prefix_cache(reset_running_requests))

    def update_weights(
        self, weights: str | os.PathLike[str] | NamedTensors, weight_version: str | None = None
    ) -> str:
        """Load a checkpoint's folder or named tensors in place, and return their version.

        An iterator is read on the caller's thread, so it may gather shards over a process group.
        """
        if not isinstance(weights, str | os.PathLike | Mapping):
            weights = _staged(weights)
        return self._thread.run(self._llm.update_weights(weights, weight_version))

    def get_weight_version(self) -> str:
        return self._thread.run(self._llm.get_weight_version())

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
        read: Callable[[Any], Source],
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
            self._begin("generate", loras)
            run = GenerationRun(self._model, self._room, self._adapters, batch, read, keywords)
            await run.run(jobs)

        return self._finish(batch, work, use_tqdm)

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
            self._begin(task, loras)
            run = PoolingRun(self._model, self._room, self._adapters, batch, task, keywords)
            await run.run(jobs)

        return self._finish(batch, work, use_tqdm)

    def _begin(self, task: Task, loras: Adapters) -> None:
        is_whisper = self._model.tasks == ("transcribe",)
        require(self._model, "transcribe" if task == "generate" and is_whisper else task)
        if self._model.control.is_paused:  # the call would wait for ever
            raise UnavailableError("The model is asleep. Call `wake_up()` first.")
        self._adapters.expire(loras)

    def _new_batch(self, size: int) -> Batch[T]:
        with self._numbering:
            self._num_requests += size
            return Batch(size, self._num_requests - size)

    def _finish(
        self, batch: Batch[T], work: Callable[[], Coroutine[Any, Any, None]], use_tqdm: UseTqdm
    ) -> list[T]:
        with _tuned_interpreter(), progress_bar(batch, use_tqdm) as show_progress:
            self._thread.run(work(), show_progress)
        return cast(list[T], batch.outputs)


@contextmanager
def _tuned_interpreter() -> Iterator[None]:
    """Tune Python as `aioinfer serve` does, for as long as the caller only waits.

    The device's thread retakes the GIL after every torch call, and a full garbage collection walks
    over all of torch's objects.
    """
    interval = sys.getswitchinterval()
    thresholds = gc.get_threshold()
    if thresholds[0] == GC_THRESHOLD:  # another thread's call will restore both
        yield
        return
    sys.setswitchinterval(SWITCH_INTERVAL)
    gc.set_threshold(GC_THRESHOLD)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)
        gc.set_threshold(*thresholds)


def _staged(tensors: Any) -> NamedTensors:
    from aioinfer.loader.staging import StagedTensors  # imports torch

    try:
        return StagedTensors(tensors)
    except ConfigError as error:
        raise RequestError(f"The weights were not updated. {error}") from None


def _keywords(
    tokenization: Mapping[str, Any] | None, media_settings: dict[str, Any] | None
) -> dict[str, Any]:
    return tokenization_fields(tokenization) | {"mm_processor_kwargs": media_settings}

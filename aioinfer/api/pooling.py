"""The fields of requests for embeddings and classifications."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from aioinfer.api.chat_messages import Messages, to_conversation
from aioinfer.api.options import (
    CountOrAll,
    Prompts,
    adapter_name,
    or_default,
    prompt_list,
)
from aioinfer.api.scheduling import Scheduling
from aioinfer.api.tools import Tools
from aioinfer.api.unsupported import Refused
from aioinfer.app.assembly import Model
from aioinfer.engine.pooling_prompts import PoolingParams
from aioinfer.engine.vectors import PoolingResult
from aioinfer.errors import RequestError
from aioinfer.loader.media_settings import MediaSettings
from aioinfer.text.prompts import Truncation


class PoolingOptions(Scheduling, kw_only=True):
    model: str | None = None
    truncate_prompt_tokens: CountOrAll | None = None
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool | None = None
    use_activation: bool | None = None
    activation: bool | None = None
    normalize: bool | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    padding: Refused = None
    media_io_kwargs: dict[str, Any] | None = None

    def params(self, model: Model, field: str) -> PoolingParams:
        truncation = None
        longest = model.engine.limits.max_length
        if (keep := self.truncate_prompt_tokens) is not None:
            keep = longest if keep == -1 else min(keep, longest)
            truncation = Truncation(keep, self.truncation_side or "right")
        return PoolingParams(
            field=field,
            adapter=adapter_name(model, self.model),
            truncation=truncation,
            add_special_tokens=or_default(self.add_special_tokens, field != "messages"),
            activate=or_default(self.use_activation, or_default(self.activation, self.normalize)),
            priority=self.priority or 0,
            cache_salt=self.scoped_salt(),
            media_settings=MediaSettings(self.mm_processor_kwargs, self.media_io_kwargs),
        )


class InputsRequest(PoolingOptions, kw_only=True):
    """Either `input` or `messages`."""

    input: Prompts | None = None
    messages: Messages | None = None
    tools: Tools | None = None
    chat_template: Refused = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    async def classify(self, model: Model) -> PoolingResult:
        return await model.vectors.classify(*self._inputs(model))

    def _inputs(self, model: Model) -> tuple[list[Any], PoolingParams]:
        if self.input is not None and self.messages is None:
            return prompt_list(self.input, "input"), self.params(model, "input")
        if self.input is not None or self.messages is None:
            raise RequestError("Send either `input` or `messages`.", "input")
        # False by default, since no reply follows.
        self.add_generation_prompt = bool(self.add_generation_prompt)
        conversation = to_conversation(self.messages, self, omit_files=model.config.omit_images)
        return [conversation], self.params(model, "messages")


class EmbeddingRequest(InputsRequest, kw_only=True):
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    embed_dtype: Literal["float32"] | None = None
    endianness: Literal["native", "little"] | None = None

    async def embed(self, model: Model) -> PoolingResult:
        return await model.vectors.embed(*self._inputs(model), self.dimensions)


class PoolingRequest(EmbeddingRequest, kw_only=True):
    task: Literal["embed", "classify"] | None = None
    """vLLM's `token_embed` and `token_classify` are refused: there is no output for each token."""

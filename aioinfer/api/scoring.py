"""The fields of requests that score pairs of texts."""

from dataclasses import replace
from typing import Annotated

from msgspec import Meta, Struct

from aioinfer.api.chat_messages import ContentPart
from aioinfer.api.options import Count
from aioinfer.api.pooling import PoolingOptions
from aioinfer.api.unsupported import Refused
from aioinfer.app.assembly import Model
from aioinfer.engine.pooling_prompts import PoolingParams, Text
from aioinfer.engine.vectors import PoolingResult
from aioinfer.errors import RequestError
from aioinfer.text.chat import Message


class Document(Struct):
    """One side of a pair: Cohere's `text`, or vLLM's `content`, which may hold images."""

    text: str | None = None
    content: list[ContentPart] | None = None


Texts = str | Document | Annotated[list[str | Document], Meta(min_length=1)]


def _sides(texts: Texts, field: str) -> list[Text]:
    return [_side(each, field) for each in (texts if isinstance(texts, list) else [texts])]


def _side(document: str | Document, field: str) -> Text:
    if isinstance(document, str):
        return document
    if (document.text is None) == (document.content is None):
        raise RequestError(f"An object in `{field}` needs either `text` or `content`.", field)
    if document.content is None:
        return document.text or ""
    try:
        message = Message.of("user", (part.to_part(omit_files=False) for part in document.content))
    except RequestError as error:
        raise RequestError(str(error).replace("`messages`", f"`{field}`"), field) from None
    return message if message.media else message.content


class PairOptions(PoolingOptions, kw_only=True):
    max_tokens_per_query: Count | None = None
    max_tokens_per_doc: Count | None = None
    instruction: str | None = None
    chat_template_kwargs: Refused = None

    def params(self, model: Model, field: str) -> PoolingParams:
        return replace(
            super().params(model, field),
            max_query_tokens=self.max_tokens_per_query,
            max_document_tokens=self.max_tokens_per_doc,
            instruction=self.instruction,
        )


class ScoreRequest(PairOptions, kw_only=True):
    """vLLM has several names for each side of the pairs."""

    queries: Texts | None = None
    documents: Texts | None = None
    items: Texts | None = None
    text_1: Texts | None = None
    text_2: Texts | None = None
    data_1: Texts | None = None
    data_2: Texts | None = None

    async def score(self, model: Model) -> PoolingResult:
        first, queries = self._one_of("text_1", "queries", "data_1")
        second, texts = self._one_of("text_2", "documents", "items", "data_2")
        if len(queries) not in (1, len(texts)):
            raise RequestError(f"`{first}` must be one text, or as many as `{second}`.", first)
        return await model.vectors.score(queries, texts, self.params(model, second))

    def _one_of(self, *names: str) -> tuple[str, list[Text]]:
        """Return which of these synonymous fields was sent, and its texts."""
        sent = [name for name in names if getattr(self, name) is not None]
        if len(sent) != 1:
            raise RequestError(f"Send one of `{'`, `'.join(names)}`.", names[0])
        return sent[0], _sides(getattr(self, sent[0]), sent[0])


class RerankRequest(PairOptions, kw_only=True):
    query: str | Document
    documents: Texts
    top_n: Count | None = None
    return_documents: bool | None = None

    async def score(self, model: Model) -> PoolingResult:
        queries = _sides(self.query, "query")
        documents = _sides(self.documents, "documents")
        return await model.vectors.score(queries, documents, self.params(model, "documents"))
